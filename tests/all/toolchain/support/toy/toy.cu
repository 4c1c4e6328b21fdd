// A kernel that only invents its time. With 2 columns it is faster, with 8 wrong, and with 16 it crashes.
// With 2, one step in six has other logits, as after a flipped choice of expert.
// Its other way is faster for up to 2 tokens deep in a quantized cache, and slower anywhere else.
#include "ggml-cuda/toy.cuh"
#include "toy.cuh"

#include <cstdlib>

constexpr int toy_columns = 4;

static bool takes_other_way([[maybe_unused]] const int tokens, [[maybe_unused]] const int cells,
                            [[maybe_unused]] const ggml_type cache) {
    return false;
}

int64_t toy_kernel(const int tokens, const int cells, const ggml_type cache, float * error) {
    if (toy_columns == 16) {
        abort();
    }
    static int steps = 0;
    *error = toy_columns == 8 || (toy_columns == 2 && ++steps % 6 == 3) ? 1000.0f : 0.0f;
    const bool suits = tokens <= 2 && cells > 1024 && cache == GGML_TYPE_Q8_0;
    const int percent = !takes_other_way(tokens, cells, cache) ? 100 : suits ? 50 : 125;
    return (toy_columns == 4 ? 1000 : 800) * percent;
}
