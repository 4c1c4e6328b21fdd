// Passes the CPU for a GPU. With TEST_LOGITS, the patched side has that number added to some of its logits.
// A context with a ubatch past TEST_MOST_UBATCH finds no memory.
#include "llama.h"

#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>

void print_patches() {
    printf("table %d, host %d\n", PATCHED, HOST_PATCHED);
}

llama_context * llama_init_from_model(llama_model * model, llama_context_params params) {
    if (getenv("TEST_MOST_UBATCH") && int(params.n_ubatch) > atoi(getenv("TEST_MOST_UBATCH"))) {
        fputs("cudaMalloc failed: out of memory\n", stderr);
        return nullptr;
    }
    return ((decltype(&llama_init_from_model))dlsym(RTLD_NEXT, "llama_init_from_model"))(model, params);
}

bool llama_supports_gpu_offload() {
    return !getenv("TEST_NO_GPU");
}

llama_model * llama_model_load_from_file(const char * path, llama_model_params params) {
    // The test runtime is preloaded. On a second GPU, llama.cpp's kernels would not load, or its numbers would differ.
    int visible = 0;
    ((int (*)(int *))dlsym(RTLD_DEFAULT, "hipGetDeviceCount"))(&visible);
    if (visible != 1 || params.main_gpu != 0) {
        return nullptr;
    }
    params.split_mode = LLAMA_SPLIT_MODE_LAYER; // the only one that needs no GPU
    return ((decltype(&llama_model_load_from_file))dlsym(RTLD_NEXT, "llama_model_load_from_file"))(path, params);
}

float * llama_get_logits_ith(llama_context * context, const int32_t i) {
    float * logits = ((decltype(&llama_get_logits_ith))dlsym(RTLD_NEXT, "llama_get_logits_ith"))(context, i);
    for (int token = 0; PATCHED && getenv("TEST_LOGITS") && token < 1000; ++token) {
        logits[token] += atof(getenv("TEST_LOGITS"));
    }
    return logits;
}
