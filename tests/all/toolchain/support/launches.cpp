// Has a tree's own back end compute one graph for each line read, over a test runtime that prints its launches.
//   type_id m k n experts used operation
// With an argument, each graph gets a back end of its own, so that it allocates all the memory that it needs.
#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cuda.h"

#include <algorithm>
#include <cstdio>

// HIP's host code expects this of the device code, which the test does not build.
void * __hip_gpubin_handle_;

enum { ALONE, AND_A_SUM, GATED, SCALED, GATED_AND_SCALED, BATCHED, STRIDED_KEYS };

constexpr int HEADS = 8;

int main(const int argc, char **) {
    ggml_backend_t backend = ggml_backend_cuda_init(0);
    ggml_backend_buffer_t memory = ggml_backend_alloc_buffer(backend, size_t(1) << 40);
    ggml_backend_buffer_set_usage(memory, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    int type, m, k, n, experts, used, operation;
    while (scanf("%d %d %d %d %d %d %d", &type, &m, &k, &n, &experts, &used, &operation) == 7) {
        backend = argc > 1 ? ggml_backend_cuda_init(0) : backend;
        ggml_context * tensors = ggml_init({1 << 20, nullptr, true});
        const int heads = operation >= BATCHED ? HEADS : 1;
        ggml_tensor * tokens = ggml_new_tensor_3d(tensors, GGML_TYPE_F32, k, experts ? 1 : n, experts ? n : heads);
        ggml_tensor * ids = ggml_new_tensor_2d(tensors, GGML_TYPE_I32, std::max(used, 1), n);
        const auto multiply = [&] {
            ggml_tensor * weights = ggml_new_tensor_3d(tensors, ggml_type(type), k, m, std::max(experts, heads));
            if (operation == STRIDED_KEYS) {
                weights = ggml_permute(tensors, ggml_reshape_3d(tensors, weights, k, heads, m), 0, 2, 1, 3);
            }
            ggml_tensor * product =
                experts ? ggml_mul_mat_id(tensors, weights, tokens, ids) : ggml_mul_mat(tensors, weights, tokens);
            const bool has_scale = operation == SCALED || operation == GATED_AND_SCALED;
            return has_scale ? ggml_mul(tensors, product, ggml_new_tensor_1d(tensors, GGML_TYPE_F32, 1)) : product;
        };
        ggml_tensor * result = multiply();
        if (operation == AND_A_SUM) {
            ggml_tensor * other = ggml_new_tensor_2d(tensors, GGML_TYPE_F32, m, experts ? experts : n);
            result = experts ? ggml_add_id(tensors, result, other, ids) : ggml_add(tensors, result, other);
        } else if (operation == GATED || operation == GATED_AND_SCALED) {
            result = ggml_swiglu_split(tensors, result, multiply());
        }
        ggml_cgraph * graph = ggml_new_graph(tensors);
        ggml_build_forward_expand(graph, result);

        // No kernel runs, so the memory of the weights is never touched.
        char * next = (char *)ggml_backend_buffer_get_base(memory);
        for (ggml_tensor * one = ggml_get_first_tensor(tensors); one; one = ggml_get_next_tensor(tensors, one)) {
            one->buffer = memory;
            one->data = next;
            next += GGML_PAD(ggml_nbytes(one), 1 << 20) + (1 << 20);
        }
        // Without a kernel for experts, the host reads these.
        for (int i = 0; i < used * n; ++i) {
            ((int *)ids->data)[i] = i % experts;
        }
        ggml_backend_graph_compute(backend, graph);
        printf("\n");
        ggml_free(tensors);
    }
}
