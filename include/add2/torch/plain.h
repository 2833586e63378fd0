// Which tensors are just strided memory, and so may reach a raw pointer.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "add2/dtype.h"

namespace add2 {

// In the order of DType.
constexpr at::ScalarType kTorchDTypes[] = {
    at::kBool, at::kByte,     at::kChar,  at::kShort,  at::kInt,          at::kLong,
    at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble};

inline at::ScalarType torch_dtype(DType dtype) { return kTorchDTypes[int(dtype)]; }

C10_ALWAYS_INLINE std::optional<DType> engine_dtype(at::ScalarType type) {
  static constexpr auto kNumberPlusOne = [] {
    std::array<uint8_t, 256> table{};
    for (size_t i = 0; i < std::size(kTorchDTypes); ++i) table[uint8_t(kTorchDTypes[i])] = i + 1;
    return table;
  }();
  const int entry = kNumberPlusOne[uint8_t(type)];
  return entry ? std::optional(DType(entry - 1)) : std::nullopt;
}

// As bits, all dtypes of a size but bool are one integer dtype.
enum class Elements { Values, Bits };

// Of a dtype that the engine has.
inline DType engine_dtype(at::ScalarType type, Elements elements) {
  const DType dtype = *engine_dtype(type);
  if (elements == Elements::Values || dtype == DType::Bool || dtype == DType::Complex128)
    return dtype;
  return DType(int(DType::Int8) + ceil_log2(size_of(dtype)));
}

inline void warn_without_kernels() {
  TORCH_WARN_ONCE(
      "add2 was built without CUDA kernels, so torch handles CUDA tensors. To get them, install a "
      "CUDA build of torch and its toolkit, then run `pip install --force-reinstall --no-deps "
      "--no-cache-dir .` in add2's source directory.");
}

inline constexpr c10::DispatchKeySet kPlainKeys(
    {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCPU,
     c10::DispatchKey::AutogradCUDA, c10::DispatchKey::ADInplaceOrView,
     c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA});

// Under it add2.fuse hears of every operator. torch sets it aside for libraries, above autograd.
inline constexpr c10::DispatchKey kRecorderKey = c10::DispatchKey::DeferredInit;

// An allow-list: each way of being special (sparse, lazily conjugated, batched, fake, a wrapper
// subclass) adds a dispatch key, and so will those that torch has yet to invent.
inline bool is_plain(const at::Tensor& tensor) {
  if ((tensor.key_set() | kPlainKeys) != kPlainKeys || !tensor.has_storage()) return false;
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
