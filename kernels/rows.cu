// A module of candidate rows: upstream's launch code, over a table that holds only those rows.
#include "module.h"

#include "mmq.cuh"

void * mt_row_entry(const int wanted_type, const int J, const bool fallback, const bool fused) {
#define MT_ROW(type, row_J, row_fallback, row_fused, ...)                                                              \
    if (wanted_type == (type) && J == (row_J) && fallback == (row_fallback) && fused == (row_fused)) {                 \
        return (void *)launch_mul_mat_q<type, row_J, row_fallback __VA_ARGS__>;                                        \
    }
#include "rows.inc"
    return nullptr;
}
