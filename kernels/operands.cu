// Fills the device with seeded weights and activations.
#include "abi.h"
#include "operands.cuh"

#include "ggml-backend-impl.h"

#include <cstring>
#include <fstream>
#include <mutex>

operands current;

// The tree's quantizers are slow, so each type quantizes this much once, and rows are drawn from its blocks.
constexpr int64_t SAMPLE_ROWS = 32;
constexpr int64_t SAMPLE_ROW_LENGTH = 4096;
constexpr float WEIGHT_RANGE = 0.1f;

// Models have a few activation channels that are thousands of times larger than the rest.
constexpr int OUTLIER_SPACING = 509;
constexpr float OUTLIER_SCALE = 4096.0f;

constexpr int BLOCK = 256;

size_t device_buffer::reserve(const size_t bytes) {
    if (bytes <= size) {
        return 0;
    }
    release();
    if (bytes > current.memory_left || cudaMalloc((void **)&data, bytes) != cudaSuccess) {
        (void)cudaGetLastError();
        data = nullptr;
        return bytes;
    }
    size = bytes;
    current.memory_left -= size;
    return 0;
}

void device_buffer::release() {
    CUDA_CHECK(cudaFree(data));
    current.memory_left += size;
    *this = {};
}

static __global__ void mt_fill_weights(char * weights, const char * pool, const size_t row_bytes, const int64_t first) {
    const char * from = pool + pool_row(first + blockIdx.x) * row_bytes;
    for (size_t i = threadIdx.x; i < row_bytes; i += BLOCK) {
        weights[blockIdx.x * row_bytes + i] = from[i];
    }
}

static __global__ void mt_fill_activations(float * x, const int64_t k, const bool outliers) {
    for (int64_t i = threadIdx.x; i < k; i += BLOCK) {
        const float scale = outliers && i % OUTLIER_SPACING == 7 ? OUTLIER_SCALE : 1.0f;
        x[blockIdx.x * k + i] = scale * noise((1ull << 40) + blockIdx.x * k + i);
    }
}

static __global__ void mt_read_all(const int4 * data, const size_t count, int * sink) {
    int sum = 0;
    for (size_t i = blockIdx.x * size_t(BLOCK) + threadIdx.x; i < count; i += size_t(gridDim.x) * BLOCK) {
        const int4 value = data[i];
        sum ^= value.x ^ value.y ^ value.z ^ value.w;
    }
    if (sum == 0x5EED5EED) { // keeps the loads alive
        *sink = sum;
    }
}

