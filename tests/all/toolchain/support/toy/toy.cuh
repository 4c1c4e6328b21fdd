#include "ggml.h"

// Returns invented microseconds, and what it adds to a logit.
int64_t toy_kernel(int tokens, int cells, ggml_type cache, float * error);
