// Calls the toy kernel from another file, as ggml calls its own.
#include "toy.cuh"

int64_t toy_step(const int tokens, const int depth, const ggml_type cache, float * error) {
    return toy_kernel(tokens, depth / 256 * 256 + 256, cache, error);
}
