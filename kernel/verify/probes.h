// The data on which our kernels are compared with torch's. People run add2 on releases of torch,
// and on GPUs, that we never saw, so no kernel is used before it has passed such a comparison.
#pragma once

#include <ATen/core/Tensor.h>

namespace add2 {

// A contiguous CPU tensor for input `which` of a check. Two neighbouring inputs begin with every
// pair of 48 edge values: zeros, ties between two 16-bit floats, subnormals, extremes and NaN.
// Ordinary values follow. torch's generators are left alone.
at::Tensor probe_values(at::IntArrayRef sizes, at::ScalarType dtype, int which,
                        bool has_edges = true);

// Values for a tensor of any size, with the dtype and device of `model`. Their magnitudes spread
// over 2^20, so that a float sum of them rounds even if they are 16-bit floats.
at::Tensor spread_values(at::IntArrayRef sizes, const at::Tensor& model, int which);

// Another order of a sum changes hardly any 16-bit result. These values change their sign when
// `dims` are reversed, so they cancel, and their sum consists of its rounding errors alone.
at::Tensor cancelling_values(at::IntArrayRef sizes, const at::Tensor& model, int which,
                             at::IntArrayRef dims);

// How the operands of a check may lie.
struct Probe {
  at::DimVector sizes, input_strides, output_strides;
};

// Between them these layouts suit every route.
c10::ArrayRef<Probe> probes();

at::Tensor probe_operand(const Probe& probe, bool is_output, at::ScalarType dtype,
                         at::Device device, int which);

}  // namespace add2
