// CUDA's driver, runtime and BLAS for tests, as one library that is preloaded over the real ones. It shows one sm_90
// GPU, or to ggml a later one if TEST_CUDA_MAJOR says so.
// No kernel runs, and every time is invented: MMQ is fastest with 128 threads, a fused launch saves a fifth,
// BLAS wins at large n, and bf16 and fewer thread blocks make it faster still. MMVQ's time follows its warps in all.
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <sys/mman.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <string>

#include "../../../../kernels/abi.h"
#include "print_launch.h"

namespace {

constexpr char NAME[] = "Test runtime sm_90";
constexpr int SMS = 132;
constexpr int SHARED_PER_BLOCK = 232448;
constexpr size_t MEMORY = size_t(80) << 30;
// What a kernel may take until it asks for more.
constexpr size_t DEFAULT_SHARED = 48 << 10;

struct kernel {
    std::string name;
    size_t shared_limit = DEFAULT_SHARED;
};

struct gpu {
    double clock_us = 0.0;
    double * captured_us = nullptr;
    cudaError_t last_error = cudaSuccess;
    cudaLaunchConfig_t pushed = {};
    std::map<const void *, kernel> kernels;
    std::map<void *, size_t> allocations;
    std::mt19937 random;

    void spend(const double us) {
        captured_us ? * captured_us += us : clock_us += us * std::normal_distribution<>(1.0, 0.002)(random);
    }
};

// Libraries register their kernels before our own globals are built.
gpu & the_gpu() {
    static gpu & only = *new gpu;
    return only;
}

// ggml 1.0's mul_mat_q. A quotient is passed as three numbers, of which the last is the divisor.
double mmq_us(const std::string & name, const dim3 block, void ** arguments) {
    const double J = atoi(name.c_str() + name.find("ELi") + 3);
    const bool is_fused = *(void **)arguments[1];
    const double k_blocks = ((unsigned *)arguments[12])[2], m = *(int *)arguments[13];
    const double column_tiles = ((unsigned *)arguments[28])[2];
    const double matrices = is_fused ? 1.6 : 1.0;
    return (5.0 + 4e-6 * m * k_blocks * column_tiles * (J + 64)) * matrices * (block.x * block.y == 128 ? 0.8 : 1.0);
}

cudaError_t launch(const void * function, const dim3 grid, const dim3 block, void ** arguments, const size_t shared) {
    const kernel & launched = the_gpu().kernels.at(function);
    const auto is = [&](const char * part) {
        return launched.name.find(part) != std::string::npos;
    };
    if (shared > launched.shared_limit || block.x * block.y * block.z > 1024 || grid.x * grid.y * grid.z == 0) {
        return the_gpu().last_error = cudaErrorInvalidValue;
    }
    if (prints_launches()) {
        print_launch(launched.name, grid, block, shared);
    } else if (is("mt_compare_columns")) {
        mt_comparison * parts = *(mt_comparison **)arguments[0];
        memset(parts, 0, grid.x * sizeof(mt_comparison));
        parts[0].squared_error = 1.0;
        parts[0].squared_reference = 1e5;
    } else if (is("mt_add_squares")) {
        for (uint32_t i = 0; i < block.x; ++i) {
            (*(uint32_t **)arguments[0])[block.x - 1 - i] += i * i;
        }
        the_gpu().spend(2.0);
    } else if (is("9mul_mat_qI")) {
        the_gpu().spend(mmq_us(launched.name, block, arguments));
    } else if (is("mul_mat_q_few")) {
        the_gpu().spend(10.0);
    } else if (is("mul_mat_vec_q")) {
        the_gpu().spend(2.0 + 1e-3 * grid.x * grid.y * block.y);
    } else {
        the_gpu().spend(is("dequantize_") ? 2.0 + 2e-4 * grid.x : 2.0);
    }
    return cudaSuccess;
}

void print_detail(const char * name, const size_t value) {
    if (getenv("TEST_PRINT_DETAILS")) {
        printf("%s %zu;", name, value);
    }
}

cublasStatus_t gemm(const double m, const double n, const double k, const cudaDataType type,
                    const cublasComputeType_t compute) {
    print_blas();
    print_detail("bits", compute == CUBLAS_COMPUTE_16F ? 16 : 32);
    the_gpu().spend((5.0 + 3e-9 * m * k * (n + 1000.0)) * (type == CUDA_R_16BF ? 0.8 : 1.0));
    return CUBLAS_STATUS_SUCCESS;
}

} // namespace

// Has a call succeed and do nothing. Its parameters differ between releases, and none is read.
#define SUCCEEDS(function)                                                                                             \
    extern "C" int succeeds_##function() __asm__(#function);                                                           \
    int succeeds_##function() {                                                                                        \
        return 0;                                                                                                      \
    }

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaRegisterFatBinary)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

