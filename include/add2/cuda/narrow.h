// Host side of the narrow route.
#pragma once

#include "add2/cuda/tiled.h"

namespace add2::cuda {

struct NarrowDims {
  int short_dim, long_dim;

  bool is_interleaved(const Plan& plan, int k) const {
    return plan.dim[short_dim].stride[k] == 1 &&
           plan.dim[long_dim].stride[k] == plan.dim[short_dim].size;
  }

  // Whether a tile's rows are long enough to be read well, fill enough of a block, and are packs.
  bool suit(const Plan& plan, Operands operands) const {
    const int width = operands.width();
    const BlockShape shape = tile_shape(operands, width);
    const int64_t rows = plan.dim[short_dim].size, length = plan.dim[long_dim].size;
    if (rows * tuning::kMinNarrowRowPacks > shape.size()) return false;
    if (rows * length < shape.threads * width || length % width != 0) return false;
    for (int k = 0; k < plan.operands; ++k) {
      if (plan.operand[k].is_constant()) continue;
      const bool interleaved = is_interleaved(plan, k);
      if (k < plan.outputs && interleaved != is_interleaved(plan, 0)) return false;
      if (!is_aligned(plan, k, width)) return false;
      if (!interleaved && plan.dim[long_dim].stride[k] != 1) return false;
      for (int d = 0; d < plan.rank; ++d) {
        const bool is_dense = d == long_dim || (d == short_dim && interleaved);
        if (!is_dense && plan.dim[d].stride[k] % width != 0) return false;
      }
    }
    return true;
  }
};

// False if it would take too much shared memory.
inline bool start_narrow(const Plan& plan, NarrowDims dims, Operands operands, Launcher& launcher) {
  const int width = operands.width();
  const BlockShape shape = tile_shape(operands, width);
  NarrowArguments<kMaxOperands> narrow;
  const int rows = narrow.rows = plan.dim[dims.short_dim].size;
  narrow.row_packs = plan.dim[dims.long_dim].size / width;
  const int bits = narrow.tile_bits =
      std::min(ceil_log2(shape.size() / rows + 1) - 1, ceil_log2(narrow.row_packs));
  narrow.by_rows = Divisor::of(rows);

  // Tiles are numbered along the long dimension, then the others.
  DimGroup order;
  order.add(plan, dims.long_dim);
  for (int d = 0; d < plan.rank; ++d) {
    if (d != dims.long_dim && d != dims.short_dim) order.add(plan, d);
  }
  const auto count = [&](int i) {
    return i == 0 ? ceil_div(narrow.row_packs, 1 << bits) : plan.dim[order.dim[i]].size;
  };
  Launch launch{Route::Narrow, &narrow, 1, shape.threads};
  for (int i = 0; i < order.rank; ++i) launch.blocks *= count(i);
  narrow.first_pack.assign(order.rank, count, [&](int i) { return i == 0 ? 1 << bits : 0; });

  for (int k = 0; k < plan.operands; ++k) {
    auto& operand = narrow.operand[k];
    operand.data = plan.operand[k].data;
    operand.interleaved = dims.is_interleaved(plan, k);
    operand.row_stride = plan.dim[dims.short_dim].stride[k];
    operand.corner.assign(order.rank, count, [&](int i) {
      return plan.dim[order.dim[i]].stride[k] * (i == 0 ? width << bits : 1);
    });
    const bool staged = operand.data && operand.interleaved != narrow.operand[0].interleaved;
    operand.shared_offset = staged ? int32_t(launch.shared_bytes) : -1;
    if (staged) launch.shared_bytes += ((rows | 1) << bits) * kPackBytes;
  }
  return start_if_it_fits(launch, launcher);
}

}  // namespace add2::cuda
