// A HIP runtime for tests, preloaded over the real one. Its headers list the variables for its devices and kernels.
// Each process that makes a stream adds a line to $TMPDIR/workers, with the index of its device.
//
//   TEST_HIP_DRIFT     during this many of a process's graph launches, the GPU gets 2% slower with each
//   TEST_DISK_BYTES    the disk is full once a run.jsonl has this many bytes
#include "print_launch.h"
#include "test_hip/devices.h"
#include "test_hip/kernels.h"

#include <hipblas/hipblas.h>

#include <sys/mman.h>
#include <sys/syscall.h>

#include <fstream>
#include <map>
#include <random>
#include <utility>

namespace {

// What an event costs unless it is made for timing alone: it writes the caches back and invalidates them.
constexpr double SYSTEM_FENCE_US = 50.0;

double clock_us = 0.0;
double slowdown = 1.0;
double * capture = nullptr; // the time of the graph that is being captured
int current_device = 0;
hipError_t last_error = hipSuccess;

struct {
    dim3 grid, block;
    size_t shared;
    hipStream_t stream;
} configuration;

struct event {
    bool has_system_fence;
    double us;
};

// Those of the libraries that could be unpacked.
std::map<const void *, std::string> & kernel_names() {
    static std::map<const void *, std::string> names;
    return names;
}

std::map<void *, size_t> allocations;

void spend(const double us) {
    static std::mt19937 random(getpid());
    if (capture) {
        *capture += us;
    } else {
        clock_us += us * slowdown * std::normal_distribution<>(1.0, 0.002)(random);
    }
}

void drift() {
    static int samples_left = atoi(variable("TEST_HIP_DRIFT") ?: "0");
    if (samples_left > 0) {
        --samples_left;
        slowdown *= 1.02;
    }
}

} // namespace

extern "C" {

ssize_t write(const int file, const void * data, size_t bytes) {
    char path[4096] = {};
    struct stat status;
    if (getenv("TEST_DISK_BYTES") && readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), path, 4095) > 0 &&
        strstr(path, "run.jsonl") && fstat(file, &status) == 0) {
        bytes = std::min<long>(bytes, std::max(atol(getenv("TEST_DISK_BYTES")) - status.st_size, 0L));
        if (bytes == 0) {
            errno = ENOSPC;
            return -1;
        }
    }
    return syscall(SYS_write, file, data, bytes);
}

// `wrapper` has a magic number and a version, then the address of the bundle.
void ** __hipRegisterFatBinary(const char * const * wrapper) {
    static void * module;
    return prints_launches() || has_code_for_all_visible(wrapper[1]) ? &module : nullptr;
}

void __hipRegisterFunction(void ** module, const void * host, char *, const char * name, unsigned, void *, void *,
                           void *, void *, int *) {
    if (module) {
        kernel_names()[host] = name;
    }
}

void __hipRegisterVar() {}
void __hipUnregisterFatBinary() {}

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared, hipStream_t stream) {
    configuration = {grid, block, shared, stream};
    return hipSuccess;
}

hipError_t __hipPopCallConfiguration(dim3 * grid, dim3 * block, size_t * shared, hipStream_t * stream) {
    *grid = configuration.grid, *block = configuration.block;
    *shared = configuration.shared, *stream = configuration.stream;
    return hipSuccess;
}

hipError_t hipLaunchKernel(const void * function, dim3 grid, dim3 block, void ** args, size_t shared, hipStream_t) {
    const auto found = kernel_names().find(function);
    if (found == kernel_names().end()) {
        return last_error = hipErrorInvalidDeviceFunction;
    }
    if (shared > 64 << 10 || block.x * block.y * block.z > 1024 || grid.x * grid.y * grid.z == 0) {
        return last_error = hipErrorInvalidConfiguration;
    }
    if (prints_launches()) {
        print_launch(found->second, grid, block, shared);
    } else {
        spend(run({found->second, grid, block, args}));
    }
    return hipSuccess;
}

hipError_t hipGetDeviceCount(int * count) {
    *count = visible_devices().size();
    return *count ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t * p, int ordinal) {
    *p = properties(visible_devices().at(ordinal));
    return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char * id, int length, int ordinal) {
    snprintf(id, length, "0000:%02x:00.0", properties(visible_devices().at(ordinal)).pciBusID);
    return hipSuccess;
}

