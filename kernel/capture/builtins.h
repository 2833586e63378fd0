// The few functions of torch's that matter to deferred work without asking for a tensor's memory:
// they order streams, run CUDA graphs, export a tensor or start the backward pass.
//
// A torch function mode would hear of most, but it costs each call of any function two
// microseconds, and turns off fast paths that have other bits. So these are given another C
// function. Their Python objects stay what they are, for all who know them by identity.
#pragma once

#include "../defer/scope.h"

namespace add2::fuse {

enum class Effect {
  TakesAddress,  // A guard would hear of it too, but the host would then wait for the GPU.
  Exports,
  OrdersWork,  // Work that was recorded before must be launched before.
  SetsStream,
  UsesGraph,
  RunsBackward,
};

// From here on another library may read and write the tensor's memory at any time.
void note_export(const Tensor& tensor);

void watch_builtin(py::handle builtin, Effect effect);

}  // namespace add2::fuse
