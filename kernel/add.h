// add as an operator. add2.cpp registers it; the lists and enable() use it too.
#pragma once

#include "add2/functors/add.h"
#include "add2/torch/operator.h"
#include "add2/torch/scalars.h"

namespace add2 {

// Compiled once, in add2.cpp.
extern template void cpu::launch(const Plan&, const Add&, const Context&);

struct AddOperator : Definition<Add> {
  static constexpr const char* kName = "add";
  static constexpr const char* kInputs[] = {"input", "other"};
  static constexpr std::array<Operation::Keyword, 1> kScalars{{{"alpha", 1}}};
  static constexpr bool kHasInPlaceForm = true, kTakesPythonNumbers = true, kSaves = false;

  static Add functor(const Call& call, const at::Scalar& alpha) {
    if (alpha.isIntegral(/*includeBool=*/false) && alpha.equal(1)) return {{}, Scalar(1)};
    // On CUDA, torch judges alpha by the dtype of `out`.
    const bool by_out = call.out() && call.device().is_cuda();
    check_alpha(call.name(), alpha, by_out ? call.out()->tensor.scalar_type() : call.dtype());
    return {{}, checked_scalar(call.name(), "alpha", alpha, call.dtype())};
  }

  static Tensor composite(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
    return at::add(input, other, alpha);
  }

  static void composite_into(Tensor out, bool in_place, const Tensor& input, const Tensor& other,
                             const at::Scalar& alpha) {
    in_place ? out.add_(other, alpha) : at::add_out(out, input, other, alpha);
  }

  static Tensors backward(const Backward& pass) {
    const Tensor& grad = pass.grads[0];
    const at::Scalar& alpha = pass.scalars[0];
    return {grad, pass.needs(1) && !alpha.equal(1) ? grad.mul(alpha.conj()) : grad};
  }
};

}  // namespace add2
