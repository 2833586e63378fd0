// The C++ entry point: raw device pointers and a stream, no torch.
// It is defined in kernel/add2_kernel.cu, which nvcc compiles on its own.
#pragma once

#include <cstdint>

struct CUstream_st;  // What cudaStream_t points to; spares callers the CUDA headers.

// Queues c[i] = a[i] + b[i] for i in [0, n). `c` may be `a` or `b`, but may not overlap them
// otherwise. Throws std::invalid_argument for bad arguments, std::runtime_error for a failed
// launch.
#ifdef __GNUC__
__attribute__((visibility("default")))
#endif
void launch_add2(float* c, const float* a, const float* b, int64_t n,
                 CUstream_st* stream = nullptr);
