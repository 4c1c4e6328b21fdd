// The model bench: times one loaded model under variant libraries, for each line of standard input.
//
//   read      probe|time TOKENS DEPTH KEY_TYPE VALUE_TYPE LIBRARY...    with tabs between them
//   written   one line of JSON. After `time`, the first steps' logits are in the file that the command line names
#pragma once

#include "redirect.h"
#include "settings.h"

#include <iostream>
#include <map>
#include <sstream>
#include <tuple>

// A smaller batch runs in a context with llama-server's ubatch.
constexpr int USUAL_UBATCH = 512;
constexpr int LARGEST_SMALL_BATCH = 8;

// llama.cpp captures a graph once it has seen it twice.
constexpr int WARM_UP_STEPS = 3;
// A small batch takes more steps, but stays within one stride of the cache.
constexpr int LEAST_STEPS = 3, LEAST_SMALL_STEPS = 8, MOST_STEPS = 24;
constexpr int64_t LEAST_MICROSECONDS = 50000;

// Every request takes as many.
constexpr int COMPARED_STEPS = WARM_UP_STEPS + LEAST_STEPS;

static std::map<std::string, int> calls;

extern "C" void mt_note_call(const char * call) {
    ++calls[call];
}

extern "C" void * mt_original_of(void * function) {
    Dl_info place;
    dladdr(function, &place);
    return dlsym(RTLD_DEFAULT, place.dli_sname);
}

struct request {
    bool is_probe;
    int tokens, depth, key_type, value_type;
    std::vector<std::string> libraries;

    explicit request(const std::string & line) {
        std::istringstream words(line);
        std::string word;
        words >> word >> tokens >> depth >> key_type >> value_type;
        is_probe = word == "probe";
        for (words.ignore(); std::getline(words, word, '\t');) {
            libraries.push_back(word);
        }
    }

    int ubatch() const {
        return std::max(tokens, USUAL_UBATCH);
    }

    // Requests with the same key share a saved cache.
    auto cache_key() const {
        return std::tuple(depth, key_type, value_type);
    }

    // Likewise a context. Other libraries need a new one, since it holds captured graphs and sized buffers.
    auto context_key() const {
        return std::tuple(cache_key(), ubatch(), libraries);
    }
};

class model_bench {
  public:
    model_bench(llama_model * model, const settings & user, const char * logits_path)
        : model(model), user(user), logits_path(logits_path),
          vocabulary(llama_vocab_n_tokens(llama_model_get_vocab(model))) {}

    void serve() {
        for (std::string line; std::getline(std::cin, line);) {
            const request wanted(line);
            if (!context || wanted.cache_key() != last.cache_key()) {
                fill_cache(wanted);
                open_context(wanted, wanted.libraries);
            } else if (wanted.context_key() != last.context_key()) {
                open_context(wanted, wanted.libraries);
            }
            last = wanted;
            wanted.is_probe ? probe() : time();
            fflush(stdout);
        }
        llama_free(context);
    }

  private:
    llama_model * model;
    const settings & user;
    const char * logits_path;
    int vocabulary;
    redirection redirected;
    request last{"time 0 0 0 0"};
    llama_context * context = nullptr;
    int64_t free_without_context = 0;
    std::vector<uint8_t> saved_cache;

    void open_context(const request & wanted, const std::vector<std::string> & libraries) {
        llama_free(context);
        redirected.take(libraries);
        llama_context_params params = user.context;
        params.n_batch = params.n_ubatch = wanted.ubatch();
        params.n_ctx = wanted.depth + wanted.ubatch();
        params.n_outputs_max = 1;
        params.swa_full = false;
        params.type_k = ggml_type(wanted.key_type);
        params.type_v = ggml_type(wanted.value_type);
        free_without_context = free_gpu_bytes(user);
        context = llama_init_from_model(model, params);
        require(context, "llama.cpp cannot create a context");
    }

