#pragma once

#include "ggml.h"

// Some of ggml's files include a header by two names. This fails if they lead to two copies.
struct toy_once {};

// Returns invented microseconds, and what it adds to a logit.
int64_t toy_kernel(int tokens, int cells, ggml_type cache, float * error);