static const std::vector<char> & quantized_sample(const ggml_type type) {
    static std::vector<char> samples[GGML_TYPE_COUNT];
    static std::mutex locks[GGML_TYPE_COUNT];
    const std::lock_guard<std::mutex> lock(locks[type]);
    std::vector<char> & sample = samples[type];
    if (!sample.empty()) {
        return sample;
    }
    sample.resize(SAMPLE_ROWS * ggml_row_size(type, SAMPLE_ROW_LENGTH));
    const std::string path = current.samples + "/" + ggml_type_name(type);
    if (!std::ifstream(path).read(sample.data(), sample.size())) {
        std::vector<float> values(SAMPLE_ROWS * SAMPLE_ROW_LENGTH);
        for (size_t i = 0; i < values.size(); ++i) {
            values[i] = WEIGHT_RANGE * noise(i);
        }
        const std::vector<float> importance(SAMPLE_ROW_LENGTH, 1.0f);
        ggml_quantize_chunk(type, values.data(), sample.data(), 0, SAMPLE_ROWS, SAMPLE_ROW_LENGTH,
                            ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
        std::ofstream(path).write(sample.data(), sample.size());
    }
    return sample;
}

void mt_prepare(const int32_t type) {
    quantized_sample(ggml_type(type));
}

static void upload(device_buffer & to, const void * from, const size_t bytes) {
    CUDA_CHECK(cudaMemcpyAsync(to.data, from, bytes, cudaMemcpyHostToDevice, current.stream));
    CUDA_CHECK(cudaStreamSynchronize(current.stream));
}

// Uploads the pool rows twice: as blocks, and as the floats that the tree's CPU dequantizer makes of them.
static void upload_pool() {
    operands & o = current;
    const std::vector<char> & sample = quantized_sample(o.type);
    const size_t block_bytes = ggml_type_size(o.type);
    std::vector<char> blocks(POOL_ROWS * ggml_row_size(o.type, o.k));
    for (size_t b = 0; b < blocks.size() / block_bytes; ++b) {
        memcpy(&blocks[b * block_bytes], &sample[scramble(b) % (sample.size() / block_bytes) * block_bytes],
               block_bytes);
    }
    upload(o.pool, blocks.data(), blocks.size());
    if (o.type == GGML_TYPE_F32) {
        upload(o.pool_floats, blocks.data(), blocks.size());
        return;
    }
    std::vector<float> floats(POOL_ROWS * o.k);
    ggml_get_type_traits(o.type)->to_float(blocks.data(), floats.data(), floats.size());
    upload(o.pool_floats, floats.data(), floats.size() * sizeof(float));
}

using request = std::pair<device_buffer *, size_t>;

// What earlier points left may be what is in the way, so a failure starts afresh once.
static size_t reserve_all(const std::initializer_list<request> requests) {
    size_t missing = 0;
    for (int attempt = 0; attempt < 2; ++attempt) {
        missing = 0;
        for (const auto & [buffer, bytes] : requests) {
            missing += buffer->reserve(bytes);
        }
        if (missing == 0) {
            break;
        }
        for (const request & r : requests) {
            r.first->release();
        }
        for (device_buffer * buffer : {&current.activations, &current.output, &current.reference, &current.scratch}) {
            buffer->release();
        }
    }
    return missing;
}

uint64_t mt_set_weights(const int32_t type, const int64_t m, const int64_t k, const int64_t experts) {
    operands & o = current;
    o.type = ggml_type(type);
    o.m = m;
    o.k = k;
    o.experts = experts;

    // Kernels read past the last row, into padding that ggml's buffers keep at zero.
    const size_t row_bytes = ggml_row_size(o.type, k);
    const int64_t rows = m * o.matrices();
    o.copy_bytes = GGML_PAD(rows * row_bytes + ggml_row_size(o.type, MATRIX_ROW_PADDING), 256);
    // A small MoE batch touches few of a copy's experts, so it rotates over more bytes.
    const size_t rotation = (experts ? 8 : 3) * o.cache_bytes;
    o.copies = std::min<size_t>((rotation + o.copy_bytes - 1) / o.copy_bytes, 64);
    o.copies = std::max<int64_t>(o.copies, 1);

    if (const size_t missing = reserve_all({{&o.weights, o.copies * o.copy_bytes},
                                            {&o.pool, POOL_ROWS * row_bytes},
                                            {&o.pool_floats, POOL_ROWS * k * sizeof(float)}})) {
        return missing;
    }
    upload_pool();
    CUDA_CHECK(cudaMemsetAsync(o.weights.data, 0, o.copies * o.copy_bytes, o.stream));
    for (int64_t copy = 0; copy < o.copies; ++copy) {
        mt_fill_weights<<<rows, BLOCK, 0, o.stream>>>(o.weights.data + copy * o.copy_bytes, o.pool.data, row_bytes,
                                                      copy * rows);
    }
    CUDA_CHECK(cudaGetLastError());
    return 0;
}

static void describe_tensors() {
    operands & o = current;
    // ggml_init would wait for the lock that mt_prepare holds.
    ggml_reset(o.tensors);
    ggml_tensor * weights = ggml_new_tensor_3d(o.tensors, o.type, o.k, o.m, o.matrices());
    if (o.experts) {
        ggml_tensor * x = ggml_new_tensor_3d(o.tensors, GGML_TYPE_F32, o.k, o.shared ? 1 : o.used, o.n);
        o.dst = ggml_mul_mat_id(o.tensors, weights, x, ggml_new_tensor_2d(o.tensors, GGML_TYPE_I32, o.used, o.n));
    } else {
        o.dst = ggml_mul_mat(o.tensors, weights, ggml_new_tensor_2d(o.tensors, GGML_TYPE_F32, o.k, o.n));
    }
    // The matmul paths ask a tensor's buffer for its usage and nothing else.
    static ggml_backend_buffer buffer = {};
    buffer.usage = GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    weights->buffer = o.dst->src[1]->buffer = o.dst->buffer = &buffer;
    o.dst->src[1]->data = o.activations.data;
    o.dst->data = o.result();
}

ggml_tensor * operands::operation(const int turn) {
    dst->src[0]->data = weights.data + turn % copies * copy_bytes;
    if (experts) {
        dst->src[2]->data = (void *)routing(turn);
    }
    return dst;
}

uint64_t mt_set_batch(const int64_t n, const int64_t used, const bool shared, const bool outliers, const bool gated,
                      const int32_t * ids, const int32_t routings) {
    operands & o = current;
    o.n = n;
    o.used = used;
    o.shared = shared;
    o.gated = gated;
    o.routings = routings;

    // BLAS needs most: the weights as floats, and two copies of activations and output. The rest is stream-k's
    // partial tiles, and room for MMQ's reads past its activations.
    const size_t columns = o.output_columns();
    const size_t scratch = (o.m * o.k + 2 * columns * (o.k + MATRIX_ROW_PADDING + o.m)) * sizeof(float) + (64 << 20);
    const size_t id_bytes = o.experts ? routings * columns * sizeof(int32_t) : 0;
    if (const size_t missing = reserve_all({{&o.activations, o.activation_columns() * o.k * sizeof(float)},
                                            {&o.ids, id_bytes},
                                            {&o.output, (columns + 2 * GUARD_COLUMNS) * o.m * sizeof(float)},
                                            {&o.reference, o.activation_columns() * POOL_ROWS * sizeof(float)},
                                            {&o.scratch, scratch}})) {
        o.weights.release();
        return missing;
    }
    if (o.experts) {
        upload(o.ids, ids, id_bytes);
    }
    mt_fill_activations<<<o.activation_columns(), BLOCK, 0, o.stream>>>((float *)o.activations.data, o.k, outliers);
    compute_reference();
    describe_tensors();
    return 0;
}

void mt_evict() {
    const operands & o = current;
    const auto read = [&](const char * data, const size_t bytes) {
        mt_read_all<<<1024, BLOCK, 0, o.stream>>>((const int4 *)data, bytes / sizeof(int4), (int *)o.eviction.data);
    };
    read(o.eviction.data, o.eviction.size);
    read(o.activations.data, std::min(o.activation_columns() * o.k * sizeof(float), o.cache_bytes / 2));
    CUDA_CHECK(cudaGetLastError());
}
