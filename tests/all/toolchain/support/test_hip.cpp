// A HIP runtime for tests, preloaded over the real one. No kernel runs, and every time is invented:
// 64-thread MMQ blocks are the fastest, narrow tiles suit small experts, and BLAS wins at large n.
//
//   TEST_HIP_DEVICES   gfx names, comma-separated; a trailing `i` marks an integrated GPU
//   TEST_HIP_NAME      what the devices' names start with
//   TEST_HIP_WRONG     MMQ blocks of this many threads leave output unwritten
//   TEST_HIP_CRASH     ... abort the process
//   TEST_HIP_HANG      ... never return
//   TEST_HIP_SLOW      ... take several times as long
//   TEST_HIP_BLOAT     ... the first time, wait 11 s and keep 800 MiB; the file `workers` gets a line per process
//   TEST_DISK_BYTES    the disk is full once a run.jsonl has this many bytes
#include <hip/hip_runtime_api.h>
#include <hipblas/hipblas.h>

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "../../../../kernels/abi.h"

namespace {

double clock_us = 0.0;
double * capture = nullptr; // the time of the graph that is being captured
bool output_is_wrong = false;
int current_device = 0;

struct {
    dim3 grid, block;
    size_t shared;
    hipStream_t stream;
} configuration;

std::map<const void *, std::string> & kernel_names() {
    static std::map<const void *, std::string> names;
    return names;
}

std::map<void *, size_t> allocations;

std::vector<std::string> split(const char * list) {
    std::vector<std::string> items;
    std::stringstream stream(list);
    for (std::string item; std::getline(stream, item, ',');) {
        items.push_back(item);
    }
    return items;
}

// The visible devices, as indices into TEST_HIP_DEVICES and names.
std::vector<std::pair<int, std::string>> devices() {
    const std::vector<std::string> all = split(getenv("TEST_HIP_DEVICES") ?: "gfx1100");
    std::vector<std::pair<int, std::string>> visible;
    for (const std::string & item : split(getenv("HIP_VISIBLE_DEVICES") ?: "0,1,2,3")) {
        if (const size_t index = atoi(item.c_str()); index < all.size()) {
            visible.emplace_back(index, all[index]);
        }
    }
    return visible;
}

void spend(const double us) {
    static std::mt19937 random(getpid());
    if (capture) {
        *capture += us;
    } else {
        clock_us += us * std::normal_distribution<>(1.0, 0.002)(random);
    }
}

bool singled_out(const char * variable, const unsigned threads) {
    return getenv(variable) && unsigned(atoi(getenv(variable))) == threads;
}

double mmq_us(const std::string & name, const dim3 grid, const dim3 block, void ** args) {
    const unsigned threads = block.x * block.y;
    if (singled_out("TEST_HIP_CRASH", threads)) {
        fputs("ROCm error: an illegal memory access was encountered\n", stderr);
        abort();
    }
    while (singled_out("TEST_HIP_HANG", threads)) {
        pause();
    }
    if (singled_out("TEST_HIP_BLOAT", threads) && mkdir("bloated", 0700) == 0) {
        sleep(11);
        static std::vector<char> ballast(800 << 20, 1);
    }
    output_is_wrong = singled_out("TEST_HIP_WRONG", threads);

    const double J = atoi(name.c_str() + name.find("ELi") + 3);
    // ggml 1.0's kernel has five more arguments in front, and is told its number of column tiles.
    const bool is_told = name.find("tile_spec") != name.npos;
    void ** sizes = args + (is_told ? 12 : 7);
    const double k_blocks = ((unsigned *)sizes[0])[2], m = *(int *)sizes[1], columns = *(int *)sizes[2];
    const double experts = ((unsigned *)sizes[7])[2];
    const bool stream_k = grid.x * grid.y * grid.z == 48;
    double tiles = experts * std::ceil(columns / experts / J);
    if (is_told) {
        const bool is_dense = !*(void **)args[3];
        const double told = ((unsigned *)sizes[16])[2];
        output_is_wrong |= is_dense && told != tiles;
        tiles = told;
    }
    const double work = 2e-5 * m * k_blocks * tiles * (J + 64) * (stream_k ? 3.0 : 1.0);
    // The winner gains far more than the noise and the least gain, on the smallest shape too.
    return (5.0 + work) * (threads == 64 ? 0.8 : 1.0) * (singled_out("TEST_HIP_SLOW", threads) ? 4.0 : 1.0);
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

void ** __hipRegisterFatBinary(const void *) {
    static void * module;
    return &module;
}

void __hipRegisterFunction(void **, const void * host, char *, const char * name, unsigned, void *, void *, void *,
                           void *, int *) {
    kernel_names()[host] = name;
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

hipError_t hipLaunchKernel(const void * function, dim3 grid, dim3 block, void ** args, size_t, hipStream_t) {
    const std::string & name = kernel_names()[function];
    if (name.find("9mul_mat_qI") != name.npos) {
        spend(mmq_us(name, grid, block, args));
    } else if (name.find("mt_compare_columns") != name.npos) {
        mt_comparison * parts = *(mt_comparison **)args[0];
        memset(parts, 0, grid.x * sizeof(mt_comparison));
        parts[0] = {1.0, 1e5, 0.0, output_is_wrong, 0};
        output_is_wrong = false;
    } else {
        spend(2.0);
    }
    return hipSuccess;
}

hipError_t hipGetDeviceCount(int * count) {
    *count = devices().size();
    return *count ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t * p, int ordinal) {
    auto [index, arch] = devices().at(ordinal);
    *p = {};
    p->integrated = arch.back() == 'i';
    arch.resize(arch.size() - p->integrated);
    snprintf(p->name, sizeof(p->name), "%s %s", getenv("TEST_HIP_NAME") ?: "Test runtime", arch.c_str());
    snprintf(p->gcnArchName, sizeof(p->gcnArchName), "%s", arch.c_str());
    p->pciBusID = index + 1;
    p->pciDomainID = atoi(getenv("TEST_HIP_DOMAIN") ?: "0");
    p->totalGlobalMem = size_t(24) << 30;
    p->l2CacheSize = 6 << 20;
    p->multiProcessorCount = 48;
    p->sharedMemPerBlock = 64 << 10;
    p->warpSize = arch.size() > 6 && arch[3] == '1' ? 32 : 64;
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

hipError_t hipGetLastError() {
    return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t * stream, unsigned) {
    if (getenv("TEST_HIP_BLOAT")) {
        std::ofstream("workers", std::ios::app) << std::to_string(getpid()) << "\n";
    }
    *stream = (hipStream_t)&clock_us;
    return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t) {
    spend(capture ? 0.0 : 20.0);
    return capture ? hipErrorStreamCaptureUnsupported : hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t * event) {
    *event = (hipEvent_t) new double;
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    *(double *)event = clock_us;
    return stream == (hipStream_t)&clock_us ? hipSuccess : hipErrorInvalidHandle;
}

hipError_t hipEventElapsedTime(float * ms, hipEvent_t start, hipEvent_t end) {
    *ms = (*(double *)end - *(double *)start) / 1e3;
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

// hipBLAS's releases spell this function's name and its last arguments differently; the first are the same in all.
hipblasStatus_t test_gemm(hipblasHandle_t, int, int, int m, int n, int k) __asm__("hipblasGemmEx");
hipblasStatus_t test_gemm(hipblasHandle_t, int, int, int m, int n, int k) {
    spend(10.0 + 4e-8 * m * k * (n + 1000.0));
    return HIPBLAS_STATUS_SUCCESS;
}
}
