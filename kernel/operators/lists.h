// In-place operators on whole lists, whose dtypes may be mixed.
#pragma once

#include <ATen/core/Tensor.h>

namespace add2 {

void foreach_add_(at::TensorList tensors, at::TensorList others, const at::Scalar& alpha);
void foreach_lerp_(at::TensorList tensors, at::TensorList ends, const at::Scalar& weight);
void foreach_lerp_by_tensor_(at::TensorList tensors, at::TensorList ends, const at::Tensor& weight);

}  // namespace add2
