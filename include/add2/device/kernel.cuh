// The one __global__ function.
#pragma once

#include "add2/device/routes.h"

namespace add2::cuda {

// Without __grid_constant__, indexing an array in an argument would copy it to the stack.
template <class Body, class Sig = typename Body::Signature>
__global__ void __launch_bounds__(Body::kThreads)
    kernel(bool backwards, const __grid_constant__ Body body,
           const __grid_constant__ typename Sig::Op op,
           const __grid_constant__ typename Arithmetic<Sig>::OwnNumbers numbers) {
  const Arithmetic<Sig> arithmetic{op, numbers};
  const uint32_t block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  wait_for_kernel_before();
  if constexpr (Body::kUsesSharedMemory) {
    extern __shared__ __align__(kPackBytes) char shared[];
    typename Body::State state;
    body.load(arithmetic, block, threadIdx.x, shared, state);
    __syncthreads();
    body.store(arithmetic, shared, state);
  } else {
    body.run(arithmetic, block, threadIdx.x);
  }
}

}  // namespace add2::cuda
