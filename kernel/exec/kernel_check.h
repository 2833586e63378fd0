// Checks a generated kernel. The kernel runs on probes, and its code is interpreted beside it, with
// torch's own operator for each instruction.
#pragma once

#include "../schedule/group.h"
#include "kernel_cache.h"

namespace add2::fuse {

// What to ask of the cache for a group whose kernel is missing. `reduction` is the step whose terms
// the group computes, if it is a grid reduction's.
KernelCache::Request request_for(const FusionGroup& group, const Step* reduction = nullptr);

}  // namespace add2::fuse
