template <ggml_type type, int J, bool fallback, ggml_prec precision = GGML_PREC_Q8, bool fused = false>
static void launch_mul_mat_q(ggml_backend_cuda_context &, const mmq_args &, cudaStream_t) {
    const int cc = ggml_cuda_info().devices[0].cc;
    const ggml_cuda_mmq_config config = ggml_cuda_mmq_get_config(type, J, fallback, cc, precision);
    printf("%d %d %d %d %d ", config.nthreads, config.occupancy, config.I, config.J, config.stream_k);
}
