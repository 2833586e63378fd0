// Runs one step by itself, on tensors. The fallback does that while a fused kernel is not ready,
// and a kernel's check does it to learn the right results.
#pragma once

#include "../ir/graph.h"
#include "add2/torch/call.h"

namespace add2::fuse {

// Whether a tensor is a Python number that torch has wrapped.
inline bool is_number(const Tensor& tensor) {
  return is_wrapped_number(tensor) && tensor.is_cpu() && engine_dtype(tensor.scalar_type());
}

// `target` is the argument that the operator writes, or -1.
std::shared_ptr<Invocation> invocation_of(const c10::OperatorHandle& op, Invocation::Kind kind,
                                          Arguments arguments, int target = -1);

// Calls torch's operator, and returns its results. `tensor_for(i)` gives operand i. `target` is
// defined if the operator writes. An operator on lists is called for one item.
torch::jit::Stack invoke(const Invocation& invocation, c10::ArrayRef<Operand> operands,
                         c10::function_ref<Tensor(size_t)> tensor_for, const Tensor& target);

// Computes a primitive. `tensor_for(i)` gives input i of the formula, unless that is a number. One
// kernel serves every layout, and the check of the primitive's operator has run it.
Tensor run_primitive(Pointwise formula, c10::function_ref<Tensor(size_t)> tensor_for,
                     const Layout& result, at::Device device);

}  // namespace add2::fuse
