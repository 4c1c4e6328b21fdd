static constexpr __host__ __device__ ggml_cuda_mmq_config ggml_cuda_mmq_get_config_hopper(ggml_type type, int J, bool fallback) {
    CASE(GGML_TYPE_Q4_K, 256, 1, 128,  96, GGML_CUDA_MMQ_SRAM_LAYOUT_Q8_1, MMQ_ITER_K, true, true);

    return ggml_cuda_mmq_get_config_ampere(type, J, fallback);
}
