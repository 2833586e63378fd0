// Launches one kernel, as cheaply as CUDA allows, and explains a failure.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "add2/backends.h"

namespace add2::cuda {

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

class KernelHandle {
 public:
  void launch(const void* kernel, uint32_t blocks, uint32_t threads, uint32_t shared_bytes,
              void** arguments, Stream stream) {
    if (stream.device < kDevices) {
      OnDevice& known = on_device_[stream.device];
      CUfunction function = known.function.load(std::memory_order_acquire);
      if (!function) function = look_up(kernel, stream.device);

      CUlaunchAttribute dependent_launch{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
      dependent_launch.value.programmaticStreamSerializationAllowed = 1;
      const CUlaunchConfig config{blocks,
                                  1,
                                  1,
                                  threads,
                                  1,
                                  1,
                                  shared_bytes,
                                  stream.handle,
                                  &dependent_launch,
                                  known.waits.load(std::memory_order_relaxed)};
      if (const auto call = driver_launch();
          call && call(&config, function, arguments, nullptr) == CUDA_SUCCESS)
        return;
    }
    // The runtime is slower, but gives a new thread its context, and knows what else went wrong.
    if (const cudaError_t error =
            cudaLaunchKernel(kernel, blocks, threads, arguments, shared_bytes, stream.handle)) {
      fail(error, stream.device);
    }
  }

 private:
  static constexpr int kDevices = 16;

  struct OnDevice {
    std::atomic<CUfunction> function{nullptr};
    std::atomic<bool> waits{false};
  };

  // Fetched by name, so that nothing links against the driver and import works without one.
  static decltype(&cuLaunchKernelEx) driver_launch() {
    static void* const address = [] {
      void* found = nullptr;
      cudaGetDriverEntryPointByVersion("cuLaunchKernelEx", &found, 12000, cudaEnableLegacyStream);
      return found;
    }();
    return reinterpret_cast<decltype(&cuLaunchKernelEx)>(address);
  }

  CUfunction look_up(const void* kernel, int device) {
    cudaFuncAttributes attributes;
    CUfunction function;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) fail(error, device);
    if (const cudaError_t error = cudaGetFuncBySymbol(&function, kernel)) fail(error, device);
    // Whether the kernel waits for the one before it depends on the PTX that it came from, not on
    // the GPU. Only one that does may be started early.
    on_device_[device].waits.store(attributes.ptxVersion >= 90, std::memory_order_relaxed);
    on_device_[device].function.store(function, std::memory_order_release);
    return function;
  }

  OnDevice on_device_[kDevices];
};

}  // namespace add2::cuda
