// Lends the engine torch's allocator, threads and streams.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Version.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/stable/c/shim.h>

#ifndef _WIN32
#include <pthread.h>
#endif

#ifdef ADD2_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "add2/backends.h"

namespace add2 {

#ifdef ADD2_WITH_CUDA
// Makes a device current for a scope, and gives its current stream.
class CurrentStream {
 public:
  explicit CurrentStream(at::Device device) : index_(device.index()) {
    // With one GPU it is current already, and asking CUDA is a measurable part of a call.
    if (c10::cuda::device_count() > 1) guard_.set_index(index_);
  }
  operator cuda::Stream() const { return {c10::cuda::getCurrentCUDAStream(index_), index_}; }

 private:
  c10::cuda::OptionalCUDAGuard guard_;
  c10::DeviceIndex index_;
};
#endif

// Straight from the allocator, without a trip through the dispatcher. No strides: contiguous.
inline at::Tensor allocate(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                           [[maybe_unused]] at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) {
    const CurrentStream current(device);
    c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
    constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);
    return strides.empty()
               ? at::detail::empty_generic(shape, allocator, kKeys, dtype, std::nullopt)
               : at::detail::empty_strided_generic(shape, strides, allocator, kKeys, dtype);
  }
#endif
  return strides.empty() ? at::detail::empty_cpu(shape, dtype)
                         : at::detail::empty_strided_cpu(shape, strides, dtype);
}

// OpenMP's threads do not survive a fork, and a child that waited for them would wait for ever.
inline bool is_forked = false;
#ifndef _WIN32
inline const int kWatchesForks = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
#endif

// Follows torch's choice of instruction set, and so ATEN_CPU_CAPABILITY.
inline const cpu::Context& cpu_context() {
  static const cpu::Context context{
      at::get_cpu_capability() == "AVX512" ? cpu::Isa::Avx512
      : at::get_cpu_capability() == "AVX2" ? cpu::Isa::Avx2
                                           : cpu::Isa::Baseline,
      [](int64_t count, int64_t grain, cpu::Context::Task task, void* state) {
        if (is_forked || count <= grain) return task(0, count, state);
        // at::parallel_for would be compiled into us, with whichever OpenMP our compiler has.
        TORCH_CHECK(torch_parallel_for(0, count, grain, task, state) == AOTI_TORCH_SUCCESS,
                    "add2: one of torch's threads failed");
      }};
  return context;
}

template <class Op>
void launch(const Plan& plan, const Op& op, [[maybe_unused]] at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return cuda::launch(plan, op, CurrentStream(device));
#endif
  cpu::launch(plan, op, cpu_context());
}

}  // namespace add2
