// With TEST_PRINT_LAUNCHES set, a test runtime prints each matmul that it is asked for, and times nothing.
// With TEST_PRINT_DETAILS too, the one for CUDA also prints each allocation, and the bits in which BLAS accumulates.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

static bool prints_launches() {
    return getenv("TEST_PRINT_LAUNCHES");
}

template <typename Extent>
static void print_launch(const std::string & name, const Extent grid, const Extent block, const size_t shared) {
    for (const char * kernel : {"9mul_mat_qI", "13mul_mat_q_fewI", "13mul_mat_vec_qI", "17mul_mat_vec_q_moeI"}) {
        if (name.find(kernel) != std::string::npos) {
            printf("%s %u %u %u %u %u %u %zu;", name.c_str(), grid.x, grid.y, grid.z, block.x, block.y, block.z,
                   shared);
        }
    }
}

static void print_blas() {
    if (prints_launches()) {
        printf("blas;");
    }
}
