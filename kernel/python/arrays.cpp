// add on memory that torch does not own: NumPy, CuPy and Numba arrays, which Python has checked.
#include "../add.h"
#include "../registry.h"
#include "arguments.h"

namespace add2 {
namespace {

// The address of the first element, the dtype, and the strides in elements, which may be negative.
// Without strides it is a number in host memory.
using RawArray = std::tuple<uintptr_t, c10::ScalarType, std::optional<std::vector<int64_t>>>;

#ifdef ADD2_WITH_CUDA
c10::DeviceIndex device_of(const Plan& plan) {
  int device = -1;
  for (int k = 0; k < plan.operands; ++k) {
    if (plan.operand[k].is_constant()) continue;
    cudaPointerAttributes memory;
    C10_CUDA_CHECK(cudaPointerGetAttributes(&memory, plan.operand[k].data));
    TORCH_CHECK_VALUE(memory.type != cudaMemoryTypeUnregistered,
                      "add2.add: an array is not in GPU memory");
    TORCH_CHECK_VALUE(k == 0 || memory.device == device,
                      "add2.add: the arrays are on different GPUs");
    device = memory.device;
  }
  return device;
}

void order(uintptr_t earlier, uintptr_t later) {
  if (earlier == later) return;
  cudaEvent_t event;
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> owner(event, cudaEventDestroy);
  C10_CUDA_CHECK(cudaEventRecord(event, reinterpret_cast<cudaStream_t>(earlier)));
  C10_CUDA_CHECK(cudaStreamWaitEvent(reinterpret_cast<cudaStream_t>(later), event));
}

void launch_on(const std::vector<uintptr_t>& streams, const Plan& plan, const Add& op) {
  const c10::DeviceIndex device = device_of(plan);
  const c10::cuda::CUDAGuard guard(device);
  for (const uintptr_t other : streams) order(other, streams[0]);
  cuda::launch(plan, op, {reinterpret_cast<cudaStream_t>(streams[0]), device});
  for (const uintptr_t other : streams) order(streams[0], other);
}
#else
void launch_on(const std::vector<uintptr_t>&, const Plan&, const Add&) {
  TORCH_CHECK(false, "add2.add: device arrays need add2's CUDA kernels, which this build lacks");
}
#endif

Scalar number(const RawArray& operand) {
  const auto& [address, dtype, strides] = operand;
  return Scalar::at(reinterpret_cast<void*>(address), *engine_dtype(dtype));
}

// `operands` are the output, the two inputs and, unless it is 1, alpha. With no streams the arrays
// are in host memory. Otherwise the add runs on the first stream, after what all of them hold and
// before what they are given next.
void add_arrays(const std::vector<int64_t>& shape, c10::ScalarType common,
                const std::vector<RawArray>& operands, const std::vector<uintptr_t>& streams) {
  if (std::count(shape.begin(), shape.end(), 0) > 0) return;
  const bool has_alpha = operands.size() > Add::kOperands;
  const Add op{{}, has_alpha ? number(operands.back()) : Scalar(1), /*is_plain_sum=*/!has_alpha};

  Plan plan(*engine_dtype(common));
  for (int k = 0; k < Add::kOperands; ++k) {
    const auto& [address, dtype, strides] = operands.at(k);
    if (!strides) {
      plan.add_constant(number(operands[k]));
    } else if (k < Add::kOutputs) {
      plan.add_output(reinterpret_cast<void*>(address), *engine_dtype(dtype));
    } else {
      plan.add_input(reinterpret_cast<void*>(address), *engine_dtype(dtype));
    }
  }
  for (size_t d = shape.size(); d-- > 0;) {
    plan.add_dim(shape[d], [&](int k) { return std::get<2>(operands[k])->at(d); });
  }
  plan.simplify();
  streams.empty() ? cpu::launch(plan, op, cpu_context()) : launch_on(streams, plan, op);
}

const OnImport arrays(+[](py::module_& module) {
  module.def("add_arrays", add_arrays, py::call_guard<py::gil_scoped_release>());
});

}  // namespace
}  // namespace add2
