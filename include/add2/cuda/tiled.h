// Host side of the tiled route: which dimensions make up the sides of a tile, and its shape.
#pragma once

#include "add2/cuda/launcher.h"

namespace add2::cuda {

// What every GPU grants a block without being asked.
constexpr uint32_t kMaxSharedBytes = 48 << 10;

inline bool start_if_it_fits(const Launch& launch, Launcher& launcher) {
  return launch.shared_bytes <= kMaxSharedBytes && (launcher.start(launch), true);
}

// Dimensions that are counted through as one, so that short ones still fill a tile.
struct DimGroup {
  int rank = 0, dim[kUsualRank] = {};
  int64_t extent = 1;

  void add(const Plan& plan, int d) { dim[rank++] = d, extent *= plan.dim[d].size; }
  bool has(int d) const { return std::count(dim, dim + rank, d) > 0; }

  template <int MaxTerms>
  void map(const Plan& plan, int k, IndexMap<MaxTerms>& result) const {
    result.assign(
        rank, [&](int i) { return plan.dim[dim[i]].size; },
        [&](int i) { return plan.dim[dim[i]].stride[k]; });
  }
};

struct TileDims {
  DimGroup x, y, rest;
  int64_t shortest_run;  // The fewest neighbours in memory that either side starts with.

  // `k` is the transposed input.
  TileDims(const Plan& plan, int k) {
    x.add(plan, 0);
    y.add(plan, plan.fastest_dim(k));
    // The shorter side has the first choice.
    while (x.extent < y.extent ? grow(plan, x, 0) || grow(plan, y, k)
                               : grow(plan, y, k) || grow(plan, x, 0)) {
    }
    for (int d = 0; d < plan.rank; ++d) {
      if (!x.has(d) && !y.has(d)) rest.add(plan, d);
    }
    shortest_run = std::min(first_run(plan, x, 0), first_run(plan, y, k));
  }

  // A staged input is read along y and turned round in shared memory. The rest go along x.
  bool is_staged(const Plan& plan, int k) const {
    const int64_t along_x = std::abs(plan.dim[0].stride[k]);
    const int64_t along_y = std::abs(plan.dim[y.dim[0]].stride[k]);
    return k >= plan.outputs && along_y != 0 && (along_x == 0 || along_y < along_x);
  }

  // Whether every operand can be moved in aligned packs along its own side of the tile.
  bool have_packs(const Plan& plan, int width) const {
    for (int k = 0; k < plan.operands; ++k) {
      if (plan.operand[k].is_constant()) continue;
      const int side = is_staged(plan, k) ? y.dim[0] : 0;
      if (plan.dim[side].stride[k] != 1 || !has_aligned_rows(plan, k, side, width)) return false;
    }
    return plan.dim[0].size % width == 0 && plan.dim[y.dim[0]].size % width == 0;
  }

 private:
  // Adds the free dimension in which operand k has its smallest step.
  bool grow(const Plan& plan, DimGroup& side, int k) {
    const bool fills_tiles = side.extent % tuning::kTileSide == 0;
    if (fills_tiles || side.extent >= tuning::kLongSide || side.rank == kSideRank) return false;
    int best = 0;
    for (int d = 1; d < plan.rank; ++d) {
      if (x.has(d) || y.has(d)) continue;
      if (!best || std::abs(plan.dim[d].stride[k]) < std::abs(plan.dim[best].stride[k])) best = d;
    }
    if (best) side.add(plan, best);
    return best != 0;
  }

  static int64_t first_run(const Plan& plan, const DimGroup& side, int k) {
    const int64_t step = plan.dim[side.dim[0]].stride[k];
    int64_t run = 1;
    for (int i = 0; i < side.rank && plan.dim[side.dim[i]].stride[k] == run * step; ++i) {
      run *= plan.dim[side.dim[i]].size;
    }
    return run;
  }
};

// Tiles are numbered along x, then y, then the rest.
struct TileNumbers {
  int64_t count[3];

  int64_t total() const { return count[0] * count[1] * count[2]; }

  // From a tile's number to where it starts on one of those three.
  IndexMap<2> to_start(int side, int64_t step) const {
    IndexMap<2> map{};
    map.assign(3, [&](int i) { return count[i]; }, [&](int i) { return i == side ? step : 0; });
    return map;
  }
};

// False if it would take too much shared memory.
inline bool start_tiled(Route route, const Plan& plan, const TileDims& dims, Operands operands,
                        Launcher& launcher) {
  const int width = route == Route::Tiled ? operands.width() : 1;
  const BlockShape shape = tile_shape(operands, width);
  const int tile_bits = ceil_log2(shape.size() * width);
  const int max_side_bits = ceil_log2(shape.threads * width);

  TiledArguments<kMaxOperands> tiled;
  TileSide &x = tiled.layout.x, &y = tiled.layout.y;
  x.extent = dims.x.extent;
  y.extent = dims.y.extent;
  // Square, unless one extent is so short that half of the tile would be empty.
  int x_bits = std::min((tile_bits + 1) / 2, ceil_log2(x.extent));
  x_bits = std::max(x_bits, tile_bits - ceil_log2(y.extent));
  x.bits = std::clamp(x_bits, tile_bits - max_side_bits, max_side_bits);
  y.bits = tile_bits - x.bits;

  const TileNumbers tiles{ceil_div(x.extent, 1 << x.bits), ceil_div(y.extent, 1 << y.bits),
                          dims.rest.extent};
  x.start = tiles.to_start(0, 1 << x.bits);
  y.start = tiles.to_start(1, 1 << y.bits);
  tiled.layout.rest = tiles.to_start(2, 1);

  Launch launch{route, &tiled, tiles.total(), shape.threads};
  for (int k = 0; k < plan.operands; ++k) {
    auto& operand = tiled.operand[k];
    const bool staged = dims.is_staged(plan, k);
    operand.data = plan.operand[k].data;
    dims.x.map(plan, k, staged ? operand.across : operand.along);
    dims.y.map(plan, k, staged ? operand.along : operand.across);
    dims.rest.map(plan, k, operand.rest);
    operand.shared_offset = staged ? int32_t(launch.shared_bytes) : -1;
    const int slots = (1 << tile_bits) + (1 << x.bits);
    if (staged) launch.shared_bytes += ceil_div(slots * size_of(plan.operand[k].dtype), 16) * 16;
  }
  return start_if_it_fits(launch, launcher);
}

}  // namespace add2::cuda
