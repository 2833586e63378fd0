#include <ATen/OpMathType.h>

#include "../registry.h"
#include "add2/cpu/launch.h"
#include "add2/functors/add_squares.h"

namespace add2 {
namespace {

struct AddSquaresGradients : Definition<AddSquaresBackward> {
  static constexpr const char* kName = "add_squares";
  static constexpr const char* kInputs[] = {"a", "b", "grad"};

  static Tensors composite(const Tensor& a, const Tensor& b, const Tensor& grad) {
    return {2 * (grad * a), 2 * (grad * b)};
  }
};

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

  static Tensors backward(const Backward& pass) {
    const Tensor &grad = pass.grads[0], &a = pass.saved[0], &b = pass.saved[1];
    if (!pass.needs(0)) return {Tensor(), (grad * b).mul_(2)};
    if (!pass.needs(1)) return {(grad * a).mul_(2), Tensor()};
    return Operator<AddSquaresGradients>::call(a, b, grad);
  }
};

const Registered<AddSquaresOperator> add_squares;

}  // namespace
}  // namespace add2
