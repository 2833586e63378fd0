// What one kernel is to store, and the ways in which the scheduler reshapes that.
#pragma once

#include "add2/cuda/tuning.h"
#include "indexing.h"

namespace add2::fuse {

// An iteration domain: results over one index space. Each goes `to` a memory, and is `of` a step.
struct Domain {
  struct Store {
    Access to, of;
  };

  at::DimVector sizes;
  c10::SmallVector<Store, 2> stores;

  // The whole result of a step.
  static Domain of(const NodePointer& root) {
    const Step& step = *root->step;
    const Access own = Access::of(root.get(), step.result);
    return {step.result.sizes,
            {{step.target ? Access::of(step.target->node.get(), step.target->layout) : own, own}}};
  }

  template <class Change>
  Domain with(at::DimVector changed_sizes, const Change& change) const {
    Domain changed{std::move(changed_sizes), stores};
    for (Store& store : changed.stores) change(store.to), change(store.of);
    return changed;
  }

  bool overwrites() const {
    return std::any_of(stores.begin(), stores.end(), [](auto& x) { return !x.to.node->step; });
  }

  // A large kernel writes well in one layout only.
  bool can_join(const Domain& other) const {
    return sizes == other.sizes && (c10::multiply_integers(sizes) <= cuda::tuning::kTiledAbove ||
                                    !stores[0].to.is_transpose_of(other.stores[0].to));
  }

  Domain unflattened(int64_t dim, int64_t inner) const {
    at::DimVector split = sizes;
    split[dim] /= inner;
    split.insert(split.begin() + dim + 1, inner);
    return with(split, [&](Access& access) {
      access.strides.insert(access.strides.begin() + dim, access.strides[dim] * inner);
    });
  }

  Domain widened(int64_t length) const {
    const bool has_room = !sizes.empty() && sizes.back() == 1;
    at::DimVector wide = sizes;
    has_room ? void(wide.back() = length) : wide.push_back(length);
    return with(wide, [&](Access& access) { access.strides.resize(wide.size(), 0); });
  }

  Domain sliced(int64_t dim, int64_t start, int64_t stop) const {
    at::DimVector slice = sizes;
    slice[dim] = stop - start;
    return with(slice, [&](Access& access) {
      access.offset += start * access.strides[dim];
      access.strides[dim] *= slice[dim] > 1;
    });
  }
};

}  // namespace add2::fuse
