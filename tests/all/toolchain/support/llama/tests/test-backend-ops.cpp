// Stands in for the source in which `verify` finds the names of the operations, such as "MUL_MAT_FUSION".
