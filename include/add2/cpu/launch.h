// Runs a plan on the CPU.
#pragma once

#include "add2/cpu/loop.h"
#include "add2/cpu/walk.h"

namespace add2::cpu {

template <class Op>
void launch(const Plan& plan, const Op& op, const Context& context) {
  if constexpr (Op::kIsCheap) {
    if (const Loop loop = mixed_precision_loop<Op>(plan, context.isa)) {
      return walk(plan, loop, &op, context, Takes::Stored);
    }
  }
  walk(plan, loop_for<Op>(loop_dtype(plan), context.isa), &op, context);
}

}  // namespace add2::cpu
