// Passes the CPU for a GPU. With TEST_LOGITS, the patched side has that number added to some of its logits.
// A context with a ubatch past TEST_MOST_UBATCH finds no memory.
// All but the tiniest models compute only the first token of each stream, since this build of ggml has no vector code.
// With TEST_HARM, on the small models of the unusual uses, the patched side aborts on a cache of iq4_nl without flash
// attention, takes 600 MiB for all logits, and gets a LoRA wrong.
// With TEST_ONE_CACHE, no use can run but those with a cache of iq4_nl, which is much quicker.
// With the toy kernel, a step takes the time that it invents, and a prompt computes only its first token.
#include "llama.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <vector>

constexpr uint64_t MOST_TINY_WEIGHTS = 10'000'000;
static bool is_small_model = false;
static size_t taken_bytes = 0;

// Of a batch. 0 is all of them.
static int computed_tokens(const llama_context * context) {
    return llama_model_n_params(llama_get_model(context)) > MOST_TINY_WEIGHTS ? llama_n_seq_max(context) : 0;
}

static bool does_harm() {
    return PATCHED && is_small_model && getenv("TEST_HARM");
}

#ifdef HAS_TOY
int64_t toy_step(int tokens, int depth, ggml_type cache, float * error);

static int64_t invented_time = 0;
static int invented_depth = 0;
static ggml_type cache_type = GGML_TYPE_F16;
static float toy_error = 0.0f;

int64_t ggml_time_us() {
    return invented_time;
}

void llama_memory_clear(llama_memory_t memory, bool data) {
    invented_depth = 0;
    ((decltype(&llama_memory_clear))dlsym(RTLD_NEXT, "llama_memory_clear"))(memory, data);
}

// The saved cache is the depth alone.
size_t llama_state_seq_get_size(llama_context *, llama_seq_id) {
    return sizeof(invented_depth);
}

size_t llama_state_seq_get_data(llama_context *, uint8_t * data, size_t size, llama_seq_id) {
    return memcpy(data, &invented_depth, size) ? size : 0;
}

size_t llama_state_seq_set_data(llama_context *, const uint8_t * data, size_t size, llama_seq_id) {
    return memcpy(&invented_depth, data, size) ? size : 0;
}

llama_pos llama_memory_seq_pos_min(llama_memory_t, llama_seq_id) {
    return -1;
}
#endif

llama_context * llama_init_from_model(llama_model * model, llama_context_params params) {
    if (does_harm() && params.type_k == GGML_TYPE_IQ4_NL && params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED) {
        fputs("/home/someone/ggml-cuda.cu:1: GGML_ASSERT(convert_func != nullptr) failed\n", stderr);
        abort();
    }
    if (!is_small_model && getenv("TEST_MOST_UBATCH") && int(params.n_ubatch) > atoi(getenv("TEST_MOST_UBATCH"))) {
        fputs("cudaMalloc failed: out of memory\n", stderr);
        return nullptr;
    }
    if (is_small_model && getenv("TEST_ONE_CACHE") && params.type_k != GGML_TYPE_IQ4_NL) {
        return nullptr;
    }
#ifdef HAS_TOY
    if (getenv("TEST_MOST_CONTEXT") && int(params.n_ctx) > atoi(getenv("TEST_MOST_CONTEXT"))) {
        fputs("CUDA error: out of memory\n", stderr);
        return nullptr;
    }
    invented_depth = 0;
    cache_type = params.type_k;
    // Only the model bench asks for one output: see CMakeLists.txt.
    if (params.defrag_thold == 1) {
        params.n_ctx = params.n_batch = params.n_ubatch = 256;
    }
#endif
    if (is_small_model) {
        params.n_ctx = 256 * params.n_seq_max;
        params.n_batch = params.n_ubatch = 2 * params.n_seq_max;
    }
    return ((decltype(&llama_init_from_model))dlsym(RTLD_NEXT, "llama_init_from_model"))(model, params);
}

int32_t llama_decode(llama_context * context, llama_batch batch) {
#ifdef HAS_TOY
    if (!batch.pos) {
        invented_time += toy_step(batch.n_tokens, invented_depth, cache_type, &toy_error);
        invented_depth += batch.n_tokens;
        batch.n_tokens = 1;
    }
#endif
    if (does_harm() && batch.n_tokens > 100 && batch.logits[0] && batch.logits[1]) {
        taken_bytes = 600 << 20;
    }
    if (batch.pos && computed_tokens(context)) {
        batch.n_tokens = computed_tokens(context);
        std::fill_n(batch.logits, batch.n_tokens, 1);
    }
    return ((decltype(&llama_decode))dlsym(RTLD_NEXT, "llama_decode"))(context, batch);
}

void ggml_backend_dev_memory(ggml_backend_dev_t, size_t * free, size_t * total) {
    *total = size_t(24) << 30;
    *free = *total - taken_bytes;
}

int32_t llama_set_adapters_lora(llama_context * context, llama_adapter_lora ** adapters, size_t count, float * scales) {
    scales[0] *= does_harm() ? 3.0f : 1.0f;
    const auto set = (decltype(&llama_set_adapters_lora))dlsym(RTLD_NEXT, "llama_set_adapters_lora");
    return set(context, adapters, count, scales);
}

bool llama_supports_gpu_offload() {
    fputs("ggml_cuda_host_malloc: failed to allocate 11.01 MiB of pinned memory: out of memory\n", stderr);
    return !getenv("TEST_NO_GPU");
}

llama_model * llama_model_load_from_file(const char * path, llama_model_params params) {
    // The test runtime is preloaded. On a second GPU, llama.cpp's kernels would not load, or its numbers would differ.
    int visible = 0;
    ((int (*)(int *))dlsym(RTLD_DEFAULT, "hipGetDeviceCount"))(&visible);
    if (visible != 1 || params.main_gpu != 0) {
        return nullptr;
    }
    is_small_model = strstr(path, "small-model.gguf");
    params.split_mode = LLAMA_SPLIT_MODE_LAYER; // the only one that needs no GPU
    return ((decltype(&llama_model_load_from_file))dlsym(RTLD_NEXT, "llama_model_load_from_file"))(path, params);
}

float * llama_get_logits_ith(llama_context * context, int32_t i) {
    i = i > 0 && computed_tokens(context) ? i % computed_tokens(context) : i;
    const float * real = ((decltype(&llama_get_logits_ith))dlsym(RTLD_NEXT, "llama_get_logits_ith"))(context, i);
    static std::vector<float> logits;
    logits.assign(real, real + llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context))));
    for (int token = 0; PATCHED && !is_small_model && getenv("TEST_LOGITS") && token < 250; ++token) {
        logits[token] += atof(getenv("TEST_LOGITS"));
    }
#ifdef HAS_TOY
    logits[0] += toy_error;
#endif
    return logits.data();
}
