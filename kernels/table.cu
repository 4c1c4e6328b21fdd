// The host side of one type's whole table: upstream's MMQ from quantizing the activations to the choice of a tile.
// The kernels are in its parts. The other types' stay unresolved and are never called.
#include "module.h"

#include "common.cuh"

// A function, because a part may be set up before this file is.
static std::vector<mt_find_row> & parts() {
    static std::vector<mt_find_row> all;
    return all;
}

bool mt_add_part(const mt_find_row find, const bool is_tuned) {
    parts().insert(is_tuned ? parts().begin() : parts().end(), find);
    return true;
}

void * mt_row_entry(const int type, const int J, const bool fallback, const bool fused) {
    for (const mt_find_row find : parts()) {
        if (void * launch = find(type, J, fallback, fused)) {
            return launch;
        }
    }
    return nullptr;
}

// What mul_mat_q_switch_J calls in place of launch_mul_mat_q. Older trees lack the last two arguments.
struct mmq_args;
template <ggml_type type, int J, bool fallback, auto precision = 0, bool fused = false>
static void mt_launch_from_part(ggml_backend_cuda_context & ctx, const mmq_args & args, cudaStream_t stream) {
    void * launch = mt_row_entry(type, J, fallback, fused);
    GGML_ASSERT(launch && "the selector has picked a J that the table lacks");
    ((void (*)(ggml_backend_cuda_context &, const mmq_args &, cudaStream_t))launch)(ctx, args, stream);
}

#include "mmq.cu"

// Includes the type's file of template instances.
#include "table.inc"

void * mt_table_entry() {
    return (void *)ggml_cuda_mul_mat_q;
}
