// Included into ggml-cuda.cu just above ggml_cuda_mul_mat, to see which kernel it picks and to send MMQ to a module.

extern void * mt_current_row;
extern int mt_current_J;
static void * mt_current_table = nullptr;
static mt_launch mt_seen = {};

// Set to push MUL_MAT_ID down its per-expert BLAS path, which has no entry point of its own.
static bool mt_blas_only = false;

// Older trees' ggml_cuda_mul_mat_q has no argument for fusion.
template <typename... Fusion>
static void mt_call(void (*run)(ggml_backend_cuda_context &, const ggml_tensor *, const ggml_tensor *,
                                const ggml_tensor *, ggml_tensor *, Fusion...),
                    ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                    const ggml_tensor * ids, ggml_tensor * dst,
                    [[maybe_unused]] const ggml_cuda_mm_fusion_args_host * fusion) {
    run(ctx, src0, src1, ids, dst, Fusion(fusion)...);
}

static void mt_mul_mat_q(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                         const ggml_tensor * ids, ggml_tensor * dst,
                         const ggml_cuda_mm_fusion_args_host * fusion = nullptr) {
    mt_seen.kernel = MT_MMQ;
    auto * run = mt_current_row ? ggml_cuda_mul_mat_q : (decltype(&ggml_cuda_mul_mat_q))mt_current_table;
    mt_call(run, ctx, src0, src1, ids, dst, fusion);
}

static bool mt_may_run_floats(const ggml_type type) {
    return !mt_blas_only && !ggml_is_quantized(type);
}

[[maybe_unused]] static bool mt_may_run_floats(const ggml_tensor * weights) {
    return mt_may_run_floats(weights->type);
}

#define ggml_cuda_mul_mat_q mt_mul_mat_q
#define ggml_cuda_mul_mat_q_few(...) (mt_seen.kernel = MT_MMQ_FEW, ggml_cuda_mul_mat_q_few(__VA_ARGS__))
#define ggml_cuda_mul_mat_vec_q(...) (mt_seen.kernel = MT_MMVQ, ggml_cuda_mul_mat_vec_q(__VA_ARGS__))
#define ggml_cuda_mul_mat_vec_f(...) (mt_seen.kernel = MT_MMVF, ggml_cuda_mul_mat_vec_f(__VA_ARGS__))
#define ggml_cuda_mul_mat_f(...) (mt_seen.kernel = MT_MMF, ggml_cuda_mul_mat_f(__VA_ARGS__))
// Only the per-expert path gathers rows.
#define get_rows_cuda(...) (mt_seen.synchronizes = true, get_rows_cuda(__VA_ARGS__))

#define ggml_cuda_should_use_mmq(...) (!mt_blas_only && ggml_cuda_should_use_mmq(__VA_ARGS__))
#define ggml_cuda_should_use_mmq_few(...) (!mt_blas_only && ggml_cuda_should_use_mmq_few(__VA_ARGS__))
#define ggml_cuda_should_use_mmvq(...) (!mt_blas_only && ggml_cuda_should_use_mmvq(__VA_ARGS__))
#define get_mmvq_mmid_max_batch(...) (mt_blas_only ? 0 : get_mmvq_mmid_max_batch(__VA_ARGS__))
// The float kernels are built only when a sweep has float types.
#define ggml_cuda_should_use_mmvf(x, ...) (mt_may_run_floats(x) && ggml_cuda_should_use_mmvf(x, __VA_ARGS__))
#define ggml_cuda_should_use_mmf(x, ...) (mt_may_run_floats(x) && ggml_cuda_should_use_mmf(x, __VA_ARGS__))
