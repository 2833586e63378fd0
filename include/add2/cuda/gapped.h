// Host side of the gapped route.
#pragma once

#include "add2/cuda/strided.h"

namespace add2::cuda {

inline bool suits_gapped(const Plan& plan, int width, int64_t size) {
  const Dim& row = plan.dim[0];
  if (plan.outputs > 1 || row.stride[0] != 1 || size <= tuning::kShiftedAbove) return false;
  for (int k = 0; k < plan.operands; ++k) {
    for (int d = 0; d < plan.rank; ++d) {
      if (plan.dim[d].stride[k] < 0 || row.stride[k] > 1) return false;
    }
  }
  return width > 2 && row.size >= tuning::kShortestRowPacks * width;
}

inline void start_gapped(const Plan& plan, Operands operands, Launcher& launcher) {
  GappedArguments<kMaxOperands> rows;
  rows.length = plan.dim[0].size;
  rows.row_packs = ceil_div(rows.length + operands.width() - 1, operands.width());
  rows.packs = plan.numel / rows.length * rows.row_packs;
  rows.by_row_packs = Divisor::of(rows.row_packs);
  for (int k = 0; k < plan.operands; ++k) {
    rows.operand[k].data = plan.operand[k].data;
    rows.operand[k].repeats = plan.dim[0].stride[k] == 0;
    rows.operand[k].last = last_offset(plan, k);
    map_operand(rows.operand[k].row, plan, k, /*first=*/1);
  }
  const BlockShape shape = gapped_shape(operands);
  launcher.start({Route::Gapped, &rows, ceil_div(rows.packs, shape.size()), shape.threads});
}

}  // namespace add2::cuda
