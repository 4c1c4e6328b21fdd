// What a kernel does on the test runtime. None runs, and every time is invented:
// 64-thread MMQ blocks are the fastest, narrow tiles suit small experts, and BLAS wins at large n.
// MMVQ's time follows its warps in all.
//
// Each of these names a number of threads, and gives a fault to the kernels whose blocks have that many:
//
//   TEST_HIP_WRONG     they leave output unwritten
//   TEST_HIP_NOISY     all their values are a little off
//   TEST_HIP_SPIKE     one of their values is far off, though the mean error is small
//   TEST_HIP_OVERRUN   they write past their output
//   TEST_HIP_CRASH     they abort the process
//   TEST_HIP_HANG      they never return
//   TEST_HIP_SLOW      they take several times as long
//   TEST_HIP_BLOAT     the first time, they wait 11 s and keep 800 MiB
#pragma once

#include "../../../../../kernels/abi.h"
#include "devices.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <cstring>

struct launch {
    const std::string & name;
    dim3 grid, block;
    void ** args;

    template <typename T>
    T argument(const int index) const {
        return *(T *)args[index];
    }
    unsigned threads() const {
        return block.x * block.y;
    }
    bool has(const char * fault) const {
        return variable(fault) && unsigned(atoi(variable(fault))) == threads();
    }
    bool is(const char * kernel) const {
        return name.find(kernel) != name.npos;
    }
};

// What is wrong with the output since it was last compared.
static struct {
    bool unwritten, noisy, spike, overrun;
} damage;

static void suffer_faults(const launch & kernel) {
    if (kernel.has("TEST_HIP_CRASH")) {
        fputs("ROCm error: an illegal memory access was encountered\n", stderr);
        abort();
    }
    while (kernel.has("TEST_HIP_HANG")) {
        pause();
    }
    if (kernel.has("TEST_HIP_BLOAT") && mkdir("bloated", 0700) == 0) {
        sleep(11);
        static std::vector<char> ballast(800 << 20, 1);
    }
    damage = {kernel.has("TEST_HIP_WRONG"), kernel.has("TEST_HIP_NOISY"), kernel.has("TEST_HIP_SPIKE"),
              kernel.has("TEST_HIP_OVERRUN")};
}

static double mmq_us(const launch & kernel) {
    suffer_faults(kernel);
    const double J = atoi(kernel.name.c_str() + kernel.name.find("ELi") + 3);
    // ggml 1.0's kernel has five more arguments in front, and is told its number of column tiles.
    const bool is_told = kernel.is("tile_spec");
    const int sizes = is_told ? 12 : 7;
    const double k_blocks = kernel.argument<uint3>(sizes).z, experts = kernel.argument<uint3>(sizes + 7).z;
    const double m = kernel.argument<int>(sizes + 1), columns = kernel.argument<int>(sizes + 2);
    // Without stream-k, the grid has a block for each tile of rows. On RDNA3, that is half as many rows as threads.
    const bool stream_k = kernel.grid.x != std::ceil(m / (kernel.threads() / 2));
    double tiles = experts * std::ceil(columns / experts / J);
    if (is_told) {
        const bool is_dense = !kernel.argument<void *>(3);
        const double told = kernel.argument<uint3>(sizes + 16).z;
        damage.unwritten |= is_dense && told != tiles;
        tiles = told;
    }
    const double work = 2e-5 * m * k_blocks * tiles * (J + 64) * (stream_k ? 3.0 : 1.0);
    // The winner gains far more than the noise and the least gain, on the smallest shape too.
    return (5.0 + work) * (kernel.threads() == 64 ? 0.8 : 1.0) * (kernel.has("TEST_HIP_SLOW") ? 4.0 : 1.0);
}

static double blas_us(const double m, const double n, const double k) {
    return 10.0 + 4e-8 * m * k * (n + 1000.0);
}

// The reference has values of size 1. A sound kernel is off by 0.003 in each, which is an NMSE of 1e-5.
static void compare_columns(const launch & kernel) {
    const double values = double(kernel.argument<int64_t>(4)) * kernel.argument<int64_t>(5);
    const double usual = damage.noisy ? 0.1 : 0.003, largest = damage.spike ? 1.0 : usual;
    mt_comparison * parts = kernel.argument<mt_comparison *>(0);
    memset(parts, 0, kernel.grid.x * sizeof(mt_comparison));
    parts[0] = {(values - 1) * usual * usual + largest * largest, values, largest, damage.unwritten, damage.overrun};
    damage = {};
}

// kernels/self_test.cu
static void add_squares(const launch & kernel) {
    suffer_faults(kernel);
    for (unsigned i = 0; i < kernel.threads(); ++i) {
        kernel.argument<uint32_t *>(0)[kernel.threads() - 1 - i] += i * i;
    }
    kernel.argument<uint32_t *>(0)[0] += damage.unwritten;
}

// Returns the microseconds that it takes.
static double run(const launch & kernel) {
    if (kernel.is("9mul_mat_qI")) {
        return mmq_us(kernel);
    }
    if (kernel.is("mul_mat_vec_q")) {
        return 2.0 + 1e-3 * kernel.grid.x * kernel.grid.y * kernel.block.y;
    }
    if (kernel.is("mt_compare_columns")) {
        compare_columns(kernel);
    } else if (kernel.is("mt_add_squares")) {
        add_squares(kernel);
    }
    return 2.0;
}
