// add on the GPU.
#include "add2.h"
#include "add2/cuda/launch.cuh"
#include "add2/functors/add.h"

namespace add2::cuda {

// Mixed precision on every route, in-place updates of 16-bit tensors included.
template <class Low, class OtherLow>
using WithFloat = Ahead<Mixed<kLayoutRoutes, float, float, float, Low>,
                        Mixed<kLayoutRoutes, float, float, Low, float>,
                        Mixed<kLayoutRoutes, float, Low, Low, float>,
                        Mixed<kLayoutRoutes, float, float, Low, OtherLow>>;

// A tensor plus one that is promoted to it, in either order, when both are dense.
template <class Wide, class... Promoted>
using DenseWith = Ahead<Mixed<routes(Route::Flat), Wide, Wide, Wide, Promoted>...,
                        Mixed<routes(Route::Flat), Wide, Wide, Promoted, Wide>...>;

// Every other pair has an untyped kernel, so add never waits for a compiler.
template <>
struct BuiltFor<Add> : Ahead<ForAllDTypes<Complete>, ForAllDTypes<Lists>,
                             Uniform<kFlatWithNumbers, BFloat16, Half, float, double, int64_t>,
                             WithFloat<BFloat16, Half>, WithFloat<Half, BFloat16>,
                             DenseWith<float, Bool, uint8_t, int8_t, int32_t, int64_t>,
                             DenseWith<double, float, int64_t>, DenseWith<BFloat16, Bool, int8_t>,
                             DenseWith<Half, Bool, int8_t>, DenseWith<int64_t, Bool, int32_t>> {
  static constexpr const char* kSource = "";
};

template Table& table_of<Add>();

}  // namespace add2::cuda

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
  Driver(table_of<Add>(), plan, &as_torch, stream).run(plan);
}

std::vector<int> add2::cuda::architectures() { return table_of<Add>().architectures; }

void launch_add2(float* c, const float* a, const float* b, int64_t n, CUstream_st* stream) {
  using namespace add2;
  if (n < 0) throw std::invalid_argument("launch_add2: n is negative");
  if (n == 0) return;
  if (!c || !a || !b) throw std::invalid_argument("launch_add2: c, a or b is null");

  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) {
    throw std::runtime_error(std::string("launch_add2: ") + cudaGetErrorString(error));
  }
  cuda::launch(Plan::dense(DType::Float32, n, c, a, b), Add{{}, Scalar(1.0f)}, {stream, device});
}
