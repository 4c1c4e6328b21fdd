// The host side of one type's whole table: upstream's MMQ from quantizing the activations to the choice of a tile.
// The other types' kernels stay unresolved and are never called.
#include "module.h"

#include "mmq.cu"

// Defines MT_FUSION_IS_EFFICIENT.
#include "fusion.inc"

const mt_table * mt_table_entry() {
    static const mt_table table = {(void *)ggml_cuda_mul_mat_q, (void *)MT_FUSION_IS_EFFICIENT};
    return &table;
}
