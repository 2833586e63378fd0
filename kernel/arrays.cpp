#include "arrays.h"

#include "add_call.h"

namespace add2 {
namespace {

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

}  // namespace

void add_arrays(const std::vector<int64_t>& shape, c10::ScalarType common,
                const std::vector<RawOperand>& operands, const c10::Scalar& alpha,
                const std::vector<uintptr_t>& streams) {
  const Add op{{}, checked_scalar("add", "alpha", alpha, common), /*is_plain_sum=*/alpha.equal(1)};
  if (std::count(shape.begin(), shape.end(), 0) > 0) return;

  Plan plan(*engine_dtype(common));
  for (const RawOperand& operand : operands) {
    if (const auto* array = std::get_if<RawArray>(&operand)) {
      plan.add_input(reinterpret_cast<void*>(std::get<0>(*array)),
                     *engine_dtype(std::get<1>(*array)));
    } else {
      plan.add_constant(checked_scalar("add", "other", std::get<c10::Scalar>(operand), common));
    }
  }
  plan.outputs = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    plan.add_dim(shape[d], [&](int k) { return std::get<2>(std::get<RawArray>(operands[k]))[d]; });
  }
  plan.simplify();
  streams.empty() ? cpu::launch(plan, op, cpu_context()) : launch_on(streams, plan, op);
}

}  // namespace add2
