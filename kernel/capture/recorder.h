// The recorder's two places in torch's dispatcher.
//
// Above autograd it hears of every operator that is not composite, and flushes for those that
// torch is to run. To the rest it adds a second key, which brings them back below autograd. There
// they are put on the tape. So composite operators arrive in pieces, autocast has been applied, and
// the graph is eager's.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "../aten/table.h"

namespace add2::fuse {

// Registers its kernels, for good. They are idle outside fused calls.
void install_recorder();

// For each overload that torch has run inside fused calls: its name, the reason, the number of
// calls, the mean size of a call's arguments in bytes, and a line of the user's.
pybind11::list left_calls(bool resets);

// For enable(): runs a call as if it were a fused function of its own. It replaces the call's
// arguments with its results, unless it declines.
bool run_alone(const Overload& overload, torch::jit::Stack& stack);

}  // namespace add2::fuse
