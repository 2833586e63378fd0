// Whether tensors share memory, judged by their addresses. torch's own test looks at storages, and
// gives up on anything with gaps.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace add2 {

// How many elements lie between the first and the last, both included, without the steps that are
// multiples of `period`.
inline int64_t span_within(const at::Tensor& tensor, int64_t period) {
  int64_t span = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) % period) span += (tensor.size(d) - 1) * tensor.stride(d);
  }
  return span;
}

// The same with every step.
C10_ALWAYS_INLINE int64_t span_of(const at::Tensor& tensor) {
  return tensor.is_contiguous() || tensor.numel() == 0 ? tensor.numel()
                                                       : span_within(tensor, INT64_MAX);
}

struct Range {
  intptr_t begin, end;

  Range(const at::Tensor& tensor, int64_t elements)
      : begin(reinterpret_cast<intptr_t>(tensor.storage().data()) +
              tensor.storage_offset() * tensor.element_size()),
        end(begin + elements * tensor.element_size()) {}
  explicit Range(const at::Tensor& tensor) : Range(tensor, span_of(tensor)) {}

  bool meets(const Range& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

// False only if every element has an address of its own.
inline bool may_overlap_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dims.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::sort(dims.begin(), dims.end());
  int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return true;
    span += (size - 1) * stride;
  }
  return false;
}

// Whether two views take turns without touching, as the halves of each row do, or even and odd.
inline bool interleave(const at::Tensor& a, const at::Tensor& b) {
  const int64_t size = a.element_size(), distance = Range(b).begin - Range(a).begin;
  if (size != b.element_size() || distance % size != 0) return false;
  return std::any_of(a.strides().begin(), a.strides().end(), [&](int64_t period) {
    if (period < 2) return false;
    const int64_t phase = (distance / size % period + period) % period;
    return span_within(a, period) <= phase && phase + span_within(b, period) <= period;
  });
}

// Whether writing `out` may change an element of `input` other than the one it is made from.
inline bool may_clobber(const at::Tensor& out, const at::Tensor& input) {
  if (out.is_same(input)) return false;
  const Range written(out), read(input);
  if (!written.meets(read)) return false;
  const bool is_same_view = written.begin == read.begin && written.end == read.end &&
                            out.sizes() == input.sizes() && out.strides() == input.strides();
  return !is_same_view && !interleave(out, input);
}

}  // namespace add2
