#pragma once

#include <ATen/OpMathType.h>

#include "add2/functors/add_squares.h"
#include "add2/torch/operator.h"

namespace add2 {

struct AddSquaresOperator : Definition<AddSquares> {
  static constexpr const char* kName = "add_squares";
  static constexpr const char* kInputs[] = {"a", "b"};

  static Tensor composite(const Tensor& a, const Tensor& b) {
    const at::ScalarType common = common_dtype({{"a", a}, {"b", b}});
    const auto square = [&](const Tensor& x) {
      const Tensor wide = x.to(common).to(at::toOpMathType(common));
      return wide * wide;
    };
    return (square(a) + square(b)).to(common);
  }

  static Tensors backward(const Tensor& grad, const Tensors& saved) {
    const Tensor &a = saved[0], &b = saved[1];
    if (!may_run_kernel(a, b, grad) || needs_grad(a, b, grad))
      return {2 * (grad * a), 2 * (grad * b)};
    const Argument arguments[] = {{"a", a}, {"b", b}, {"grad", grad}};
    const Call call(kName, arguments, grad.scalar_type());
    Tensors gradients{call.new_output(), call.new_output()};
    call.launch_into(AddSquaresBackward{}, gradients);
    return gradients;
  }
};

}  // namespace add2