extern "C" {

CUresult cuDriverGetVersion(int * version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int * count) {
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice * device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char * name, int length, CUdevice) {
    snprintf(name, length, "%s", NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t * bytes, CUdevice) {
    *bytes = MEMORY;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int * value, CUdevice_attribute attribute, CUdevice) {
    *value = std::map<CUdevice_attribute, int>{
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, SMS},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, SHARED_PER_BLOCK},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, SHARED_PER_BLOCK + 1024},
        {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1000000},
        {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 8192},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 1 << 20},
    }[attribute];
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent * event, unsigned) {
    *event = (CUevent) new double;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream) {
    *(double *)event = the_gpu().clock_us;
    return CUDA_SUCCESS;
}

// Our binary asks for this under the name that it had before CUDA 12.8.
CUresult elapsed_time(float * ms, CUevent start, CUevent end) __asm__("cuEventElapsedTime");
CUresult elapsed_time(float * ms, CUevent start, CUevent end) {
    *ms = (*(double *)end - *(double *)start) / 1e3;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) {
    the_gpu().captured_us = new double(0.0);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream, CUgraph * graph) {
    *graph = (CUgraph)the_gpu().captured_us;
    the_gpu().captured_us = nullptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec * executable, CUgraph graph, unsigned long long) {
    *executable = (CUgraphExec)graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream) {
    the_gpu().spend(*(double *)executable);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete (double *)executable;
    return CUDA_SUCCESS;
}

void __cudaRegisterFunction(void **, const void * function, char *, const char * name) {
    the_gpu().kernels[function] = {name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    the_gpu().pushed = {grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 * grid, dim3 * block, size_t * shared, cudaStream_t * stream) {
    const cudaLaunchConfig_t & pushed = the_gpu().pushed;
    *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes, *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void ** handle, const void * function) {
    *handle = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void * handle, dim3 grid, dim3 block, void ** arguments, size_t shared) {
    return launch(handle, grid, block, arguments, shared);
}

// What clang calls in place of that.
cudaError_t cudaLaunchKernel(const void * function, dim3 grid, dim3 block, void ** arguments, size_t shared,
                             cudaStream_t) {
    return launch(function, grid, block, arguments, shared);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t * config, const void * function, void ** arguments) {
    return launch(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes);
}

cudaError_t cudaFuncSetAttribute(const void * function, cudaFuncAttribute, int bytes) {
    the_gpu().kernels.at(function).shared_limit = bytes;
    return bytes <= SHARED_PER_BLOCK ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes * attributes, const void *) {
    *attributes = {};
    attributes->ptxVersion = 90;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    const cudaError_t error = the_gpu().last_error;
    the_gpu().last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceCount(int * count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int * device) {
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int * value, cudaDeviceAttr attribute, int device) {
    return cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp * properties, int) {
    *properties = {};
    strcpy(properties->name, NAME);
    properties->major = atoi(getenv("TEST_CUDA_MAJOR") ?: "9");
    properties->warpSize = 32;
    properties->multiProcessorCount = SMS;
    properties->totalGlobalMem = MEMORY;
    properties->sharedMemPerBlock = DEFAULT_SHARED;
    properties->sharedMemPerBlockOptin = SHARED_PER_BLOCK;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char * id, int length, int) {
    snprintf(id, length, "0000:00:00.0");
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t * stream, unsigned) {
    *stream = (cudaStream_t)&the_gpu();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void ** pointer, size_t bytes) {
    *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    the_gpu().allocations[*pointer] = bytes;
    print_detail("bytes", bytes);
    return *pointer == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void * pointer) {
    munmap(pointer, the_gpu().allocations[pointer]);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void * to, const void * from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
    memcpy(to, from, bytes);
    return cudaSuccess;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t * handle) {
    *handle = (cublasHandle_t)&the_gpu();
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k, const void *,
                            const void *, cudaDataType type, int, const void *, cudaDataType, int, const void *, void *,
                            cudaDataType, int, cublasComputeType_t compute, cublasGemmAlgo_t) {
    return gemm(m, n, k, type, compute);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k,
                                          const void *, const void *, cudaDataType type, int, long long, const void *,
                                          cudaDataType, int, long long, const void *, void *, cudaDataType, int,
                                          long long, int count, cublasComputeType_t compute, cublasGemmAlgo_t) {
    return gemm(m, double(n) * count, k, type, compute);
}

cublasStatus_t cublasSgemm(cublasHandle_t, cublasOperation_t, cublasOperation_t, int m, int n, int k, const float *,
                           const float *, int, const float *, int, const float *, float *, int) {
    print_blas();
    the_gpu().spend(5.0 + 3e-8 * m * k * (n + 1000.0));
    return CUBLAS_STATUS_SUCCESS;
}
}
