// A module of one type's whole table: upstream's MMQ from activation quantizing to the tile selector.
// The other types' kernels stay unresolved and are never called.
#include "rows.cu"

#include "mmq.cu"

#include "instance.inc"

void * mt_table_entry() {
    return (void *)ggml_cuda_mul_mat_q;
}
