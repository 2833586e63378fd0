// Where a tensor's elements lie in its storage, apart from any tensor.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/strides.h>

#include <algorithm>

namespace add2::fuse {

using at::Tensor;

struct Layout {
  at::ScalarType dtype;
  at::DimVector sizes, strides;
  int64_t offset = 0;  // In elements, as the strides are.

  static Layout of(const Tensor& tensor) {
    return {tensor.scalar_type(), at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()),
            tensor.storage_offset()};
  }

  // No strides: contiguous.
  static Layout dense(at::ScalarType dtype, at::IntArrayRef sizes, at::IntArrayRef strides = {}) {
    return {
        dtype, at::DimVector(sizes),
        strides.empty() ? at::DimVector(c10::contiguous_strides(sizes)) : at::DimVector(strides)};
  }

  int64_t itemsize() const { return c10::elementSize(dtype); }
  int64_t numel() const { return c10::multiply_integers(sizes); }
  int64_t begin() const { return offset * itemsize(); }
  int64_t end() const { return (offset + span()) * itemsize(); }

  // The size of the distinct elements.
  int64_t bytes() const {
    int64_t all = itemsize();
    for (size_t d = 0; d < sizes.size(); ++d) all *= strides[d] ? sizes[d] : 1;
    return all;
  }

  // The layout must not overlap itself.
  bool is_dense() const { return span() == numel(); }

  bool is_same(const Layout& other) const {
    bool same = dtype == other.dtype && offset == other.offset && sizes == other.sizes;
    for (size_t d = 0; same && d < sizes.size(); ++d)
      same = sizes[d] == 1 || strides[d] == other.strides[d];
    return same;
  }

  bool may_overlap(const Layout& other) const {
    if (end() <= other.begin() || other.end() <= begin()) return false;
    if (itemsize() != other.itemsize()) return true;
    // Two layouts may interleave without touching, as the halves of each row do.
    return std::none_of(strides.begin(), strides.end(), [&](int64_t period) {
      if (period < 2) return false;
      const int64_t phase = ((other.offset - offset) % period + period) % period;
      return span(period) <= phase && phase + other.span(period) <= period;
    });
  }

  // Its stride along dimension d of a shape of that rank, to which it is broadcast.
  int64_t stride_in(size_t rank, size_t d) const {
    const size_t missing = rank - sizes.size();
    return d < missing || sizes[d - missing] == 1 ? 0 : strides[d - missing];
  }

  // With one more dimension, of size 1.
  Layout unsqueezed(int64_t dim) const {
    Layout wider = *this;
    wider.sizes.insert(wider.sizes.begin() + dim, 1);
    wider.strides.insert(wider.strides.begin() + dim, 0);
    return wider;
  }

  // A tensor, made without the dispatcher.
  Tensor on(c10::Storage storage) const {
    const c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA
                                                              : c10::DispatchKey::CPU);
    Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                             c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), strides, offset);
    return tensor;
  }

 private:
  // In elements, without the steps that are multiples of `period`.
  int64_t span(int64_t period = 0) const {
    int64_t all = 1;
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (!period || strides[d] % period) all += (sizes[d] - 1) * strides[d];
    }
    return all;
  }
};

}  // namespace add2::fuse
