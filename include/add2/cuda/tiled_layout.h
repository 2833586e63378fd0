// Host side of the tiled route: the shape of a tile, and where each operand's tiles start.
// x is the output's fastest dimension and y is that of a transposed input.
#pragma once

#include "add2/cuda/index_map.h"
#include "add2/cuda/signature.h"
#include "add2/cuda/tuning.h"

namespace add2::cuda {

// A staged input is read along y and turned round in shared memory. The rest go along x.
inline bool is_staged(const Plan& plan, int k, int y) {
  const int64_t along_x = std::abs(plan.dim[0].stride[k]),
                along_y = std::abs(plan.dim[y].stride[k]);
  return k >= plan.outputs && along_y != 0 && (along_x == 0 || along_y < along_x);
}

// The dimension to use as y; 0 if tiles would not help.
inline int tile_dim(const Plan& plan) {
  if (plan.has_constant()) return 0;
  const int y = plan.transposed_dim();
  return std::min(plan.dim[0].size, plan.dim[y].size) >= tuning::kMinTileExtent ? y : 0;
}

// Whether every operand can be moved in aligned packs along its own side of the tile.
inline bool tiles_have_packs(const Plan& plan, int y, int width) {
  for (int k = 0; k < plan.operands; ++k) {
    const int side = is_staged(plan, k, y) ? y : 0;
    if (plan.dim[side].stride[k] != 1 || !is_aligned(plan, k, width)) return false;
    for (int d = 0; d < plan.rank; ++d) {
      if (d != side && plan.dim[d].stride[k] % width != 0) return false;
    }
  }
  return plan.dim[0].size % width == 0 && plan.dim[y].size % width == 0;
}

struct TiledOperand {
  char* data;
  int32_t stride_along, stride_across;  // Along the side that it is accessed by, and the other.
  int32_t shared_offset;                // In bytes; negative unless staged.
  IndexMap<kTypedRank - 1> corner;      // From the number of a tile.
};

struct TileSide {
  uint32_t extent;  // Of the whole dimension.
  uint32_t bits;    // log2 of the tile's length.
  IndexMap<2> start;
};

struct TiledLayout {
  TileSide x, y;
  uint32_t blocks, shared_bytes;

  // A tile holds 2^tile_bits elements, and no side is longer than 2^max_side_bits.
  TiledLayout(const Plan& plan, int y_dim, int tile_bits, int max_side_bits, TiledOperand* operands)
      : blocks(1), shared_bytes(0) {
    x.extent = plan.dim[0].size;
    y.extent = plan.dim[y_dim].size;
    // Square, unless one extent is so short that half of the tile would be empty.
    int x_bits = std::min((tile_bits + 1) / 2, ceil_log2(x.extent));
    x_bits = std::max(x_bits, tile_bits - ceil_log2(y.extent));
    x.bits = std::clamp(x_bits, tile_bits - max_side_bits, max_side_bits);
    y.bits = tile_bits - x.bits;

    // Tiles are numbered along x, then y, then the other dimensions.
    const auto dim = [&](int i) -> const Dim& {
      return plan.dim[i == 1 ? y_dim : i == y_dim ? 1 : i];
    };
    const auto length = [&](int i) {
      return int64_t{1} << (i == 0 ? x.bits : i == 1 ? y.bits : 0);
    };
    const auto count = [&](int i) { return ceil_div(dim(i).size, length(i)); };
    for (int i = 0; i < plan.rank; ++i) blocks *= count(i);
    x.start.assign(plan.rank, count, [&](int i) { return i == 0 ? length(i) : 0; });
    y.start.assign(plan.rank, count, [&](int i) { return i == 1 ? length(i) : 0; });

    for (int k = 0; k < plan.operands; ++k) {
      TiledOperand& operand = operands[k];
      const bool staged = is_staged(plan, k, y_dim);
      operand.data = plan.operand[k].data;
      operand.stride_along = dim(staged).stride[k];
      operand.stride_across = dim(!staged).stride[k];
      operand.corner.assign(plan.rank, count, [&](int i) { return dim(i).stride[k] * length(i); });
      operand.shared_offset = staged ? int32_t(shared_bytes) : -1;
      if (staged)
        shared_bytes += ((1 << tile_bits) + (1 << x.bits)) * size_of(plan.operand[k].dtype);
    }
  }
};

}  // namespace add2::cuda
