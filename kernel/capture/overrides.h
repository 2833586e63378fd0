// Whether another library has replaced one of torch's kernels. The replacement has bits of its own,
// and can be switched on at any time, long after our kernel was compared with torch's.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace add2::fuse {

// Only later releases of torch have OperatorHandle::lookup(). An explicit instantiation may name a
// private member, and so gives the dispatcher's table on all of them.
const c10::impl::OperatorEntry& table_of(const c10::OperatorHandle& op);

template <auto Definition>
struct TableAccess {
  friend const c10::impl::OperatorEntry& table_of(const c10::OperatorHandle& op) {
    return (op.*Definition)->op;
  }
};

template struct TableAccess<&c10::OperatorHandle::operatorDef_>;

// A kernel that was registered from Python is boxed. torch's own, and enable()'s, are not.
inline bool is_overridden(const c10::OperatorHandle& op, bool is_on_gpu) {
  const c10::KernelFunction& kernel = table_of(op).lookup(
      c10::DispatchKeySet(is_on_gpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU));
  return !kernel.isValidUnboxed() && !kernel.isValidSymUnboxed();
}

}  // namespace add2::fuse
