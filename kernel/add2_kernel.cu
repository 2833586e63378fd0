// add on the GPU.
#include "add2.h"
#include "add2/cuda/launch.cuh"
#include "add_signatures.h"

// torch has a kernel for each kind of call, and two of them keep b's NaN where the others keep a's:
// float64 plus a number, and strided complex128 without a cast. Read off torch 2.11 for sm_90.
static bool torch_keeps_nan_of_b(const add2::Plan& plan) {
  if (plan.dtype != add2::DType::Complex128) return plan.operand[2].is_constant();
  bool strided = plan.rank > 1;
  for (int k = 0; k < plan.operands; ++k) {
    if (plan.operand[k].is_constant() || plan.operand[k].dtype != plan.dtype) return false;
    strided |= plan.dim[0].stride[k] != 1;
  }
  return strided;
}

template <>
void add2::cuda::launch(const Plan& plan, const Add& add, Stream stream) {
  Add as_torch = add;
  as_torch.keeps_nan_of_b = torch_keeps_nan_of_b(plan);
  route(plan, as_torch, launcher(plan, stream));
}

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

  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) cuda::fail(error, device);
  cuda::launch(Plan::dense(DType::Float32, n, c, a, b), Add{{}, Scalar(1.0f)}, {stream, device});
}
