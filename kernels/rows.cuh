// Instantiates upstream's launch code for the rows that rows.inc lists.
#include "module.h"

#include "mmq.cuh"

static void * find_row(const int wanted_type, const int J, const bool fallback, const bool fused) {
#define MT_ROW(type, row_J, row_fallback, row_fused, ...)                                                              \
    if (wanted_type == (type) && J == (row_J) && fallback == (row_fallback) && fused == (row_fused)) {                 \
        return (void *)launch_mul_mat_q<type, row_J, row_fallback __VA_ARGS__>;                                        \
    }
#include "rows.inc"
    return nullptr;
}
