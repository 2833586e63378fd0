// The list operators on the GPU.
#include "add2/cuda/batched.h"
#include "add2/cuda/launch.cuh"
#include "foreach_launch.h"

namespace add2::cuda {

template <class Op>
bool launch_batch(const Batch& batch, const Op& op, Stream stream) {
  return route_batch(batch, op, [stream](const auto& route) { launch_route(route, stream); });
}

template bool launch_batch(const Batch&, const Add&, Stream);
template bool launch_batch(const Batch&, const Lerp&, Stream);

template <>
void launch(const Plan& plan, const Lerp& op, Stream stream) {
  const auto start = launcher(plan, stream);
  if (plan.dtype == DType::Float64) return route_as<double, std::tuple<>>(plan, op, start);
  route_as<float, std::tuple<>>(plan, op, start);
}

}  // namespace add2::cuda
