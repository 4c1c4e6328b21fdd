// Gives the real llama-server an invented clock, which only llama_decode moves. Prompts are not computed.
//
// TEST_SPEED        per mille, of prompts where the table is patched
// TEST_HOST_SPEED   the same of generation, where mmq.cu is
// TEST_NOISE        is added to that and taken away in turns
// TEST_GPU_BYTES    room for weights, which a ubatch above 512 halves; with TEST_GREEDY, a patched mmq.cu does too
// TEST_DISPLACED    what a token of a prompt costs with that halved room, in place of 60
// TEST_CPU_NOISE    as TEST_NOISE, but only for a model that has not all that room
// TEST_BAD_START    is taken away from the first start of such a model
// TEST_SLOW_BUS     weights are on the CPU, and to copy them pays from about 200 tokens
// TEST_COLD_START   the first prompt of a patched server takes so long that it would be timed only once
// TEST_BUSY_SPELL   prompts are short, and the first ten of a patched server take twice as long
// TEST_DRAFT_LUCK   a generation takes up to twice as long, by the last token of its prompt
// TEST_MOST_UBATCH  a larger one finds no memory
// GGML_CUDA_GRAPH_OPT is faster on an empty context, and slower on a long one.
#include "llama.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fstream>
#include <string>
#include <utility>

#define TEXT_OF(number) #number
#define TEXT(number) TEXT_OF(number)

// However the slots share the steps of a generation, each step then takes the same time.
constexpr int LARGEST_SMALL_BATCH = 24;
constexpr int LONG_CONTEXT = 256;

static std::atomic<int64_t> now = 1;
static bool is_small = true;
static bool has_cpu_part = false;
static llama_token last_of_prompt = 0;

const char * describe_build() {
    return "table " TEXT(PATCHED) ", host " TEXT(HOST_PATCHED) OPTION;
}

static int number(const char * name, const int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

static int noise() {
    std::ifstream starts(std::string(getenv("TMPDIR")) + "/starts");
    int own_starts = 0;
    for (std::string line; std::getline(starts, line);) {
        own_starts += line.rfind(describe_build(), 0) == 0;
    }
    const int size = number("TEST_NOISE", 0) + (has_cpu_part ? number("TEST_CPU_NOISE", 0) : 0);
    const int bad_luck = has_cpu_part && own_starts == 1 ? number("TEST_BAD_START", 0) : 0;
    return (own_starts % 2 ? size : -size) - bad_luck;
}

static void place_weights(const llama_model * model, const int ubatch) {
    const bool is_halved = ubatch > 512 || (HOST_PATCHED && getenv("TEST_GREEDY"));
    const double room = number("TEST_GPU_BYTES", 1 << 30) / (is_halved ? 2 : 1), size = llama_model_size(model);
    has_cpu_part = size > room;
    if (number("LLAMA_ARG_LOG_VERBOSITY", 3) > 3) {
        fprintf(stderr, "0.00.1 I load_tensors: ROCm0 model buffer size = %8.4f MiB\n",
                std::min(size, room) / (1 << 20));
    }
}

// In microseconds, as prompt_time. Both are long, so that a job has few runs.
static int64_t generation_time(const int depth) {
    static const int speed = HOST_PATCHED ? number("TEST_HOST_SPEED", 1000) + noise() : 1000;
    const int percent = !number("GGML_CUDA_GRAPH_OPT", 0) ? 100 : depth < LONG_CONTEXT ? 90 : 120;
    const int luck = getenv("TEST_DRAFT_LUCK") ? last_of_prompt % 100 : 0;
    return int64_t(1200) * (percent + luck) * 1000 / speed;
}

static int64_t prompt_time(const int tokens, const int ubatch) {
    const bool is_copied = tokens >= number("GGML_OP_OFFLOAD_MIN_BATCH", 32);
    const int of_weights = !getenv("TEST_SLOW_BUS") ? 0 : is_copied ? 120000 : 600 * std::min(tokens, ubatch);
    const int per_token = has_cpu_part && ubatch > 512 ? number("TEST_DISPLACED", 60) : 60;
    const int64_t time = (tokens + ubatch - 1) / ubatch * (30000 + of_weights) + per_token * tokens;
    static int prompts = 0;
    const int factor = !getenv("TEST_BUSY_SPELL") ? 10 : PATCHED && ++prompts <= 10 ? 2 : 1;
    return time * factor * 1000 / (PATCHED ? number("TEST_SPEED", 1000) : 1000);
}

int64_t ggml_time_us() {
    return now;
}

llama_context * llama_init_from_model(llama_model * model, llama_context_params params) {
    if (int(params.n_ubatch) > number("TEST_MOST_UBATCH", 1 << 20)) {
        fputs("cudaMalloc failed: out of memory\n", stderr);
        return nullptr;
    }
    place_weights(model, params.n_ubatch);
    return ((decltype(&llama_init_from_model))dlsym(RTLD_NEXT, "llama_init_from_model"))(model, params);
}

int32_t llama_decode(llama_context * context, llama_batch batch) {
    is_small = batch.n_tokens <= LARGEST_SMALL_BATCH;
    if (batch.n_tokens > 1) {
        last_of_prompt = batch.token[batch.n_tokens - 1];
    }
    static bool is_cold = PATCHED && getenv("TEST_COLD_START");
    if (!is_small && std::exchange(is_cold, false)) {
        now += 6000000;
    }
    now +=
        is_small ? generation_time(batch.pos ? batch.pos[0] : 0) : prompt_time(batch.n_tokens, llama_n_ubatch(context));
    return ((decltype(&llama_decode))dlsym(RTLD_NEXT, "llama_decode"))(context, batch);
}

ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler, ggml_cgraph * graph) {
    if (is_small) {
        const auto compute = dlsym(RTLD_NEXT, "ggml_backend_sched_graph_compute_async");
        return ((decltype(&ggml_backend_sched_graph_compute_async))compute)(scheduler, graph);
    }
    const ggml_tensor * logits = ggml_graph_node(graph, -1);
    memset(logits->data, 0, ggml_nbytes(logits));
    return GGML_STATUS_SUCCESS;
}
