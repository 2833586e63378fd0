#pragma once

#include "add2/functors/sigmoid.h"
#include "add2/torch/operator.h"

namespace add2 {

struct SigmoidBackwardOperator : Definition<SigmoidBackward> {
  static constexpr const char* kName = "sigmoid_backward";
  static constexpr const char* kInputs[] = {"grad", "output"};

  static Tensor composite(const Tensor& grad, const Tensor& output) {
    return at::sigmoid_backward(grad, output);
  }

  static Tensors backward(const Tensor& outer, const Tensors& saved) {
    const Tensor &grad = saved[0], &output = saved[1];
    return {Operator<SigmoidBackwardOperator>::call(outer, output),
            outer * grad * (1 - 2 * output)};
  }
};

struct SigmoidOperator : Definition<Sigmoid> {
  static constexpr const char* kName = "sigmoid";
  static constexpr const char* kInputs[] = {"input"};
  static constexpr Promotion kPromotion = Promotion::IntegersToFloat;

  static Tensor composite(const Tensor& input) { return at::sigmoid(input); }

  static Tensors save(const Tensor& output, const Tensor&) { return {output}; }

  static Tensors backward(const Tensor& grad, const Tensors& saved) {
    return {Operator<SigmoidBackwardOperator>::call(grad, saved[0])};
  }
};

}  // namespace add2
