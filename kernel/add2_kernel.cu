// add on the GPU.
#include "add2.h"
#include "add2/cuda/launch.cuh"
#include "add_signatures.h"

template void add2::cuda::launch(const Plan&, const Add&, Stream);

std::vector<int> add2::cuda::architectures() {
  std::vector<int> all{__CUDA_ARCH_LIST__};
  for (int& architecture : all) architecture /= 10;
  return all;
}

void launch_add2(float* c, const float* a, const float* b, int64_t n, CUstream_st* stream) {
  using namespace add2;
  if (n < 0) throw std::invalid_argument("launch_add2: n is negative");
  if (n == 0) return;
  if (!c || !a || !b) throw std::invalid_argument("launch_add2: c, a or b is null");

  Plan plan(DType::Float32);
  plan.add_output(c, plan.dtype);
  plan.add_input(a, plan.dtype);
  plan.add_input(b, plan.dtype);
  plan.add_dim(n, [](int) { return 1; });
  plan.simplify();

  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) cuda::fail(error, device);
  cuda::launch(plan, Add{{}, Scalar(1.0f)}, {stream, device});
}
