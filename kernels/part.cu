// The kernels of some J of one type's shared table. A table's parts compile side by side.
#include "rows.cuh"

// Defines MT_IS_TUNED.
#include "part.inc"

[[maybe_unused]] static const bool added = mt_add_part(find_row, MT_IS_TUNED);
