// Runs a call as the table of operators lowers it.
#pragma once

#include "../aten/table.h"
#include "context.h"

namespace add2::enable {

// One pointwise step goes straight to a Plan and to a kernel that is built into the wheel, with no
// graph. The arguments are borrowed.
Taken run_pointwise(const CallContext& context, const fuse::Overload& overload,
                    fuse::Arguments arguments);

// Any other lowering is scheduled as a fused function of its own would be. The call's results
// replace its arguments, unless it is declined.
bool run_scheduled(const fuse::Overload& overload, torch::jit::Stack& stack);

}  // namespace add2::enable
