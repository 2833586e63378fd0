// Rematerialization: whether to store a lazy tensor, or to compute it again when it is needed.
#pragma once

#include "../ir/lazy_tensor.h"

namespace add2::fuse {

enum class Policy {
  Store,
  Defer,            // Stay lazy for now, since the program holds the inputs anyway.
  RecomputeForNow,  // The same, but only a part of the inputs is read, so recomputing is cheap.
  Recompute,        // Stay lazy for good: the inputs are no larger than the result.
};

// `stored` are about to be computed. With `is_at_hand`, this node is computed on the way to them.
Policy policy_for(const NodePointer& lazy, const NodeSet& stored, bool is_at_hand);

// The roots, and those of the lazy tensors behind them that should be stored on the way.
Nodes with_those_worth_storing(const Nodes& roots);

// Whether a tensor that only autograd holds may be left for the backward pass. Needs the GIL.
bool is_worth_recomputing(const NodePointer& node);

// Whether the program has no tensor of that memory.
inline bool is_ours_alone(const Node& memory) {
  return memory.is_temporary || (memory.guard && memory.guard->is_sole_owner());
}

}  // namespace add2::fuse
