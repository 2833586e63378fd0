// The one __global__ function, and its launch.
#pragma once

#include "add2/cuda/kernel_handle.cuh"
#include "add2/cuda/routes.h"

namespace add2::cuda {

// The route is a __grid_constant__ so that indexing its arrays does not copy it to the stack.
template <class Route>
__global__ void __launch_bounds__(Route::kThreads)
    kernel(const __grid_constant__ Route route, bool backwards) {
  const uint32_t block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
#if __CUDA_ARCH__ >= 900
  // With dependent launch this grid may start while the one before it still runs. No global memory
  // may be touched before the wait, which is why no pointer is __restrict__: the compiler is free
  // to hoist such loads over it. The next grid is not released early: that gained nothing, and cost
  // some calls of about one wave a fifth.
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if constexpr (Route::kUsesSharedMemory) {
    extern __shared__ __align__(kPackBytes) char shared[];
    typename Route::State state;
    route.load(block, threadIdx.x, shared, state);
    __syncthreads();
    route.store(shared, state);
  } else {
    route.run(block, threadIdx.x);
  }
}

template <class Route>
void launch_route(const Route& route, Stream stream, bool backwards = false) {
  static KernelHandle handle;
  uint32_t shared_bytes = 0;
  if constexpr (Route::kUsesSharedMemory) shared_bytes = route.shared_bytes;
  void* arguments[] = {const_cast<Route*>(&route), &backwards};
  handle.launch(reinterpret_cast<const void*>(kernel<Route>), route.blocks, Route::kThreads,
                shared_bytes, arguments, stream);
}

// What to hand to route(). Of a tensor too large for the cache, the kernel before this one has left
// the end there, and the one after will want the start: so such a call is walked backwards.
inline auto launcher(const Plan& plan, Stream stream) {
  const bool backwards = plan.bytes(0) >= tuning::kBackwardsBytes;
  return [=](const auto& chosen) { launch_route(chosen, stream, backwards); };
}

template <class Op>
void launch(const Plan& plan, const Op& op, Stream stream) {
  route(plan, op, launcher(plan, stream));
}

}  // namespace add2::cuda
