// A kernel that lets the next one start at once, and only much later writes what that one reads.
// It is built for an architecture with dependent launch; older GPUs simply run it in order.
#include <cuda_runtime.h>

__global__ void fill_late(float* data, int n, float value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 2'000'000;) {
  }
  for (int i = threadIdx.x; i < n; i += blockDim.x) data[i] = value;
}

extern "C" void launch_fill_late(float* data, int n, float value) {
  fill_late<<<1, 1024>>>(data, n, value);
}
