#include "add2/functors/sigmoid.h"
#include "../registry.h"
#include "add2/cpu/launch.h"

namespace add2 {
namespace {

struct SigmoidBackwardOperator : Definition<SigmoidBackward> {
  static constexpr const char* kName = "sigmoid_backward";
  static constexpr const char* kInputs[] = {"grad", "output"};

  static Tensor composite(const Tensor& grad, const Tensor& output) {
    return at::sigmoid_backward(grad, output);
  }

  static Tensors backward(const Backward& pass) {
    const Tensor &outer = pass.grads[0], &grad = pass.saved[0], &output = pass.saved[1];
    return {pass.needs(0) ? Operator<SigmoidBackwardOperator>::call(outer, output) : Tensor(),
            pass.needs(1) ? outer * grad * (1 - 2 * output) : Tensor()};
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

const Registered<SigmoidOperator> sigmoid;
const Registered<SigmoidBackwardOperator> sigmoid_backward;

}  // namespace
}  // namespace add2
