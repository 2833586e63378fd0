// Host side of the scattered routes.
#pragma once

#include "add2/cuda/block_order.h"

namespace add2::cuda {

template <int Rank>
void start_scattered(Route route, const Plan& plan, Operands operands, Launcher& launcher) {
  const BlockShape shape = scattered_shape(operands);
  ScatteredArguments<kMaxOperands, Rank> scattered;
  scattered.numel = plan.numel;
  scattered.common = plan.dtype;
  for (int k = 0; k < plan.operands; ++k) {
    scattered.operand[k].data = plan.operand[k].data;
    scattered.operand[k].dtype = plan.operand[k].dtype;
    map_operand(scattered.operand[k].map, plan, k);
  }
  scattered.is_tiny = route == Route::Scattered && plan.numel <= tuning::kTinyElements;
  const int64_t blocks =
      scattered.is_tiny
          ? ceil_div(plan.numel, shape.threads)
          : order_blocks(scattered.chunk, plan, ceil_div(plan.numel, shape.size()), shape.size());
  launcher.start({route, &scattered, blocks, shape.threads});
}

}  // namespace add2::cuda
