
// Follows the probe of attention's MMA rows, and prints what it tells of one row, without GQA and with it.

template <int DKQ, int DV, int ncols1, int ncols2>
static void tell(ggml_tensor * attention) {
    static ggml_backend_cuda_context * context = (ggml_backend_cuda_context *)calloc(1, sizeof(*context));
    probed<DKQ, DV, ncols1, ncols2>(*context, attention);
}

#undef ggml_cuda_flash_attn_ext_mma_f16_case

template <int DKQ, int DV, int ncols1, int ncols2>
void ggml_cuda_flash_attn_ext_mma_f16_case(ggml_backend_cuda_context &, ggml_tensor *) {}

const ggml_cuda_device_info & ggml_cuda_info() {
    static ggml_cuda_device_info info;
    info.devices[0].cc = GGML_CUDA_CC_HOPPER;
    return info;
}

extern "C" void mt_note_call(const char * call) {
    puts(call);
}

int main() {
    ggml_tensor queries{}, keys{}, attention{};
    queries.ne[1] = 2;
    keys.ne[1] = 256;
    attention.src[0] = &queries;
    attention.src[1] = &keys;
    tell<128, 128, 8, 1>(&attention);
    tell<128, 128, 2, 4>(&attention);
}