hipError_t hipRuntimeGetVersion(int * version) {
    *version = HIP_VERSION;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int * value, hipDeviceAttribute_t, int) {
    *value = 0;
    return hipSuccess;
}

hipError_t hipGetDevice(int * device) {
    *device = current_device;
    return hipSuccess;
}

hipError_t hipSetDevice(int device) {
    if (size_t(device) >= visible_devices().size()) {
        return last_error = hipErrorInvalidDevice;
    }
    current_device = device;
    return hipSuccess;
}

hipError_t hipMalloc(void ** pointer, size_t bytes) {
    *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    allocations[*pointer] = bytes;
    return *pointer == MAP_FAILED ? hipErrorOutOfMemory : hipSuccess;
}

hipError_t hipFree(void * pointer) {
    if (pointer) {
        munmap(pointer, allocations[pointer]);
    }
    return hipSuccess;
}

hipError_t hipMemcpyAsync(void * to, const void * from, size_t bytes, hipMemcpyKind, hipStream_t) {
    memcpy(to, from, bytes);
    return hipSuccess;
}

hipError_t hipMemsetAsync(void *, int, size_t, hipStream_t) {
    return hipSuccess;
}

hipblasStatus_t hipblasSgemm(hipblasHandle_t, hipblasOperation_t, hipblasOperation_t, int m, int n, int k,
                             const float *, const float *, int, const float *, int, const float *, float *, int) {
    print_blas();
    spend(blas_us(m, n, k));
    return HIPBLAS_STATUS_SUCCESS;
}

hipError_t hipGetLastError() {
    return std::exchange(last_error, hipSuccess);
}

hipError_t hipStreamCreateWithFlags(hipStream_t * stream, unsigned) {
    std::ofstream(std::string(variable("TMPDIR")) + "/workers", std::ios::app)
        << std::to_string(visible_devices().at(current_device).index) + "\n";
    *stream = (hipStream_t)&clock_us;
    return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t) {
    spend(capture ? 0.0 : 20.0);
    return capture ? hipErrorStreamCaptureUnsupported : hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t * created, unsigned flags) {
    *created = (hipEvent_t) new event{!(flags & hipEventDisableSystemFence), 0.0};
    return hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t * created) {
    return hipEventCreateWithFlags(created, hipEventDefault);
}

hipError_t hipEventRecord(hipEvent_t handle, hipStream_t stream) {
    event & recorded = *(event *)handle;
    spend(recorded.has_system_fence ? SYSTEM_FENCE_US : 0.0);
    recorded.us = clock_us;
    return stream == (hipStream_t)&clock_us ? hipSuccess : hipErrorInvalidHandle;
}

hipError_t hipEventElapsedTime(float * ms, hipEvent_t start, hipEvent_t end) {
    *ms = (((event *)end)->us - ((event *)start)->us) / 1e3;
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) {
    capture = new double(0.0);
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t, hipGraph_t * graph) {
    *graph = (hipGraph_t)capture;
    capture = nullptr;
    return hipSuccess;
}

hipError_t hipGraphInstantiate(hipGraphExec_t * executable, hipGraph_t graph, hipGraphNode_t *, char *, size_t) {
    *executable = (hipGraphExec_t) new double(*(double *)graph);
    return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t) {
    drift();
    spend(*(double *)executable);
    return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    delete (double *)graph;
    return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    delete (double *)executable;
    return hipSuccess;
}

hipblasStatus_t hipblasCreate(hipblasHandle_t * handle) {
    *handle = &clock_us;
    return HIPBLAS_STATUS_SUCCESS;
}

hipblasStatus_t hipblasSetStream(hipblasHandle_t, hipStream_t) {
    return HIPBLAS_STATUS_SUCCESS;
}

hipblasStatus_t hipblasSetWorkspace(hipblasHandle_t, void *, size_t) {
    return HIPBLAS_STATUS_SUCCESS;
}

// hipBLAS's releases spell this function's name and its last arguments differently; the first are the same in all.
hipblasStatus_t test_gemm(hipblasHandle_t, int, int, int m, int n, int k) __asm__("hipblasGemmEx");
hipblasStatus_t test_gemm(hipblasHandle_t, int, int, int m, int n, int k) {
    print_blas();
    spend(blas_us(m, n, k));
    return HIPBLAS_STATUS_SUCCESS;
}
}
