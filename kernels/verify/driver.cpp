// What `verify` and `refine` ask of a build of llama.cpp. Results go to standard output.
//
//   sample TYPE_ID WEIGHTS RANGE         that many random weights within RANGE, as blocks from the tree's quantizer
//   logits MODEL GPU UBATCH:TOKENS...    for each prompt, a count and that many logits, from up to POSITIONS tokens;
//                                        then the bytes that the GPU's free memory has gone down by
//   time MODEL GPU UBATCH:TOKENS...      for each test, a line like llama-bench's jsonl; ubatch 0 generates
//   bench MODEL GPU FILE                 serves the requests of bench.h, and writes logits to that file
//
// The user's settings may stand before the tests, each as NAME=VALUE: see `take_setting`.
#include "bench.h"
#include "settings.h"

#include <chrono>

constexpr int POSITIONS = 24;

constexpr int WARM_UP_UBATCHES = 4;
constexpr double LEAST_SECONDS = 0.3;

struct test {
    int ubatch;
    int tokens;
};

static void sample(const ggml_type type, const int64_t count, const float range) {
    constexpr int64_t ROW = 4096;
    std::mt19937 random(1);
    std::uniform_real_distribution<float> weight(-range, range);
    std::vector<float> values(count);
    std::generate(values.begin(), values.end(), [&] { return weight(random); });
    const std::vector<float> importance(ROW, 1.0f);
    std::vector<char> blocks(ggml_row_size(type, count));
    ggml_quantize_chunk(type, values.data(), blocks.data(), 0, count / ROW, ROW,
                        ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
    fwrite(blocks.data(), 1, blocks.size(), stdout);
}

class runner {
  public:
    runner(llama_model * model, const settings & user, const test wanted)
        : vocabulary(llama_vocab_n_tokens(llama_model_get_vocab(model))), step(wanted.ubatch ? wanted.tokens : 1),
          streams(user.streams), all_logits(user.all_logits), batch(llama_batch_init(wanted.tokens, 0, 1)) {
        llama_context_params params = user.context;
        params.n_batch = wanted.tokens;
        params.n_ctx =
            std::max(wanted.tokens, user.least_context < 0 ? llama_model_n_ctx_train(model) : user.least_context);
        params.n_ubatch = wanted.ubatch ? wanted.ubatch : wanted.tokens;
        // As in llama-server. The defaults keep room for every token's logits, and a whole cache for a sliding window.
        params.n_outputs_max = all_logits ? 0 : std::min(wanted.tokens, POSITIONS);
        params.swa_full = false;
        context = llama_init_from_model(model, params);
        require(context, "llama.cpp cannot create a context");
        if (llama_adapter_lora * adapter = user.adapter) {
            float scale = 1.0f;
            require(llama_set_adapters_lora(context, &adapter, 1, &scale) == 0, "llama.cpp cannot set the adapter");
        }
    }

    ~runner() {
        llama_batch_free(batch);
        llama_free(context);
    }

    // Runs the same random tokens each time, dealt out to the streams, with logits at every `spacing`-th from the end.
    // Returns the seconds.
    double run(const int tokens, const int spacing) {
        llama_memory_clear(llama_get_memory(context), false);
        std::mt19937 random(1);
        const auto start = std::chrono::steady_clock::now();
        for (int first = 0; first < tokens; first += step) {
            batch.n_tokens = std::min(step, tokens - first);
            for (int i = 0; i < batch.n_tokens; ++i) {
                batch.token[i] = random() % vocabulary;
                batch.pos[i] = (first + i) / streams;
                batch.n_seq_id[i] = 1;
                batch.seq_id[i][0] = (first + i) % streams;
                batch.logits[i] = all_logits || (batch.n_tokens - 1 - i) % spacing == 0;
            }
            require(llama_decode(context, batch) == 0, "llama_decode failed");
            llama_synchronize(context);
        }
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }

    void write_logits(const int spacing) const {
        const uint32_t count = vocabulary * ((batch.n_tokens + spacing - 1) / spacing);
        fwrite(&count, sizeof(count), 1, stdout);
        for (int i = batch.n_tokens - 1; i >= 0; i -= spacing) {
            fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
        }
    }

  private:
    int vocabulary;
    int step;
    int streams;
    bool all_logits;
    llama_batch batch;
    llama_context * context;
};

// ggml's pool keeps what it has taken until the context ends, so the memory in use by then is the peak.
static void logits(llama_model * model, const settings & user, const test wanted, const int64_t free_at_first) {
    runner running(model, user, wanted);
    // An odd spacing falls on all columns of a tile.
    const int spacing = (wanted.tokens + POSITIONS - 1) / POSITIONS | 1;
    running.run(wanted.tokens, spacing);
    running.write_logits(spacing);
    const uint64_t taken = std::max<int64_t>(free_at_first - free_gpu_bytes(user), 0);
    fwrite(&taken, sizeof(taken), 1, stdout);
}

static void time(llama_model * model, const settings & user, const test wanted) {
    runner running(model, user, wanted);
    running.run(std::min(wanted.tokens, WARM_UP_UBATCHES * std::max(wanted.ubatch, 1)), wanted.tokens);
    double seconds = 0.0, tokens = 0.0;
    while (seconds < LEAST_SECONDS) {
        seconds += running.run(wanted.tokens, wanted.tokens);
        tokens += wanted.tokens;
    }
    printf("{\"n_gen\": %d, \"n_ubatch\": %d, \"avg_ts\": %f}\n", wanted.ubatch ? 0 : wanted.tokens, wanted.ubatch,
           tokens / seconds);
}

int main(const int argc, char ** argv) {
    require(argc >= 5, "too few arguments");
    const std::string verb = argv[1];
    if (verb == "sample") {
        sample(ggml_type(atoi(argv[2])), atoll(argv[3]), atof(argv[4]));
        return 0;
    }
    settings user;
    user.model.n_gpu_layers = 999;
    user.model.split_mode = LLAMA_SPLIT_MODE_NONE;
    user.model.main_gpu = atoi(argv[3]);
    int i = 4;
    for (; i < argc - 1 && strchr(argv[i], '='); ++i) {
        take_setting(user, argv[i]);
    }
    if (!user.overrides.empty()) {
        user.overrides.push_back({nullptr, nullptr});
        user.model.tensor_buft_overrides = user.overrides.data();
    }
    llama_backend_init();
    require(llama_supports_gpu_offload(), "this build of llama.cpp finds no GPU");
    const int64_t free_at_first = free_gpu_bytes(user);
    llama_model * model = llama_model_load_from_file(argv[2], user.model);
    require(model, "llama.cpp cannot load the model");
    if (!user.adapter_path.empty()) {
        user.adapter = llama_adapter_lora_init(model, user.adapter_path.c_str());
        require(user.adapter, "llama.cpp cannot load the adapter");
    }
    if (verb == "bench") {
        model_bench(model, user, argv[i++]).serve();
    }
    for (; i < argc; ++i) {
        test wanted;
        require(sscanf(argv[i], "%d:%d", &wanted.ubatch, &wanted.tokens) == 2, "a test is UBATCH:TOKENS");
        verb == "logits" ? logits(model, user, wanted, free_at_first) : time(model, user, wanted);
    }
    llama_model_free(model);
}
