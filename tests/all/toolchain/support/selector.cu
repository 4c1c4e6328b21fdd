// Runs a patched tree's host code with no GPU, and prints the row and the kernel that it picks for each shape read:
//   type_id m k n experts used  ->  nthreads occupancy I J stream_k padding kernel
// The test puts selector.cuh's launch_mul_mat_q in place of upstream's, and cuts the dispatch rule out into rule.inc.
#include "common.cuh"

#define cudaGetLastError() cudaSuccess
#include "mmq.cu"

#include "ggml-backend-impl.h"
#include "mmf.cuh"
#include "mmvf.cuh"

#define ggml_cuda_should_use_mmf(...) true
#define ggml_cuda_should_use_mmvf(...) true
#include "rule.inc"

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

// The largest request is that for the quantized activations.
struct counting_pool : ggml_cuda_pool {
    size_t largest = 0;

    void * alloc(size_t size, size_t * actual_size) override {
        largest = std::max(largest, *actual_size = size);
        return this;
    }

    void free(void *, size_t) override {}
};

int main(int, char ** argv) {
    device_info.devices[0].cc = atoi(argv[1]);
    device_info.devices[0].nsm = atoi(argv[2]);
    device_info.devices[0].smpbo = atoi(argv[3]);
    auto & context = *new ggml_backend_cuda_context(0);
    auto * pool = new counting_pool;
    context.pools[0][0].reset(pool);
    context.streams[0][0] = cudaStream_t(pool);

    int type, m, k, n, experts, used;
    while (scanf("%d %d %d %d %d %d", &type, &m, &k, &n, &experts, &used) == 6) {
        ggml_context * tensors = ggml_init({1 << 16, nullptr, true});
        ggml_tensor * weights = ggml_new_tensor_3d(tensors, ggml_type(type), k, m, std::max(experts, 1));
        ggml_tensor * dst = experts
                                ? ggml_mul_mat_id(tensors, weights, ggml_new_tensor_3d(tensors, GGML_TYPE_F32, k, 1, n),
                                                  ggml_new_tensor_2d(tensors, GGML_TYPE_I32, used, n))
                                : ggml_mul_mat(tensors, weights, ggml_new_tensor_2d(tensors, GGML_TYPE_F32, k, n));
        pool->largest = 0;
        ggml_cuda_mul_mat_q(context, weights, dst->src[1], dst->src[2], dst);
        const size_t columns = size_t(n) * std::max(used, 1) * GGML_PAD(k, MATRIX_ROW_PADDING) / (4 * QK8_1);
        printf("%zu %d\n", pool->largest / sizeof(block_q8_1_mmq) - columns,
               ggml_cuda_mul_mat_tuned_kernel(dst, device_info.devices[0].cc));
        ggml_free(tensors);
    }
}
