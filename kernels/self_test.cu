// The smallest library that shows that a compiler, a runtime and a GPU work together. `mmq-tune doctor` builds it as a
// sweep builds its harness, and src/gpu/self_test.rs calls it. A function returns null, or the runtime's error.
#ifdef GGML_USE_HIP
#include <hip/hip_runtime.h>
#include <hipblas/hipblas.h> // the harness will need it
#define GPU(name) hip##name
#else
#include <cublas_v2.h> // the harness will need it
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

#include <cstdint>

#define TRY(call)                                                                                                      \
    if (const GPU(Error_t) status = (call); status != GPU(Success)) {                                                  \
        return GPU(GetErrorString)(status);                                                                            \
    }

constexpr uint32_t THREADS = 256;

static GPU(Stream_t) stream;
static uint32_t * sums;

// Each thread adds the square that the thread at the other end of the block has computed.
static __global__ void mt_add_squares(uint32_t * sums) {
    __shared__ uint32_t squares[THREADS];
    squares[threadIdx.x] = threadIdx.x * threadIdx.x;
    __syncthreads();
    sums[threadIdx.x] += squares[THREADS - 1 - threadIdx.x];
}

extern "C" {

const char * mt_test_start(void ** new_stream) {
    TRY(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)));
    TRY(GPU(Malloc)((void **)&sums, THREADS * sizeof(uint32_t)));
    TRY(GPU(MemsetAsync)(sums, 0, THREADS * sizeof(uint32_t), stream));
    *new_stream = stream;
    return nullptr;
}

const char * mt_test_launch() {
    mt_add_squares<<<1, THREADS, 0, stream>>>(sums);
    TRY(GPU(GetLastError)());
    return nullptr;
}

const char * mt_test_read(uint32_t (*result)[THREADS]) {
    TRY(GPU(MemcpyAsync)(result, sums, sizeof(*result), GPU(MemcpyDeviceToHost), stream));
    TRY(GPU(StreamSynchronize)(stream));
    return nullptr;
}
}
