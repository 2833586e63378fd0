// The strides that torch gives the result of an elementwise operator.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include <utility>

#include "add2/torch/checks.h"

namespace add2 {

// The stride of `tensor` along dimension d of the shape that it is broadcast to.
inline int64_t broadcast_stride(const at::Tensor& tensor, at::IntArrayRef shape, size_t d) {
  const at::IntArrayRef sizes = tensor.sizes();
  const size_t missing = shape.size() - sizes.size();
  return d < missing || sizes[d - missing] != shape[d] ? 0 : tensor.strides()[d - missing];
}

namespace detail {

using TensorRefs = c10::SmallVector<const at::Tensor*, 4>;

// The first input that has an opinion decides. Positive: dimension a is the slower.
inline int compare_dims(const TensorRefs& inputs, at::IntArrayRef shape, size_t a, size_t b) {
  for (const at::Tensor* input : inputs) {
    const int64_t stride_a = broadcast_stride(*input, shape, a);
    const int64_t stride_b = broadcast_stride(*input, shape, b);
    if (stride_a == 0 || stride_b == 0) continue;
    if (stride_a != stride_b) return stride_a < stride_b ? -1 : 1;
    if (shape[a] > shape[b]) return 1;
  }
  return 0;
}

inline at::DimVector strides_in_input_order(const TensorRefs& inputs, at::IntArrayRef shape) {
  at::DimVector fastest_first;
  for (size_t d = shape.size(); d-- > 0;) fastest_first.push_back(d);
  // The comparison is not transitive, so only this very insertion sort gives torch's order.
  for (int end = 1; end < int(shape.size()); ++end) {
    for (int moving = end, d = end - 1; d >= 0; --d) {
      const int order = compare_dims(inputs, shape, fastest_first[d], fastest_first[moving]);
      if (order < 0) break;
      if (order > 0) std::swap(fastest_first[d], fastest_first[std::exchange(moving, d)]);
    }
  }
  if (std::is_sorted(fastest_first.rbegin(), fastest_first.rend())) return {};
  at::DimVector strides(shape.size());
  int64_t stride = 1;
  for (const int64_t d : fastest_first) strides[d] = std::exchange(stride, stride * shape[d]);
  return strides;
}

inline at::DimVector strides_like(const TensorRefs& inputs, at::IntArrayRef shape) {
  const auto all = [&](auto holds) {
    return std::all_of(inputs.begin(), inputs.end(),
                       [&](const at::Tensor* input) { return holds(*input); });
  };
  if (all([&](auto& t) { return t.sizes() == shape; })) {
    if (all([](auto& t) { return t.is_contiguous(); })) return {};
    if (all([](auto& t) { return t.is_contiguous(at::MemoryFormat::ChannelsLast); })) {
      return {shape[1] * shape[3] * shape[2], 1, shape[1] * shape[3], shape[1]};
    }
    const at::IntArrayRef first = inputs[0]->strides();
    if (all([&](auto& t) { return t.is_non_overlapping_and_dense() && t.strides() == first; })) {
      return at::DimVector(first);
    }
  }
  return strides_in_input_order(inputs, shape);
}

}  // namespace detail

// Empty for a contiguous result.
inline at::DimVector output_strides(c10::ArrayRef<Argument> inputs, at::IntArrayRef shape,
                                    at::ScalarType common, at::Device device) {
  detail::TensorRefs layouts;
  std::vector<at::Tensor> stand_ins;
  for (const Argument& argument : inputs) {
    const at::Tensor& input = argument.tensor;
    layouts.push_back(&input);
    // On the CPU torch casts by copying, and it is the dense copy whose strides count.
    if (device.is_cpu() && !argument.is_mask && input.scalar_type() != common &&
        !input.is_non_overlapping_and_dense()) {
      stand_ins.reserve(inputs.size());
      layouts.back() = &stand_ins.emplace_back(at::detail::empty_strided_meta(
          input.sizes(), at::infer_dense_strides(input.sizes(), input.strides()), common));
    }
  }
  return detail::strides_like(layouts, shape);
}

}  // namespace add2
