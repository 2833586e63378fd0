// add on tensors, with torch's signatures.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch {
class Library;
}

namespace add2 {

at::Tensor add(const at::Tensor& input, const at::Tensor& other, const at::Scalar& alpha);
const at::Tensor& add_(const at::Tensor& input, const at::Tensor& other, const at::Scalar& alpha);
const at::Tensor& add_out(const at::Tensor& input, const at::Tensor& other, const at::Scalar& alpha,
                          const at::Tensor& out);
// c = a + b on the first `n` elements of contiguous tensors of one dtype. It checks nothing.
void add_dense(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b, int64_t n);

void torch_launch_add2(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b,
                       c10::SymInt n);

void define_add(torch::Library& library);

// Makes aten::add on that device run our kernels, or torch's own again. Returns which it was.
bool set_override(c10::DeviceType device, bool on);

}  // namespace add2
