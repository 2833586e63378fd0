// The result of a cat or a stack, by torch's rules.
#pragma once

#include <ATen/core/Tensor.h>

namespace add2 {

struct ConcatShape {
  at::DimVector shape;
  int64_t dim;
  at::MemoryFormat format;
  bool stacks;  // The parts lack dimension `dim`.

  // Nothing if the call is wrong, has an empty part, or has a layout that is in doubt.
  static std::optional<ConcatShape> of(c10::ArrayRef<const at::Tensor*> parts, int64_t dim,
                                       bool stacks) {
    if (parts.empty()) return std::nullopt;
    const at::Tensor& first = *parts[0];
    const int64_t rank = first.dim() + stacks;
    if (first.dim() == 0 || dim < -rank || dim >= rank) return std::nullopt;
    ConcatShape concat{{}, (dim + rank) % rank, first.suggest_memory_format(), stacks};
    concat.shape = concat.sizes_of(first);
    concat.shape[concat.dim] = 0;
    for (const at::Tensor* part : parts) {
      if (part->dim() != first.dim() || part->numel() == 0 || !concat.add(*part))
        return std::nullopt;
    }
    return concat;
  }

  // torch stacks by adding a dimension to each part, or by joining them along the next.
  at::DimVector sizes_of(const at::Tensor& part) const {
    at::DimVector sizes(part.sizes());
    if (stacks) sizes.insert(sizes.begin() + dim, 1);
    return sizes;
  }

  at::DimVector strides_of(const at::Tensor& part) const {
    at::DimVector strides(part.strides());
    if (stacks)
      strides.insert(strides.begin() + dim,
                     dim < part.dim() ? part.size(dim) * part.stride(dim) : 1);
    return strides;
  }

 private:
  bool add(const at::Tensor& part) {
    at::DimVector sizes = sizes_of(part);
    const int64_t length = std::exchange(sizes[dim], shape[dim]);
    if (sizes != shape) return false;
    shape[dim] += length;
    if (part.suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
    if (!stacks) return true;
    // What torch makes of a stack that looks like channels-last is not worth following.
    const at::DimVector strides = strides_of(part);
    sizes[dim] = 1;
    return part.suggest_memory_format() == at::MemoryFormat::Contiguous &&
           !c10::is_channels_last_strides_2d<int64_t>(sizes, strides) &&
           !c10::is_channels_last_strides_3d<int64_t>(sizes, strides);
  }
};

}  // namespace add2
