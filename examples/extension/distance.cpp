// Registers torch.ops.example.distance.
#include "distance.h"

#include "add2/cpu/launch.h"
#include "add2/torch/operator.h"

using add2::Tensor;
using add2::Tensors;

struct DistanceOperator : add2::Definition<Distance> {
  static constexpr const char* kName = "distance";
  static constexpr const char* kInputs[] = {"x", "y"};

  static Tensor composite(const Tensor& x, const Tensor& y) { return (x * x + y * y).sqrt(); }

  static Tensors backward(const Tensor& grad, const Tensors& saved) {
    const Tensor scale = grad / add2::Operator<DistanceOperator>::call(saved[0], saved[1]);
    return {scale * saved[0], scale * saved[1]};
  }
};

TORCH_LIBRARY(example, library) { add2::Operator<DistanceOperator>::define_in(library); }
