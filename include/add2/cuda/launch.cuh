// The one __global__ function, and its launch.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <string>

#include "add2/backends.h"
#include "add2/cuda/routes.h"

namespace add2::cuda {

// The route is a __grid_constant__ so that indexing its arrays does not copy it to the stack.
template <class Route>
__global__ void __launch_bounds__(
    Route::kThreads, Route::kUsesSharedMemory ? tuning::kTiledResidentThreads / Route::kThreads : 0)
    kernel(const __grid_constant__ Route route, bool backwards) {
  const uint32_t block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
#if __CUDA_ARCH__ >= 900
  // With dependent launch this grid may start while the one before it still runs. No global memory
  // may be touched before the wait, which is why no pointer is __restrict__: the compiler is free
  // to hoist such loads over it.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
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

[[noreturn]] inline void fail(cudaError_t error, int device) {
  cudaGetLastError();  // Otherwise the next torch call would report it again.
  std::string message = std::string("add2: kernel launch failed: ") + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
      error == cudaErrorUnsupportedPtxVersion) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    const auto dotted = [](int arch) {
      return std::to_string(arch / 10) + "." + std::to_string(arch % 10);
    };
    message += ". The kernels were compiled for architecture";
    for (const int arch : {__CUDA_ARCH_LIST__}) message += " " + dotted(arch / 10);
    message +=
        "; rebuild them for this GPU with TORCH_CUDA_ARCH_LIST=" + dotted(10 * major + minor);
  }
  throw std::runtime_error(message);
}

// Whether a kernel contains the wait. That depends on the PTX that it came from, not on the GPU.
class WaitsForPredecessor {
 public:
  bool operator()(const void* function, int device) {
    if (device >= kDevices) return false;
    int version = ptx_version_[device].load(std::memory_order_relaxed);
    if (version == 0) {
      cudaFuncAttributes attributes;
      if (const cudaError_t error = cudaFuncGetAttributes(&attributes, function))
        fail(error, device);
      ptx_version_[device].store(version = attributes.ptxVersion, std::memory_order_relaxed);
    }
    return version >= 90;
  }

 private:
  static constexpr int kDevices = 64;
  std::atomic<int16_t> ptx_version_[kDevices] = {};
};

template <class Route>
void launch_route(const Route& route, Stream stream, bool backwards = false) {
  static WaitsForPredecessor waits;
  const void* function = reinterpret_cast<const void*>(kernel<Route>);

  cudaLaunchAttribute dependent_launch{};
  dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent_launch.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = route.blocks;
  config.blockDim = Route::kThreads;
  if constexpr (Route::kUsesSharedMemory) config.dynamicSmemBytes = route.layout.shared_bytes;
  config.stream = stream.handle;
  config.attrs = &dependent_launch;
  config.numAttrs = tuning::kDependentLaunch && waits(function, stream.device);

  void* arguments[] = {const_cast<Route*>(&route), &backwards};
  if (const cudaError_t error = cudaLaunchKernelExC(&config, function, arguments)) {
    fail(error, stream.device);
  }
}

// What to hand to route(). Of a tensor too large for the cache, the kernel before this one has left
// the end there, and the one after will want the start: so such a call is walked backwards.
inline auto launcher(const Plan& plan, Stream stream) {
  const bool backwards = plan.numel * size_of(plan.operand[0].dtype) >= tuning::kBackwardsBytes;
  return [=](const auto& chosen) { launch_route(chosen, stream, backwards); };
}

template <class Op>
void launch(const Plan& plan, const Op& op, Stream stream) {
  route(plan, op, launcher(plan, stream));
}

}  // namespace add2::cuda
