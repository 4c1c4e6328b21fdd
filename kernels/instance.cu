// The kernels of one type's shared table. Its rows are also handed out one by one, as candidates.
#include "rows.cu"

#include "instance.inc"
