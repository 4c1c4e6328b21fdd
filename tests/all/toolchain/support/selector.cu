// Runs a patched tree's host code with no GPU, and prints what it picks for each operation read:
//   type_id m k n experts used gated  ->  nthreads occupancy I J stream_k fused takes_mmq padding
// The test puts selector.cuh's launch_mul_mat_q in place of upstream's.
#include "common.cuh"

#define cudaGetLastError() cudaSuccess
#include "mmq.cu"

#include "ggml-backend-impl.h"

static ggml_cuda_device_info device_info;

const ggml_cuda_device_info & ggml_cuda_info() {
    return device_info;
}

int ggml_cuda_get_device() {
    return 0;
}

ggml_backend_buffer_usage ggml_backend_buffer_get_usage(ggml_backend_buffer_t) {
    return GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

#ifdef TREE_FUSES
// Such a tree has these in ggml-cuda.cu.
struct ggml_cuda_stream_context {};
ggml_backend_cuda_context::ggml_backend_cuda_context(const int device) : device(device) {}
#endif

// The largest request is that for the quantized activations.
struct counting_pool : ggml_cuda_pool {
    size_t largest = 0;

    void * alloc(size_t size, size_t * actual_size) override {
        largest = std::max(largest, *actual_size = size);
        return this;
    }

    void free(void *, size_t) override {}
};

// dispatch.patch passes the operation only if one of its rules needs it.
template <typename... Operation>
static bool takes_mmq(bool (*predicate)(ggml_type, int, int64_t, int64_t, Operation...), const ggml_tensor * dst,
                      const int n, const int experts) {
    return predicate(dst->src[0]->type, device_info.devices[0].cc, n, experts, Operation(dst)...);
}

#ifdef TREE_FUSES
// The same for fused.patch.
template <typename... Operation>
static bool fuses(bool (*predicate)(ggml_type, ggml_prec, int64_t, int64_t, int64_t, int, Operation...),
                  const ggml_tensor * dst, const int n) {
    const ggml_tensor * weights = dst->src[0];
    return predicate(weights->type, GGML_PREC_Q8, weights->ne[1], n, weights->ne[2], 0, Operation(dst)...);
}
#endif

// Returns whether gate and up fused.
static bool launch(ggml_backend_cuda_context & context, ggml_tensor * dst, const int n, const bool gated) {
    const ggml_tensor * weights = dst->src[0];
#ifdef TREE_FUSES
    if (gated && weights->ne[1] % 128 == 0 && ggml_cuda_mmq_fusion_supported(weights->type) &&
        fuses(ggml_cuda_mmq_fusion_is_efficient, dst, n)) {
        ggml_cuda_mm_fusion_args_host fusion = {};
        fusion.gate = weights;
        fusion.glu_op = GGML_GLU_OP_SWIGLU;
        ggml_cuda_mul_mat_q(context, weights, dst->src[1], dst->src[2], dst, &fusion);
        return true;
    }
#endif
    ggml_cuda_mul_mat_q(context, weights, dst->src[1], dst->src[2], dst);
    return false;
}

int main(int, char ** argv) {
    device_info.devices[0].cc = atoi(argv[1]);
    device_info.devices[0].nsm = atoi(argv[2]);
    device_info.devices[0].smpbo = atoi(argv[3]);
    auto & context = *new ggml_backend_cuda_context(0);
    auto * pool = new counting_pool;
    context.pools[0][0].reset(pool);
    context.streams[0][0] = cudaStream_t(pool);

    int type, m, k, n, experts, used, gated;
    while (scanf("%d %d %d %d %d %d %d", &type, &m, &k, &n, &experts, &used, &gated) == 7) {
        ggml_context * tensors = ggml_init({1 << 16, nullptr, true});
        ggml_tensor * weights = ggml_new_tensor_3d(tensors, ggml_type(type), k, m, std::max(experts, 1));
        ggml_tensor * dst = experts
                                ? ggml_mul_mat_id(tensors, weights, ggml_new_tensor_3d(tensors, GGML_TYPE_F32, k, 1, n),
                                                  ggml_new_tensor_2d(tensors, GGML_TYPE_I32, used, n))
                                : ggml_mul_mat(tensors, weights, ggml_new_tensor_2d(tensors, GGML_TYPE_F32, k, n));
        pool->largest = 0;
        const bool fused = launch(context, dst, n, gated);
        const size_t columns = size_t(n) * std::max(used, 1) * GGML_PAD(k, MATRIX_ROW_PADDING) / (4 * QK8_1);
        printf("%d %d %zu\n", fused, takes_mmq(ggml_cuda_should_use_mmq, dst, n, experts),
               pool->largest / sizeof(block_q8_1_mmq) - columns);
        ggml_free(tensors);
    }
}
