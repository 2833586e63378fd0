// What the list operators launch.
#pragma once

#include "add2/backends.h"
#include "add2/functors/add.h"
#include "add2/functors/lerp.h"

namespace add2::cuda {

// False, and nothing run, if the dtypes have no batched kernel.
template <class Op>
bool launch_batch(const Batch& batch, const Op& op, Stream stream);

// A lerp is launched on its own only for an odd pair, so it does without typed kernels.
template <>
void launch(const Plan& plan, const Lerp& op, Stream stream);

}  // namespace add2::cuda
