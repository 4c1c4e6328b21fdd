// Has a tree's own back end compute one graph for each line read, over a test runtime that prints its launches.
//   type_id m k n experts used operation      where operation is 0 (alone), 1 (and a sum) or 2 (gate and up)
#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cuda.h"

#include <algorithm>
#include <cstdio>

// HIP's host code expects this of the device code, which the test does not build.
void * __hip_gpubin_handle_;

int main() {
    ggml_backend_t backend = ggml_backend_cuda_init(0);
    ggml_backend_buffer_t memory = ggml_backend_alloc_buffer(backend, size_t(1) << 40);
    ggml_backend_buffer_set_usage(memory, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    int type, m, k, n, experts, used, operation;
    while (scanf("%d %d %d %d %d %d %d", &type, &m, &k, &n, &experts, &used, &operation) == 7) {
        ggml_context * tensors = ggml_init({1 << 20, nullptr, true});
        ggml_tensor * tokens = ggml_new_tensor_3d(tensors, GGML_TYPE_F32, k, experts ? 1 : n, experts ? n : 1);
        ggml_tensor * ids = ggml_new_tensor_2d(tensors, GGML_TYPE_I32, std::max(used, 1), n);
        const auto multiply = [&] {
            ggml_tensor * weights = ggml_new_tensor_3d(tensors, ggml_type(type), k, m, std::max(experts, 1));
            return experts ? ggml_mul_mat_id(tensors, weights, tokens, ids) : ggml_mul_mat(tensors, weights, tokens);
        };
        ggml_tensor * result = multiply();
        if (operation == 1) {
            ggml_tensor * other = ggml_new_tensor_2d(tensors, GGML_TYPE_F32, m, experts ? experts : n);
            result = experts ? ggml_add_id(tensors, result, other, ids) : ggml_add(tensors, result, other);
        } else if (operation == 2) {
            result = ggml_swiglu_split(tensors, result, multiply());
        }
        ggml_cgraph * graph = ggml_new_graph(tensors);
        ggml_build_forward_expand(graph, result);

        // No kernel runs, so the memory is never touched.
        char * next = (char *)ggml_backend_buffer_get_base(memory);
        for (ggml_tensor * one = ggml_get_first_tensor(tensors); one; one = ggml_get_next_tensor(tensors, one)) {
            one->buffer = memory;
            one->data = next;
            next += GGML_PAD(ggml_nbytes(one), 1 << 20) + (1 << 20);
        }
        ggml_backend_graph_compute(backend, graph);
        printf("\n");
        ggml_free(tensors);
    }
}
