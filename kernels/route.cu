// Upstream's mmq.cu, with its jump to the tile selector turned into a jump to one candidate row.
#include "abi.h"

#include "mmq.cuh"

mt_choice mt_chosen = {};

// Where mmq.cu picks J itself, it cuts the work into tiles and pads for them before the jump.
[[maybe_unused]] static void mt_impose_row(int & J, int & nthreads) {
    J = mt_chosen.J;
    nthreads = 512; // the most that a row can have, and so the most padding
}

template <ggml_type, auto...>
static void mt_launch_row(ggml_backend_cuda_context & ctx, const mmq_args & args, cudaStream_t stream) {
    ((void (*)(ggml_backend_cuda_context &, const mmq_args &, cudaStream_t))mt_chosen.row)(ctx, args, stream);
}

#define mul_mat_q_case mt_launch_row
#include "mmq.cu"
