// What a contributor's own script measures: Q4_K matmuls through ggml, in milliseconds over two of Llama-3-8B's shapes.
// As a program it runs the library that it is linked with. Under Kernel Tuner it holds one candidate row itself.
#include "ggml-alloc.h"
#include "ggml-backend-impl.h"
#include "ggml-cuda.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef kernel_tuner
#include "mmq.cuh"

template <ggml_type, auto...>
static void launch_candidate(ggml_backend_cuda_context & ctx, const mmq_args & args, cudaStream_t stream) {
    launch_mul_mat_q<GGML_TYPE_Q4_K, TUNED_J, false>(ctx, args, stream);
}

#define mul_mat_q_case launch_candidate
#include "mmq.cu"

static void run(ggml_backend_t backend, ggml_cgraph * graph) {
    ggml_tensor * dst = ggml_graph_node(graph, 0);
    ggml_cuda_mul_mat_q(*(ggml_backend_cuda_context *)backend->context, dst->src[0], dst->src[1], nullptr, dst);
}
#else
static void run(ggml_backend_t backend, ggml_cgraph * graph) {
    ggml_backend_graph_compute_async(backend, graph);
}
#endif

static float time_shape(ggml_backend_t backend, const int64_t m, const int64_t k, const int64_t n) {
    constexpr int LAUNCHES = 20;
    ggml_context * context = ggml_init({1 << 20, nullptr, /*no_alloc =*/true});
    ggml_tensor * weights = ggml_new_tensor_2d(context, GGML_TYPE_Q4_K, k, m);
    ggml_tensor * x = ggml_new_tensor_2d(context, GGML_TYPE_F32, k, n);
    ggml_cgraph * graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, ggml_mul_mat(context, weights, x));
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backend);

    std::vector<float> values(k * n);
    for (float & value : values) {
        value = drand48() - 0.5;
    }
    std::vector<char> blocks(ggml_nbytes(weights));
    const size_t row_bytes = ggml_quantize_chunk(GGML_TYPE_Q4_K, values.data(), blocks.data(), 0, 1, k, nullptr);
    for (int64_t row = 1; row < m; ++row) {
        std::copy_n(blocks.data(), row_bytes, &blocks[row * row_bytes]);
    }
    ggml_backend_tensor_set(weights, blocks.data(), 0, blocks.size());
    ggml_backend_tensor_set(x, values.data(), 0, ggml_nbytes(x));

    run(backend, graph);
    ggml_backend_synchronize(backend);
    const auto start = std::chrono::steady_clock::now();
    for (int launch = 0; launch < LAUNCHES; ++launch) {
        run(backend, graph);
    }
    ggml_backend_synchronize(backend);
    const std::chrono::duration<float, std::milli> elapsed = std::chrono::steady_clock::now() - start;
    ggml_backend_buffer_free(buffer);
    ggml_free(context);
    return elapsed.count() / LAUNCHES;
}

static float time_shapes(const int n) {
    ggml_backend_t backend = ggml_backend_cuda_init(0);
    const float milliseconds = time_shape(backend, 4096, 4096, n) + time_shape(backend, 14336, 4096, n);
    ggml_backend_free(backend);
    return milliseconds;
}

#ifdef kernel_tuner
extern "C" float measure() {
    return time_shapes(TUNED_J);
}
#else
int main(const int argc, char ** argv) {
    for (int i = 1; i < argc; ++i) {
        printf("n = %s: %.4f ms\n", argv[i], time_shapes(atoi(argv[i])));
    }
}
#endif
