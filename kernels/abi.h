// The harness as Rust sees it; src/gpu/abi.rs repeats these declarations.
#pragma once

#include <cstdint>

// MT_STOCK leaves the choice to upstream. As what ran, it is a kernel that no hook knows.
enum mt_kernel : int32_t { MT_STOCK, MT_MMVQ, MT_MMQ, MT_MMVF, MT_MMF, MT_BLAS, MT_MMQ_FEW };

// Whether MMQ multiplies a gate and an up matrix in one launch.
enum mt_fusion : int32_t { MT_AS_THE_TABLE_SAYS, MT_FUSED, MT_UNFUSED };

// The weights of an operation. `experts` is 0 for MUL_MAT. A gated operation has a gate and an up tensor of this size.
struct mt_weights {
    int32_t type;
    int32_t gated;
    int64_t m;
    int64_t k;
    int64_t experts;
    int64_t heads; // 0 unless it is batched
};

// The tokens of an operation. `used` is 0 for MUL_MAT.
struct mt_batch {
    int64_t n;
    int64_t used;
    int32_t shared; // a token's experts share their activations
    int32_t outliers;
    int32_t f32_precision;
    int32_t has_sum; // a vector is added to each product; each expert has its own
    int32_t has_scale;
    int32_t routings;
    const int32_t * ids; // `routings` sets of n * used experts
};

// What knobs give a kernel at run time, each under a tag of one or two letters. Unused places are zero and come last.
struct mt_numbers {
    struct {
        char tag[2];
        uint16_t value;
    } each[3];
};

// Where a run departs from what upstream's code would choose.
struct mt_choice {
    int32_t kernel;
    int32_t fusion;
    void * table; // a type's ggml_cuda_mul_mat_q, which runs MMQ unless there is a `row`
    void * row;
    void * mmvq; // a ggml_cuda_mul_mat_vec_q that has the block of `numbers`
    int32_t J;
    mt_numbers numbers;
};

// What the last mt_run did.
struct mt_launch {
    int32_t kernel;
    int32_t synchronizes;
    int32_t fused; // by MMQ
    int32_t J;     // 0 if no MMQ kernel ran
    int32_t fallback;
    int32_t nthreads;
    int32_t occupancy;
    int32_t I;
    int32_t stream_k;
    int32_t shared_bytes;
    mt_numbers numbers; // all that were told with mt_note
    uint64_t scratch_bytes;
};

// The output of a run against the reference.
struct mt_comparison {
    double squared_error;
    double squared_reference;
    double largest_error;
    uint64_t not_finite; // includes what was never written
    uint64_t stray_writes;
};

extern "C" {

// Returns ggml's stream, or null if the device has no room for the buffer that evicts its cache.
// No more than `memory_limit` bytes are ever allocated. Quantized weights are kept in the folder `samples`.
void * mt_init(int32_t device, uint64_t cache_bytes, uint64_t memory_limit, const char * samples);

// Quantizes a type's weights ahead of their use, which takes seconds for some. Any thread may call it.
void mt_prepare(int32_t type);

// These two return 0, or the bytes that they could not allocate.
uint64_t mt_set_weights(const mt_weights * weights);
uint64_t mt_set_batch(const mt_batch * batch);

bool mt_supports(int32_t kernel);

// Has ggml's back end enqueue the operation's graph.
// Successive values of `rotation` take other copies of the weights and other routings.
void mt_run(const mt_choice * choice, int32_t rotation, mt_launch * launch);

// Enqueues reads that push the weights out of the cache and leave the activations in it.
void mt_evict();

void mt_poison();
void mt_compare(int32_t rotation, mt_comparison * comparison);
}
