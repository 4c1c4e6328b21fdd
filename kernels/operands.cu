// Fills the device with seeded weights and activations.
#include "abi.h"
#include "operands.cuh"

#include "ggml-backend-impl.h"
#include "mmvq.cuh"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <mutex>

operands current;

// The tree's quantizers are slow, so each type quantizes this much once, and rows are drawn from its blocks.
constexpr int64_t SAMPLE_ROWS = 32;
constexpr int64_t SAMPLE_ROW_LENGTH = 4096;
constexpr int64_t SAMPLE_WEIGHTS = SAMPLE_ROWS * SAMPLE_ROW_LENGTH;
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

// Fills `to` with `count` values, in blocks that are drawn from `sample`.
template <typename Value>
static __global__ void mt_draw_blocks(Value * to, const size_t count, const Value * sample, const size_t sample_blocks,
                                      const size_t per_block) {
    const size_t i = blockIdx.x * size_t(BLOCK) + threadIdx.x;
    if (i < count) {
        to[i] = sample[scramble(i / per_block) % sample_blocks * per_block + i % per_block];
    }
}

template <typename Word>
static __global__ void mt_fill_weights(Word * weights, const Word * pool, const size_t row_words, const int64_t first) {
    const Word * from = pool + pool_row(first + blockIdx.x) * row_words;
    for (size_t i = threadIdx.x; i < row_words; i += BLOCK) {
        weights[blockIdx.x * row_words + i] = from[i];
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
        std::vector<float> values(SAMPLE_WEIGHTS);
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

// Uploads the type's sample twice: as blocks, and as the floats that the tree's CPU dequantizer makes of them.
static void upload_sample() {
    operands & o = current;
    const std::vector<char> & sample = quantized_sample(o.type);
    std::vector<float> floats(SAMPLE_WEIGHTS);
    if (o.type == GGML_TYPE_F32) {
        memcpy(floats.data(), sample.data(), sample.size());
    } else {
        ggml_get_type_traits(o.type)->to_float(sample.data(), floats.data(), floats.size());
    }
    upload(o.sample, sample.data(), sample.size());
    upload(o.sample_floats, floats.data(), floats.size() * sizeof(float));
}

// Draws the pool's rows from the sample. `per_block` is the size of a block of weights in `Value`s.
template <typename Value>
static void draw_pool(const device_buffer & pool, const device_buffer & sample, const size_t per_block) {
    const operands & o = current;
    const size_t count = POOL_ROWS * o.k / ggml_blck_size(o.type) * per_block;
    mt_draw_blocks<<<(count + BLOCK - 1) / BLOCK, BLOCK, 0, o.stream>>>(
        (Value *)pool.data, count, (const Value *)sample.data, SAMPLE_WEIGHTS / ggml_blck_size(o.type), per_block);
}

// The size of a row must be a multiple of `Word`'s.
template <typename Word>
static void fill_weights() {
    const operands & o = current;
    const int64_t rows = o.m * o.matrices();
    for (int64_t tensor = 0; tensor < o.copies * o.tensors_per_copy(); ++tensor) {
        mt_fill_weights<<<rows, BLOCK, 0, o.stream>>>((Word *)(o.weights.data + tensor * o.tensor_bytes),
                                                      (const Word *)o.pool.data,
                                                      ggml_row_size(o.type, o.k) / sizeof(Word), tensor * rows);
    }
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
        for (device_buffer * buffer :
             {&current.activations, &current.products, &current.output, &current.reference, &current.scratch}) {
            buffer->release();
        }
    }
    return missing;
}

uint64_t mt_set_weights(const mt_weights * weights) {
    operands & o = current;
    o.type = ggml_type(weights->type);
    o.m = weights->m;
    o.k = weights->k;
    o.experts = weights->experts;
    o.heads = weights->heads;
    o.gated = weights->gated;

    // Kernels read past the last row, into padding that ggml's buffers keep at zero.
    const size_t row_bytes = ggml_row_size(o.type, o.k);
    const int64_t rows = o.m * o.matrices();
    o.tensor_bytes = GGML_PAD(rows * row_bytes + ggml_row_size(o.type, MATRIX_ROW_PADDING), 256);
    // A small MoE batch touches few of a copy's experts, so it rotates over more bytes.
    const size_t least_bytes = (o.experts ? 8 : 3) * o.cache_bytes;
    const size_t copy_bytes = o.tensors_per_copy() * o.tensor_bytes;
    o.copies = std::clamp<int64_t>((least_bytes + copy_bytes - 1) / copy_bytes, 1, 64);

    if (const size_t missing = reserve_all({{&o.weights, o.copies * copy_bytes},
                                            {&o.sample, ggml_row_size(o.type, SAMPLE_WEIGHTS)},
                                            {&o.sample_floats, SAMPLE_WEIGHTS * sizeof(float)},
                                            {&o.pool, POOL_ROWS * row_bytes},
                                            {&o.pool_floats, POOL_ROWS * o.k * sizeof(float)}})) {
        return missing;
    }
    upload_sample();
    draw_pool<char>(o.pool, o.sample, ggml_type_size(o.type));
    draw_pool<float>(o.pool_floats, o.sample_floats, ggml_blck_size(o.type));
    CUDA_CHECK(cudaMemsetAsync(o.weights.data, 0, o.copies * copy_bytes, o.stream));
    row_bytes % 4 == 0 ? fill_weights<int32_t>() : fill_weights<char>();
    CUDA_CHECK(cudaGetLastError());
    return 0;
}

// The product of `weights` and the activations `x`, which goes to `memory`.
static ggml_tensor * multiply(ggml_tensor * weights, ggml_tensor * x, void * memory) {
    const operands & o = current;
    ggml_tensor * product =
        o.experts ? ggml_mul_mat_id(o.tensors, weights, x, o.routed) : ggml_mul_mat(o.tensors, weights, x);
    if (o.f32_precision) {
        ggml_set_op_params_i32(product, 0, GGML_PREC_F32);
    }
    product->data = memory;
    return product;
}

// `product`, times the weights' scale if they have one. That goes to `memory`.
static ggml_tensor * scaled(ggml_tensor * product, void * memory) {
    const operands & o = current;
    if (!o.has_scale) {
        return product;
    }
    ggml_tensor * scale = ggml_new_tensor_1d(o.tensors, GGML_TYPE_F32, 1);
    scale->data = o.scale.data;
    ggml_tensor * result = ggml_mul(o.tensors, product, scale);
    result->data = memory;
    return result;
}

// `product`, plus the vector of its matrix if that has one. That goes to `memory`.
static ggml_tensor * summed(ggml_tensor * product, void * memory) {
    const operands & o = current;
    if (!o.has_sum) {
        return product;
    }
    ggml_tensor * addend = ggml_new_tensor_2d(o.tensors, GGML_TYPE_F32, o.m, o.matrices());
    addend->data = o.addend();
    ggml_tensor * result =
        o.experts ? ggml_add_id(o.tensors, product, addend, o.routed) : ggml_add(o.tensors, product, addend);
    result->data = memory;
    return result;
}

// The weights as llama.cpp has them. Its cache keeps the heads of each token together.
static ggml_tensor * new_weights() {
    const operands & o = current;
    if (o.heads) {
        return ggml_permute(o.tensors, ggml_new_tensor_3d(o.tensors, o.type, o.k, o.heads, o.m), 0, 2, 1, 3);
    }
    return ggml_new_tensor_3d(o.tensors, o.type, o.k, o.m, o.matrices());
}

// Builds the graph as llama.cpp does for a matrix, for one with a sum, or for a gate and an up matrix with their
// SwiGLU.
static void build_graph() {
    operands & o = current;
    // ggml_init would wait for the lock that mt_prepare holds.
    ggml_reset(o.tensors);
    ggml_tensor * x = o.experts ? ggml_new_tensor_3d(o.tensors, GGML_TYPE_F32, o.k, o.shared ? 1 : o.used, o.n)
                                : ggml_new_tensor_3d(o.tensors, GGML_TYPE_F32, o.k, o.n, o.slots());
    x->data = o.activations.data;
    o.routed = o.experts ? ggml_new_tensor_2d(o.tensors, GGML_TYPE_I32, o.used, o.n) : nullptr;
    o.up = new_weights();
    o.gate = o.gated ? ggml_dup_tensor(o.tensors, o.up) : nullptr;

    ggml_tensor * result;
    if (o.gated) {
        float * products = (float *)o.products.data;
        ggml_tensor * gate = multiply(o.gate, x, products);
        ggml_tensor * up = multiply(o.up, x, products + ggml_nelements(gate));
        const auto finished = [](ggml_tensor * product) {
            return summed(scaled(product, product->data), product->data);
        };
        result = ggml_swiglu_split(o.tensors, finished(gate), finished(up));
        result->data = o.result();
    } else if (o.has_sum) {
        result = summed(multiply(o.up, x, o.products.data), o.result());
    } else if (o.has_scale) {
        result = scaled(multiply(o.up, x, o.products.data), o.result());
    } else {
        result = multiply(o.up, x, o.result());
    }
    o.graph = ggml_new_graph_custom(o.tensors, GRAPH_SIZE, /*grads =*/false);
    ggml_build_forward_expand(o.graph, result);

    // The back end asks a tensor's buffer for its type and its usage, and nothing else.
    static ggml_backend_buffer buffer = {};
    buffer.buft = o.buffer_type;
    buffer.usage = GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    for (ggml_tensor * tensor = ggml_get_first_tensor(o.tensors); tensor;
         tensor = ggml_get_next_tensor(o.tensors, tensor)) {
        tensor->buffer = &buffer;
    }
}

ggml_cgraph * operands::graph_for(const int rotation) {
    up->data = weights.data + up_tensor(rotation) * tensor_bytes;
    if (gated) {
        gate->data = (char *)up->data + tensor_bytes;
    }
    if (experts) {
        routed->data = (void *)routing(rotation);
    }
    return graph;
}

uint64_t mt_set_batch(const mt_batch * batch) {
    operands & o = current;
    o.n = batch->n;
    o.used = batch->used;
    o.shared = batch->shared;
    o.f32_precision = batch->f32_precision;
    o.has_sum = batch->has_sum;
    o.has_scale = batch->has_scale;
    o.routings = batch->routings;

    // BLAS needs most: the weights as floats, and two copies of activations and output. The rest is stream-k's
    // partial tiles, and room for MMQ's reads past its activations.
    // Quantized weights never go to BLAS in a small batch, which keeps an output matrix within a small card.
    const size_t columns = o.output_columns();
    const size_t converted =
        ggml_is_quantized(o.type) && o.n <= MMVQ_MAX_BATCH_SIZE ? 0 : o.m * o.k * std::max<int64_t>(o.heads, 1);
    const size_t scratch = (converted + 2 * columns * (o.k + MATRIX_ROW_PADDING + o.m)) * sizeof(float) + (64 << 20);
    const size_t id_bytes = o.experts ? o.routings * columns * sizeof(int32_t) : 0;
    if (const size_t missing = reserve_all({{&o.activations, o.activation_columns() * o.k * sizeof(float)},
                                            {&o.ids, id_bytes},
                                            {&o.scale, sizeof(SCALE)},
                                            {&o.addends, o.has_sum ? o.matrices() * o.m * sizeof(float) : 0},
                                            {&o.products, o.product_bytes()},
                                            {&o.output, (columns + 2 * POISON_COLUMNS) * o.m * sizeof(float)},
                                            {&o.reference, o.activation_columns() * POOL_ROWS * sizeof(float)},
                                            {&o.scratch, scratch}})) {
        o.weights.release();
        return missing;
    }
    if (o.experts) {
        upload(o.ids, batch->ids, id_bytes);
    }
    if (o.has_scale) {
        upload(o.scale, &SCALE, sizeof(SCALE));
    }
    mt_fill_activations<<<o.activation_columns(), BLOCK, 0, o.stream>>>((float *)o.activations.data, o.k,
                                                                        batch->outliers);
    if (o.has_sum) {
        mt_fill_activations<<<o.matrices(), BLOCK, 0, o.stream>>>(o.addend(), o.m, /*outliers =*/false);
    }
    compute_reference();
    build_graph();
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
