// A module of candidate rows, over a table that holds only those rows.
#include "rows.cuh"

void * mt_row_entry(const int type, const int J, const bool fallback, const bool fused) {
    return find_row(type, J, fallback, fused);
}
