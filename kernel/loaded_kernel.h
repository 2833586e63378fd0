// Stands in for a functor whose kernels add2.elementwise compiled into a library of their own.
#pragma once

#include "add2/backends.h"

namespace add2 {

struct LoadedKernel {
  uintptr_t entry;  // The address of add2_entry in add2/expression/entry.h, for the call's device.
};

template <>
void cpu::launch(const Plan& plan, const LoadedKernel& kernel, const Context& context);

template <>
inline void cuda::launch(const Plan& plan, const LoadedKernel& kernel, Stream stream) {
  reinterpret_cast<void (*)(const Plan&, Stream)>(kernel.entry)(plan, stream);
}

}  // namespace add2
