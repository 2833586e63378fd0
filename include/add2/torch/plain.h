// Which tensors are just strided memory, and so may reach a raw pointer.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "add2/dtype.h"

namespace add2 {

C10_ALWAYS_INLINE std::optional<DType> engine_dtype(at::ScalarType type) {
  switch (type) {
    case at::kBool: return DType::Bool;
    case at::kByte: return DType::UInt8;
    case at::kChar: return DType::Int8;
    case at::kShort: return DType::Int16;
    case at::kInt: return DType::Int32;
    case at::kLong: return DType::Int64;
    case at::kHalf: return DType::Float16;
    case at::kBFloat16: return DType::BFloat16;
    case at::kFloat: return DType::Float32;
    case at::kDouble: return DType::Float64;
    case at::kComplexFloat: return DType::Complex64;
    case at::kComplexDouble: return DType::Complex128;
    default: return std::nullopt;
  }
}

inline void warn_without_kernels() {
  TORCH_WARN_ONCE(
      "add2 was built without CUDA kernels, so torch handles CUDA tensors. To get them, install a "
      "CUDA build of torch and its toolkit, then run `pip install --force-reinstall --no-deps "
      "--no-cache-dir .` in add2's source directory.");
}

// An allow-list: each way of being special (sparse, lazily conjugated, batched, fake, a wrapper
// subclass) adds a dispatch key, and so will those that torch has yet to invent.
inline bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA,
                                           Key::ADInplaceOrView, Key::AutocastCPU,
                                           Key::AutocastCUDA});
  if ((tensor.key_set() | kOrdinary) != kOrdinary || !tensor.has_storage()) return false;
#ifndef ADD2_WITH_CUDA
  if (tensor.is_cuda()) return warn_without_kernels(), false;
#endif
  return engine_dtype(tensor.scalar_type()).has_value();
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->autograd_meta() && tensor._fw_grad(/*level=*/0).defined();
}

// Dispatch modes, torch.func transforms and tracers each add a key to the thread's own set.
inline bool is_observed() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return (included | c10::default_included_set) != c10::default_included_set;
}

// Whether a call may go straight to our kernels. If not, it is spelled in ATen operators, which
// every one of these features already understands.
template <class... Tensors>
bool may_run_kernel(const Tensors&... tensors) {
  return !is_observed() && ((is_plain(tensors) && !has_tangent(tensors)) && ...);
}

template <class... Tensors>
bool needs_grad(const Tensors&... tensors) {
  return (tensors.requires_grad() || ...) && c10::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

}  // namespace add2