    // The unchanged build computes it, so that every variant starts from the same.
    void fill_cache(const request & wanted) {
        saved_cache = {};
        if (wanted.depth == 0) {
            return;
        }
        open_context(wanted, {});
        for (int first = 0; first < wanted.depth; first += USUAL_UBATCH) {
            step(first, std::min(USUAL_UBATCH, wanted.depth - first));
        }
        saved_cache.resize(llama_state_seq_get_size(context, 0));
        require(llama_state_seq_get_data(context, saved_cache.data(), saved_cache.size(), 0), "cannot save the cache");
    }

    // A sliding window has dropped tokens meanwhile, and a recurrent state cannot go back.
    void go_back_to_depth() {
        const llama_memory_t memory = llama_get_memory(context);
        const bool has_the_start = llama_memory_seq_pos_min(memory, 0) == 0 && llama_model_n_swa(model) == 0;
        if (last.depth == 0) {
            llama_memory_clear(memory, false);
        } else if (!has_the_start || !llama_memory_seq_rm(memory, 0, last.depth, -1)) {
            llama_memory_clear(memory, false);
            require(llama_state_seq_set_data(context, saved_cache.data(), saved_cache.size(), 0),
                    "cannot restore the cache");
        }
    }

    // Returns the microseconds.
    int64_t step(const int seed, const int count) {
        std::mt19937 random(seed);
        std::vector<llama_token> tokens(count);
        std::generate(tokens.begin(), tokens.end(), [&] { return random() % vocabulary; });
        const int64_t start = ggml_time_us();
        require(llama_decode(context, llama_batch_get_one(tokens.data(), count)) == 0, "llama_decode failed");
        llama_synchronize(context);
        return ggml_time_us() - start;
    }

    void probe() {
        go_back_to_depth();
        calls.clear();
        step(last.depth, last.tokens);
        std::string pairs;
        for (const auto & [call, count] : calls) {
            pairs += (pairs.empty() ? "\"" : ", \"") + call + "\": " + std::to_string(count);
        }
        printf("{\"calls\": {%s}}\n", pairs.c_str());
    }

    // A small batch follows the one before it, as in generation. A prompt starts at the depth each time.
    void time() {
        const bool is_small = last.tokens <= LARGEST_SMALL_BATCH;
        std::vector<float> logits;
        int steps = 0;
        const auto next_step = [&] {
            if (steps == 0 || !is_small) {
                go_back_to_depth();
            }
            const int64_t microseconds = step(last.depth + steps, last.tokens);
            if (++steps <= COMPARED_STEPS) {
                const float * of_last_token = llama_get_logits_ith(context, -1);
                logits.insert(logits.end(), of_last_token, of_last_token + vocabulary);
            }
            return microseconds;
        };
        for (int i = 0; i < WARM_UP_STEPS; ++i) {
            next_step();
        }
        std::vector<int64_t> times;
        const size_t least = is_small ? LEAST_SMALL_STEPS : LEAST_STEPS;
        for (int64_t sum = 0; times.size() < least || (sum < LEAST_MICROSECONDS && times.size() < MOST_STEPS);) {
            sum += times.emplace_back(next_step());
        }
        write(logits);
        std::sort(times.begin(), times.end());
        const int64_t median = std::max<int64_t>(times[times.size() / 2], 1);
        const int64_t bytes = std::max<int64_t>(free_without_context - free_gpu_bytes(user), 0);
        printf("{\"speed\": %f, \"gpu_bytes\": %lld, \"vocabulary\": %d}\n", 1e6 * last.tokens / median,
               (long long)bytes, vocabulary);
    }

    void write(const std::vector<float> & logits) const {
        FILE * file = fopen(logits_path, "wb");
        require(file && fwrite(logits.data(), sizeof(float), logits.size(), file) == logits.size() && fclose(file) == 0,
                "cannot write the logits; free some space, or set TMPDIR");
    }
};
