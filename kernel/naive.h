#pragma once

#include <cstdint>

struct CUstream_st;

void launch_naive_add(float* c, const float* a, const float* b, int64_t n, CUstream_st* stream);
