// Has ggml's own back end compute the graph of one operation, so that its fusion and its dispatch are upstream's.
// The operations of ggml-cuda.cu that no such graph has stay unresolved and are never called.
#include "abi.h"
#include "module.h"
#include "operands.cuh"

#include "ggml-cuda.cu"

// A stack like upstream's VMM pool, in memory reserved beforehand: a captured graph's pointers stay valid,
// and its high-water mark is the operation's extra memory.
struct scratch_pool : ggml_cuda_pool {
    size_t used = 0;

    void * alloc(const size_t size, size_t * actual_size) override {
        void * pointer = current.scratch.data + used;
        *actual_size = GGML_PAD(size, 128);
        used += *actual_size;
        GGML_ASSERT(used <= current.scratch.size && "the operation needs more scratch memory than mmq-tune expects");
        mt_seen.scratch_bytes = std::max<uint64_t>(mt_seen.scratch_bytes, used);
        return pointer;
    }

    void free(void *, const size_t size) override {
        used -= size;
    }
};

static ggml_backend_t backend = nullptr;
static ggml_backend_cuda_context * context = nullptr;

void * mt_init(const int32_t device, const uint64_t cache_bytes, const uint64_t memory_limit, const char * samples) {
    ggml_log_set(
        [](const ggml_log_level level, const char * text, void *) {
            if (level == GGML_LOG_LEVEL_ERROR) {
                fputs(text, stderr);
            }
        },
        nullptr);
    ggml_cuda_set_device(device);
    backend = ggml_backend_cuda_init(device);
    context = (ggml_backend_cuda_context *)backend->context;
    context->pools[device][0] = std::make_unique<scratch_pool>();
    current.tensors = ggml_init({GRAPH_SIZE * ggml_tensor_overhead() + ggml_graph_overhead_custom(GRAPH_SIZE, false),
                                 nullptr, /*no_alloc =*/true});
    current.buffer_type = ggml_backend_cuda_buffer_type(device);
    current.stream = context->stream();
    current.samples = samples;
    current.cache_bytes = cache_bytes;
    current.memory_left = memory_limit;
    return current.eviction.reserve(2 * cache_bytes + 4096) == 0 ? current.stream : nullptr;
}

void mt_note_launch(const int J, const bool fallback, const int nthreads, const int occupancy, const int I,
                    const bool stream_k, const int shared_bytes) {
    mt_seen.J = J;
    mt_seen.fallback = fallback;
    mt_seen.nthreads = nthreads;
    mt_seen.occupancy = occupancy;
    mt_seen.I = I;
    mt_seen.stream_k = stream_k;
    mt_seen.shared_bytes = shared_bytes;
}

void mt_note(const char * tag, const int value) {
    for (auto & number : mt_seen.numbers.each) {
        if (number.tag[0] == 0 || strncmp(number.tag, tag, sizeof(number.tag)) == 0) {
            number = {{tag[0], tag[1]}, uint16_t(value)};
            return;
        }
    }
    GGML_ABORT("a launch tells more numbers than mmq-tune has room for");
}

int mt_number(const char * tag) {
    for (const auto & number : mt_chosen.numbers.each) {
        if (strncmp(number.tag, tag, sizeof(number.tag)) == 0) {
            return number.value;
        }
    }
    return 0;
}

static __global__ void mt_add(float * sum, const float * a, const float * b, const int64_t count) {
    const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (i < count) {
        sum[i] = a[i] + b[i];
    }
}

// For the GPUs on which MMVQ does not fuse a sum. Upstream's takes long to compile, and all candidates run the same.
void ggml_cuda_op_add(ggml_backend_cuda_context & ctx, ggml_tensor * sum) {
    constexpr int BLOCK = 128;
    const int64_t count = ggml_nelements(sum);
    mt_add<<<(count + BLOCK - 1) / BLOCK, BLOCK, 0, ctx.stream()>>>((float *)sum->data, (float *)sum->src[0]->data,
                                                                    (float *)sum->src[1]->data, count);
}

