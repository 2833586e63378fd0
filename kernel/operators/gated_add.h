#pragma once

#include "add2/functors/gated_add.h"
#include "add2/torch/operator.h"

namespace add2 {

struct GatedAddOperator : Definition<GatedAdd> {
  static constexpr const char* kName = "gated_add";
  static constexpr const char* kInputs[] = {"residual", "gate", "update"};

  static Tensor composite(const Tensor& residual, const Tensor& gate, const Tensor& update) {
    return residual + gate * update;
  }

  static GatedAdd functor(const Tensor&, const Tensor& gate, const Tensor& update) {
    return {{}, *engine_dtype(c10::promoteTypes(gate.scalar_type(), update.scalar_type()))};
  }

  // The kernel widens all three to one dtype. That matches eager's two steps unless one of them
  // rounds an operand, which happens only to integers and to 0-dim tensors of another dtype.
  static bool accepts(const Tensor& residual, const Tensor& gate, const Tensor& update) {
    const bool one_dtype = residual.dtype() == gate.dtype() && gate.dtype() == update.dtype();
    const auto is_exact = [](const Tensor& x) { return x.is_floating_point() && x.dim() > 0; };
    return one_dtype || (is_exact(residual) && is_exact(gate) && is_exact(update));
  }

  // Each factor is needed for the other's gradient alone.
  static Tensors save(const Tensor&, const Tensor&, const Tensor& gate, const Tensor& update) {
    return {gate.requires_grad() ? update : Tensor(), update.requires_grad() ? gate : Tensor()};
  }

  static Tensors backward(const Tensor& grad, const Tensors& saved) {
    const auto times = [&](const Tensor& factor) {
      return factor.defined() ? grad * factor : factor;
    };
    return {grad, times(saved[0]), times(saved[1])};
  }
};

}  // namespace add2
