// The one __global__ function.
#pragma once

#include "add2/device/routes.h"

#if __CUDA_ARCH__ >= 700 || !defined(__CUDA_ARCH__)
// Without it, indexing an array in an argument would copy that argument to the stack.
#define ADD2_ARGUMENT const __grid_constant__
#else
#define ADD2_ARGUMENT const
#endif

namespace add2::cuda {

template <class Body, class Sig = typename Body::Signature>
__global__ void __launch_bounds__(Body::kThreads)
    kernel(bool backwards, ADD2_ARGUMENT Body body, ADD2_ARGUMENT typename Sig::Op op,
           ADD2_ARGUMENT typename Arithmetic<Sig>::OwnNumbers numbers) {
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
