// The tutorials' kernel, an element a thread: where docs/tutorial.md starts, and the benchmarks'
// baseline. Nothing else uses it.
#include <cstdint>

__global__ void naive_kernel(float* c, const float* a, const float* b, int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}

void launch_naive_add(float* c, const float* a, const float* b, int64_t n, CUstream_st* stream) {
  if (n > 0) naive_kernel<<<(n + 1023) / 1024, 1024, 0, stream>>>(c, a, b, n);
}
