// The user's settings of llama.cpp, each given as NAME=VALUE.
#pragma once

#include "llama.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>
#include <string>
#include <vector>

static void require(const bool holds, const char * complaint) {
    if (!holds) {
        fprintf(stderr, "error: %s\n", complaint);
        exit(1);
    }
}

struct settings {
    llama_model_params model = llama_model_default_params();
    llama_context_params context = llama_context_default_params();
    int least_context = 0;
    int streams = 1;
    int devices = 1;
    bool all_logits = false;
    std::string adapter_path;
    llama_adapter_lora * adapter = nullptr;
    std::list<std::string> patterns;
    std::vector<llama_model_tensor_buft_override> overrides;
};

static ggml_backend_buffer_type_t buffer_named(const std::string & name) {
    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        ggml_backend_buffer_type_t buffer = ggml_backend_dev_buffer_type(ggml_backend_dev_get(i));
        if (name == ggml_backend_buft_name(buffer)) {
            return buffer;
        }
    }
    require(false, "-ot names no buffer of this build; take CPU, or the GPU's CUDA0 or ROCm0");
    return nullptr;
}

static void take_setting(settings & all, const std::string & word) {
    const std::string name = word.substr(0, word.find('=')), value = word.substr(name.size() + 1);
    const int number = atoi(value.c_str());
    if (name == "gpu_layers") {
        all.model.n_gpu_layers = number;
    } else if (name == "flash_attention") {
        all.context.flash_attn_type = number ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    } else if (name == "key_type") {
        all.context.type_k = ggml_type(number);
    } else if (name == "value_type") {
        all.context.type_v = ggml_type(number);
    } else if (name == "cache_on_gpu") {
        all.context.offload_kqv = number;
    } else if (name == "threads") {
        all.context.n_threads = all.context.n_threads_batch = number;
    } else if (name == "streams") {
        all.context.n_seq_max = all.streams = number;
        all.context.kv_unified = false;
    } else if (name == "devices") {
        // ggml reads this when it is first asked for its devices, and shows the one GPU as so many.
        setenv("GGML_CUDA_DEVICES", value.c_str(), /*overwrite =*/1);
        all.devices = number;
        all.model.split_mode = LLAMA_SPLIT_MODE_LAYER;
    } else if (name == "all_logits") {
        all.all_logits = number;
    } else if (name == "adapter") {
        all.adapter_path = value;
    } else if (name == "context") {
        // To llama-server, 0 is the length that the model was trained for.
        all.least_context = number ? number : -1;
    } else {
        require(name == "override", "a setting is unknown");
        const std::string & pattern = all.patterns.emplace_back(value.substr(0, value.rfind('=')));
        all.overrides.push_back({pattern.c_str(), buffer_named(value.substr(pattern.size() + 1))});
    }
}

static int64_t free_gpu_bytes(const settings & user) {
    // The CPU counts as a device, and comes last.
    require(user.devices == 1 || ggml_backend_dev_count() > size_t(user.devices), "llama.cpp shows too few devices");
    int64_t sum = 0;
    for (int i = 0; i < user.devices; ++i) {
        size_t free, total;
        ggml_backend_dev_memory(ggml_backend_dev_get(i), &free, &total);
        sum += free;
    }
    return sum;
}
