// For a transposition that has no tiled kernel. Splitting two dimensions makes a plain walk go
// patch by patch, so that the cache does the job of shared memory, and no kernel is added to the
// build.
#pragma once

#include <array>
#include <memory>

#include "add2/cuda/tuning.h"
#include "add2/plan.h"

namespace add2::cuda {

// A patch that a short dimension leaves low is that much wider.
inline int64_t patch_width(const Dim& across) {
  const int64_t height = std::min(across.size, tuning::kPatchHeight);
  return tuning::kPatchWidth * tuning::kPatchHeight >> ceil_log2(height);
}

inline bool suits_patches(const Plan& plan) {
  const int k = plan.transposed_input();
  return k != 0 && plan.dim[0].size >= 2 * patch_width(plan.dim[plan.fastest_dim(k)]);
}

// A stretch of a dimension: `count` patches of `length` steps, from `start` on.
struct Patches {
  int64_t start, length, count;

  // The whole ones, and what is left. Either may be empty.
  static std::array<Patches, 2> of(int64_t size, int64_t length) {
    return {{{0, length, size / length}, {size - size % length, size % length, size % length > 0}}};
  }
};

// Calls `body` on up to four plans that cover this one. Their dimensions are in walking order.
template <class Body>
void for_each_patched(const Plan& plan, const Body& body) {
  const int y = plan.fastest_dim(plan.transposed_input());
  const Dim &along = plan.dim[0], &across = plan.dim[y];
  for (const Patches& xs : Patches::of(along.size, patch_width(across))) {
    for (const Patches& ys : Patches::of(across.size, tuning::kPatchHeight)) {
      if (xs.count == 0 || ys.count == 0) continue;
      const auto held = std::make_unique<Plan>(plan);
      Plan& part = *held;
      part.rank = 0, part.numel = 1;
      const auto append = [&](int64_t size, const Dim& dim, int64_t steps) {
        part.add_dim(size, [&](int k) { return steps * dim.stride[k]; });
        part.numel *= size;
      };
      append(xs.length, along, 1);
      append(ys.length, across, 1);
      append(xs.count, along, xs.length);
      append(ys.count, across, ys.length);
      for (int d = 1; d < plan.rank; ++d) {
        if (d != y) append(plan.dim[d].size, plan.dim[d], 1);
      }
      for (int k = 0; k < plan.operands; ++k) {
        const int64_t corner = xs.start * along.stride[k] + ys.start * across.stride[k];
        part.operand[k].data += corner * size_of(plan.operand[k].dtype);
      }
      body(part);
    }
  }
}

}  // namespace add2::cuda
