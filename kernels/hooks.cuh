// Included into ggml-cuda.cu below its own includes. The macros wrap the functions that it calls in other files,
// to see which kernel it picks and to let a candidate overrule it. All else in it runs as it is.

extern mt_choice mt_chosen;
static mt_launch mt_seen = {};

// Older trees' ggml_cuda_mul_mat_q has no argument for fusion.
template <typename... Fusion>
static void mt_call(void (*run)(ggml_backend_cuda_context &, const ggml_tensor *, const ggml_tensor *,
                                const ggml_tensor *, ggml_tensor *, Fusion...),
                    ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                    const ggml_tensor * ids, ggml_tensor * dst,
                    [[maybe_unused]] const ggml_cuda_mm_fusion_args_host * fusion) {
    run(ctx, src0, src1, ids, dst, Fusion(fusion)...);
}

// The harness's own ggml_cuda_mul_mat_q is that of route.cu, which ends in the chosen row.
static void mt_mul_mat_q(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                         const ggml_tensor * ids, ggml_tensor * dst,
                         const ggml_cuda_mm_fusion_args_host * fusion = nullptr) {
    mt_seen.kernel = MT_MMQ;
    mt_seen.fused = fusion && fusion->gate;
    auto * run = mt_chosen.row ? ggml_cuda_mul_mat_q : (decltype(&ggml_cuda_mul_mat_q))mt_chosen.table;
    mt_call(run, ctx, src0, src1, ids, dst, fusion);
}

static void mt_mul_mat_vec_q(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                             const ggml_tensor * ids, ggml_tensor * dst,
                             const ggml_cuda_mm_fusion_args_host * fusion = nullptr) {
    mt_seen.kernel = MT_MMVQ;
    auto * run = mt_chosen.mmvq ? (decltype(&ggml_cuda_mul_mat_vec_q))mt_chosen.mmvq : ggml_cuda_mul_mat_vec_q;
    run(ctx, src0, src1, ids, dst, fusion);
}

// The float kernels are built only when a sweep has float types, so nothing else may ask for them.
static bool mt_is_float(const ggml_type type) {
    return !ggml_is_quantized(type);
}

[[maybe_unused]] static bool mt_is_float(const ggml_tensor * weights) {
    return mt_is_float(weights->type);
}

// Upstream's answer to whether `wanted` should run, unless the candidate names a kernel.
#define MT_ANSWER(wanted, upstreams) (mt_chosen.kernel == MT_STOCK ? (upstreams) : mt_chosen.kernel == (wanted))

#define ggml_cuda_should_use_mmq(...) MT_ANSWER(MT_MMQ, ggml_cuda_should_use_mmq(__VA_ARGS__))
#define ggml_cuda_should_use_mmq_few(...) MT_ANSWER(MT_MMQ_FEW, ggml_cuda_should_use_mmq_few(__VA_ARGS__))
#define ggml_cuda_should_use_mmvq(...) MT_ANSWER(MT_MMVQ, ggml_cuda_should_use_mmvq(__VA_ARGS__))
#define ggml_cuda_should_use_mmvf(x, ...)                                                                              \
    (mt_is_float(x) && MT_ANSWER(MT_MMVF, ggml_cuda_should_use_mmvf(x, __VA_ARGS__)))
#define ggml_cuda_should_use_mmf(x, ...) (mt_is_float(x) && MT_ANSWER(MT_MMF, ggml_cuda_should_use_mmf(x, __VA_ARGS__)))
#define get_mmvq_mmid_max_batch(...) (MT_ANSWER(MT_MMVQ, true) ? get_mmvq_mmid_max_batch(__VA_ARGS__) : 0)
#define ggml_cuda_mmq_fusion_is_efficient(...)                                                                         \
    (mt_chosen.fusion == MT_AS_THE_TABLE_SAYS ? ggml_cuda_mmq_fusion_is_efficient(__VA_ARGS__)                         \
                                              : mt_chosen.fusion == MT_FUSED)

#define ggml_cuda_mul_mat_q mt_mul_mat_q
#define ggml_cuda_mul_mat_q_few(...) (mt_seen.kernel = MT_MMQ_FEW, ggml_cuda_mul_mat_q_few(__VA_ARGS__))
#define ggml_cuda_mul_mat_vec_q mt_mul_mat_vec_q
#define ggml_cuda_mul_mat_vec_f(...) (mt_seen.kernel = MT_MMVF, ggml_cuda_mul_mat_vec_f(__VA_ARGS__))
#define ggml_cuda_mul_mat_f(...) (mt_seen.kernel = MT_MMF, ggml_cuda_mul_mat_f(__VA_ARGS__))
#define ggml_get_to_bf16_cuda(...) (mt_note("bf", 16), ggml_get_to_bf16_cuda(__VA_ARGS__))
// Only MUL_MAT_ID's path of one matmul per expert gathers rows.
#define get_rows_cuda(...) (mt_seen.synchronizes = true, get_rows_cuda(__VA_ARGS__))
