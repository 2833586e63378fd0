// Runs a plan on the CPU.
#pragma once

#include "add2/cpu/loop.h"
#include "add2/cpu/walk.h"

namespace add2::cpu {

template <class Op>
void launch(const Plan& plan, const Op& op, const Context& context) {
  walk(plan, loop_for<Op>(plan, context.isa), &op, context);
}

}  // namespace add2::cpu