static __global__ void mt_scale(float * scaled, const float * x, const float * scale, const int64_t count) {
    const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (i < count) {
        scaled[i] = x[i] * *scale;
    }
}

// The same for a scale that the matmul's kernel does not apply.
void ggml_cuda_op_mul(ggml_backend_cuda_context & ctx, ggml_tensor * scaled) {
    constexpr int BLOCK = 128;
    const int64_t count = ggml_nelements(scaled);
    mt_scale<<<(count + BLOCK - 1) / BLOCK, BLOCK, 0, ctx.stream()>>>(
        (float *)scaled->data, (float *)scaled->src[0]->data, (float *)scaled->src[1]->data, count);
}

// ggml_cuda_should_use_mmvf's parameters differ between trees. Of these, the one whose call compiles is taken.
template <typename Tensor>
static auto mmvf_takes(const Tensor * x, const int cc, const int warp_size)
    -> decltype(ggml_cuda_should_use_mmvf(x, cc, warp_size, 1)) {
    return ggml_cuda_should_use_mmvf(x, cc, warp_size, 1);
}

template <typename Tensor>
static auto mmvf_takes(const Tensor * x, const int cc, const int warp_size)
    -> decltype(ggml_cuda_should_use_mmvf(x->type, cc, warp_size, x->ne, x->nb, 1)) {
    return ggml_cuda_should_use_mmvf(x->type, cc, warp_size, x->ne, x->nb, 1);
}

template <typename Tensor>
static auto mmvf_takes(const Tensor * x, const int cc, int)
    -> decltype(ggml_cuda_should_use_mmvf(x->type, cc, x->ne, x->nb, 1)) {
    return ggml_cuda_should_use_mmvf(x->type, cc, x->ne, x->nb, 1);
}

// Asked about one token, upstream's own predicates say whether a kernel can take these weights at all.
bool mt_supports(const int32_t kernel) {
    mt_chosen = {};
    const operands & o = current;
    const ggml_tensor * weights = o.up;
    const auto & device = ggml_cuda_info().devices[context->device];
    constexpr int MMF_MAX_BATCH_SIZE = 16;
    switch (kernel) {
        case MT_MMVQ:
            return ggml_is_quantized(o.type) &&
                   o.n <= (o.experts ? get_mmvq_mmid_max_batch(o.type, device.cc) : MMVQ_MAX_BATCH_SIZE);
        case MT_MMQ:
            return ggml_cuda_should_use_mmq(o.type, device.cc, 1, o.experts);
        case MT_MMVF:
            return o.n <= MMVF_MAX_BATCH_SIZE && mmvf_takes(weights, device.cc, device.warp_size);
        case MT_MMF:
            return (o.experts || o.n <= MMF_MAX_BATCH_SIZE) &&
                   ggml_cuda_should_use_mmf(o.type, device.cc, device.warp_size, weights->ne, weights->nb, 1, false);
        default:
            return true;
    }
}

// Upstream reads this variable at every call of BLAS.
static void choose_blas_type(const bool bf16) {
    constexpr const char * VARIABLE = "GGML_CUDA_CUBLAS_COMPUTE_TYPE";
    bf16 ? setenv(VARIABLE, "bf16", /*overwrite =*/1) : unsetenv(VARIABLE);
}

void mt_run(const mt_choice * choice, const int32_t rotation, mt_launch * launch) {
    mt_chosen = *choice;
    mt_seen = {};
    choose_blas_type(mt_number("bf"));
    GGML_ASSERT(ggml_backend_graph_compute_async(backend, current.graph_for(rotation)) == GGML_STATUS_SUCCESS);
    CUDA_CHECK(cudaGetLastError());
    *launch = mt_seen;
    if (launch->synchronizes) {
        launch->kernel = MT_BLAS;
    }
}
