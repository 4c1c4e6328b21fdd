// Runs one operation through upstream's own dispatch, or through one kernel of our choice.
// The operations of ggml-cuda.cu that are not matmuls stay unresolved and are never called.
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
    context = new ggml_backend_cuda_context(device);
    context->pools[device][0] = std::make_unique<scratch_pool>();
    current.tensors = ggml_init({8 * ggml_tensor_overhead(), nullptr, /*no_alloc =*/true});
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

// ggml_cuda_should_use_mmvf's parameters differ between trees.
template <typename Tensor>
static bool mmvf_takes(const Tensor * weights, const int cc, const int warp_size) {
    using predicate = decltype(ggml_cuda_should_use_mmvf);
    if constexpr (std::is_invocable_v<predicate, const Tensor *, int, int, int64_t>) {
        return ggml_cuda_should_use_mmvf(weights, cc, warp_size, 1);
    } else if constexpr (std::is_invocable_v<predicate, ggml_type, int, int, const int64_t *, const size_t *,
                                             int64_t>) {
        return ggml_cuda_should_use_mmvf(weights->type, cc, warp_size, weights->ne, weights->nb, 1);
    } else {
        return ggml_cuda_should_use_mmvf(weights->type, cc, weights->ne, weights->nb, 1);
    }
}

// Asked about one token, upstream's own predicates say whether a kernel can take these weights at all.
bool mt_supports(const int32_t kernel) {
    const operands & o = current;
    const ggml_tensor * weights = o.dst->src[0];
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

void mt_run(const int32_t kernel, void * table, void * row, const int32_t J, const int32_t turn, mt_launch * launch) {
    ggml_tensor * dst = current.operation(turn);
    const ggml_tensor *src0 = dst->src[0], *src1 = dst->src[1], *ids = dst->src[2];
    mt_current_table = table;
    mt_current_row = row;
    mt_current_J = J;
    mt_blas_only = kernel == MT_BLAS;
    mt_seen = {};
    mt_seen.kernel = MT_BLAS; // unless a hook sees another
    switch (kernel) {
        case MT_MMVQ:
            ggml_cuda_mul_mat_vec_q(*context, src0, src1, ids, dst);
            break;
        case MT_MMQ: {
            ggml_cuda_mm_fusion_args_host fusion = {};
            fusion.gate = src0;
            fusion.glu_op = GGML_GLU_OP_SWIGLU;
            ggml_cuda_mul_mat_q(*context, src0, src1, ids, dst, current.gated ? &fusion : nullptr);
            break;
        }
        case MT_MMVF:
            ggml_cuda_mul_mat_vec_f(*context, src0, src1, ids, dst);
            break;
        case MT_MMF:
            ggml_cuda_mul_mat_f(*context, src0, src1, ids, dst);
            break;
        default:
            if (ids) {
                ggml_cuda_mul_mat_id(*context, dst);
            } else if (kernel == MT_BLAS) {
                ggml_cuda_mul_mat_cublas(*context, src0, src1, dst);
            } else {
                ggml_cuda_mul_mat(*context, src0, src1, dst);
            }
    }
    CUDA_CHECK(cudaGetLastError());
    mt_blas_only = false;
    *launch = mt_seen;
    if (launch->synchronizes) {
        launch->kernel = MT_BLAS;
    }
}
