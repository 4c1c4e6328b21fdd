// The tensors of the operation under test, and the memory behind them.
#pragma once

#include "common.cuh"

#include <algorithm>

// Device memory that only ever grows, so that moving between points seldom allocates.
struct device_buffer {
    char * data = nullptr;
    size_t size = 0;

    // Returns 0, or the bytes that could not be allocated.
    size_t reserve(size_t bytes);
    void release();
};

// Every weight row is one of this many distinct rows. That makes a full reference cheap.
constexpr int POOL_ROWS = 256;

// Columns of poison on each side of the output: one tile's worth.
constexpr int POISON_COLUMNS = 128;

// What the weights of a scaled operation are multiplied by.
constexpr float SCALE = 0.5f;

// More tensors than the graph of any operation has.
constexpr int GRAPH_SIZE = 16;

struct operands {
    cudaStream_t stream = nullptr;
    size_t cache_bytes = 0;
    size_t memory_left = 0;
    std::string samples;

    ggml_type type = GGML_TYPE_COUNT;
    int64_t m = 0, k = 0, experts = 0, heads = 0;
    bool gated = false;
    // A copy of the weights is one tensor, or if gated two: up, then gate.
    int64_t copies = 0;
    size_t tensor_bytes = 0;

    int64_t n = 0, used = 0, routings = 0;
    bool shared = false, f32_precision = false, has_sum = false, has_scale = false;

    // The outputs of gate and up, or the product before its sum or scale, where those do not fuse.
    device_buffer products;
    device_buffer sample, sample_floats, pool, pool_floats;
    device_buffer weights, activations, ids, scale, addends, output, reference, scratch, eviction;

    ggml_context * tensors = nullptr;
    ggml_backend_buffer_type_t buffer_type = nullptr;
    ggml_cgraph * graph = nullptr;
    // `up` is also the weights of an operation without a gate.
    ggml_tensor *up = nullptr, *gate = nullptr, *routed = nullptr;

    int64_t slots() const {
        return experts ? used : matrices();
    }
    int64_t matrices() const {
        return std::max<int64_t>({experts, heads, 1});
    }
    int64_t tensors_per_copy() const {
        return gated ? 2 : 1;
    }

    // Which of all weight tensors is this rotation's `up`. Its gate is the next.
    int64_t up_tensor(const int rotation) const {
        return rotation % copies * tensors_per_copy();
    }

    int64_t output_columns() const {
        return n * slots();
    }
    int64_t activation_columns() const {
        return shared ? n : output_columns();
    }
    size_t product_bytes() const {
        return gated || has_sum || has_scale ? 2 * output_columns() * m * sizeof(float) : 0;
    }
    // A vector for each matrix. A gate and an up matrix share theirs.
    float * addend() const {
        return has_sum ? (float *)addends.data : nullptr;
    }

    float * result() const {
        return (float *)output.data + POISON_COLUMNS * m;
    }
    const int32_t * routing(const int rotation) const {
        return experts ? (const int32_t *)ids.data + rotation % routings * output_columns() : nullptr;
    }

    // Points the tensors at this rotation's weights and routing.
    ggml_cgraph * graph_for(int rotation);
};

extern operands current;

// Multiplies every pool row with every activation column.
void compute_reference();

__host__ __device__ inline uint32_t scramble(uint64_t x) {
    x = (x + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 31) * 0xD6E8FEB86659FD93ull;
    return (x ^ x >> 29) * 0xD6E8FEB86659FD93ull >> 32;
}

// Uniform in [-1, 1).
__host__ __device__ inline float noise(const uint64_t index) {
    return (scramble(index) >> 8) / float(1 << 23) - 1.0f;
}

// The pool row that stands at `row`, counted through all weight tensors and their experts.
__host__ __device__ inline int pool_row(const int64_t row) {
    return scramble(row) % POOL_ROWS;
}
