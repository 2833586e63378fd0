// Runs steps one by one and in order, by torch's own operators. That is what happens to a step that
// stands alone, and to any whose kernel is not ready: the bits are the same, so nobody can tell.
#pragma once

#include "../ir/storages.h"

namespace add2::fuse {

// The roots include every write among their steps, and everything that reads what those replace. No
// grid reduction may be pending behind them.
void run_unfused(Storages& storages, const Nodes& roots);

}  // namespace add2::fuse
