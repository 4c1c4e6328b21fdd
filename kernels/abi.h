// The harness as Rust sees it; src/gpu/harness.rs repeats these declarations.
#pragma once

#include <cstdint>

enum mt_kernel : int32_t { MT_STOCK, MT_MMVQ, MT_MMQ, MT_MMVF, MT_MMF, MT_BLAS, MT_MMQ_FEW };

// What the last mt_run did.
struct mt_launch {
    int32_t kernel;
    int32_t synchronizes;
    int32_t J; // 0 if no MMQ kernel ran
    int32_t fallback;
    int32_t nthreads;
    int32_t occupancy;
    int32_t I;
    int32_t stream_k;
    int32_t shared_bytes;
    uint64_t scratch_bytes;
};

// The output of a run against the reference.
struct mt_comparison {
    double squared_error;
    double squared_reference;
    double largest_error;
    uint64_t not_finite; // includes what was never written
    uint64_t guards_hit;
};

extern "C" {

// Returns ggml's stream, or null if the device has no room for the buffer that evicts its cache.
// No more than `memory_limit` bytes are ever allocated. Quantized weights are kept in the folder `samples`.
void * mt_init(int32_t device, uint64_t cache_bytes, uint64_t memory_limit, const char * samples);

// Quantizes a type's weights ahead of their use, which takes seconds for some. Any thread may call it.
void mt_prepare(int32_t type);

// These two return 0, or the bytes that they could not allocate. `experts` and `used` are 0 for MUL_MAT.
uint64_t mt_set_weights(int32_t type, int64_t m, int64_t k, int64_t experts);
// `ids` holds `routings` sets of n * used experts. If `gated`, MMQ fuses a SwiGLU, with the weights as gate and up.
uint64_t mt_set_batch(int64_t n, int64_t used, bool shared, bool outliers, bool gated, const int32_t * ids,
                      int32_t routings);

bool mt_supports(int32_t kernel);

// Enqueues the operation. MMQ goes to `row`, of width J, if there is one, else to `table`.
// Successive values of `turn` take other copies of the weights and other routings.
void mt_run(int32_t kernel, void * table, void * row, int32_t J, int32_t turn, mt_launch * launch);

// Enqueues reads that push the weights out of the cache and leave the activations in it.
void mt_evict();

void mt_poison();
void mt_compare(int32_t turn, mt_comparison * comparison);
}
