// Host side of the kernel that reduces along rows.
#pragma once

#include "add2/cuda/launcher.h"
#include "add2/device/row_shape.h"

namespace add2::cuda {

// `streams` is the number of inputs that come from memory, and not from the cache.
constexpr RowShape row_shape(int64_t length, int width, int streams, bool reduces) {
  const int64_t count = length / width;
  // Only one block of 512 threads may fit, which on an H100 slows a norm's gradient by a third.
  const int wanted_packs = width == 1 ? 8 : streams > 1 && count <= 3 * 256 ? 3 : 4;
  const int threads =
      clamped(1 << ceil_log2(ceil_div(count, wanted_packs)), 4, reduces ? 512 : kRowBlock);
  const int needed = ceil_div(count, threads);
  if (!reduces && needed > wanted_packs)
    return {uint16_t(width), uint16_t(threads), uint16_t(wanted_packs), 0};
  // 1, 2, 3, 4, 6, 8, 12 and so on, so that growing rows seldom need a new kernel.
  const int step = 1 << std::max(ceil_log2(needed) - 2, 0), packs = step * ceil_div(needed, step);
  const int sure = packs * threads == count ? packs : packs - step;
  return {uint16_t(width), uint16_t(threads), uint16_t(packs), uint16_t(sure)};
}

// The plan's first dimension is the row.
struct RowwiseLaunch {
  RowwiseArguments<kMaxOperands> arguments;
  int64_t blocks;

  RowwiseLaunch(const Plan& plan, RowShape shape, uint32_t* checksums) {
    arguments.checksums = checksums;
    arguments.length = plan.dim[0].size;
    arguments.parts = ceil_div(arguments.length, shape.most());
    arguments.by_parts = Divisor::of(std::max(arguments.parts, 2u));
    arguments.all_parts = plan.numel / arguments.length * arguments.parts;
    arguments.backwards = plan.bytes(plan.outputs) >= tuning::kBackwardsBytes;
    for (int k = 0; k < plan.operands; ++k) {
      arguments.operand[k].data = plan.operand[k].data;
      arguments.operand[k].step = plan.dim[0].stride[k];
      map_operand(arguments.operand[k].row, plan, k, /*first=*/1);
    }
    blocks = ceil_div(arguments.all_parts, shape.block_rows());
  }
};

}  // namespace add2::cuda
