// Host side of the skewed route.
#pragma once

#include "add2/cuda/strided.h"
#include "add2/cuda/tiled.h"

namespace add2::cuda {

class SkewedTiles {
 public:
  // `y` is the fastest dimension of a transposed input.
  SkewedTiles(const Plan& plan, int y, Operands operands)
      : plan_(plan), y_(y), width_(operands.width()), shape_(skewed_shape(operands)) {
    x_side_ = {plan.dim[0].size, kSkewedRowPacks * width_, overlap_for(0, 0)};
    y_side_ = {plan.dim[y].size, shape_.size() / kSkewedRowPacks, 0};
    for (int k = 0; k < plan.operands; ++k) {
      if (is_staged(k)) y_side_.overlap |= overlap_for(k, y);
    }
  }

  // Whether every operand has unbroken rows, and the tensor fills enough of its tiles.
  bool suit(double least_fill) const {
    for (int k = 0; k < plan_.operands; ++k) {
      if (plan_.operand[k].is_constant()) continue;
      for (int d = 0; d < plan_.rank; ++d) {
        if (plan_.dim[d].stride[k] < 0) return false;
      }
      if (!is_staged(k) && !is_skewed_as_output(k)) return false;
    }
    const auto filled = [](const Side& side, int64_t count) {
      return double(side.extent) / (count * side.length);
    };
    return y_side_.step() > 0 &&
           filled(x_side_, x_count()) * filled(y_side_, y_count()) >= least_fill;
  }

  // False if it would take too much shared memory.
  bool start(Launcher& launcher) const {
    SkewedArguments<kMaxOperands> skewed;
    DimGroup rest;
    for (int d = 1; d < plan_.rank; ++d) {
      if (d != y_) rest.add(plan_, d);
    }
    const TileNumbers tiles{x_count(), y_count(), rest.extent};
    skewed.x = {int32_t(x_side_.extent), x_side_.overlap, tiles.to_start(0, x_side_.step())};
    skewed.y = {int32_t(y_side_.extent), y_side_.overlap, tiles.to_start(1, y_side_.step())};
    skewed.rest = tiles.to_start(2, 1);

    Launch launch{Route::Skewed, &skewed, tiles.total(), shape_.threads};
    for (int k = 0; k < plan_.operands; ++k) {
      auto& operand = skewed.operand[k];
      operand.data = plan_.operand[k].data;
      operand.row_stride = plan_.dim[is_staged(k) ? 0 : y_].stride[k];
      operand.last = last_offset(plan_, k);
      rest.map(plan_, k, operand.rest);
      operand.shared_offset = is_staged(k) ? int32_t(launch.shared_bytes) : -1;
      const int slots = x_side_.length * (y_side_.length + 1);
      if (is_staged(k)) launch.shared_bytes += slots * size_of(plan_.operand[k].dtype);
    }
    return start_if_it_fits(launch, launcher);
  }

 private:
  struct Side {
    int64_t extent;
    int length, overlap;

    int step() const { return length - overlap; }
  };

  bool is_staged(int k) const { return k >= plan_.outputs && plan_.dim[y_].stride[k] == 1; }

  // For operand k's rows along dimension `side`.
  int overlap_for(int k, int side) const {
    return has_aligned_rows(plan_, k, side, width_) ? 0 : width_;
  }

  bool is_skewed_as_output(int k) const {
    const int head = elements_before_pack(plan_.operand[0], width_);
    bool same = plan_.dim[0].stride[k] == 1 && is_aligned(plan_, k, width_, head);
    for (int d = 1; d < plan_.rank; ++d) {
      same &= (plan_.dim[d].stride[k] - plan_.dim[d].stride[0]) % width_ == 0;
    }
    return same;
  }

  // A row of the output can start up to a pack into its first tile.
  int64_t x_count() const { return ceil_div(x_side_.extent + x_side_.overlap, x_side_.step()); }
  int64_t y_count() const { return ceil_div(y_side_.extent, y_side_.step()); }

  const Plan& plan_;
  int y_, width_;
  BlockShape shape_;
  Side x_side_, y_side_;
};

}  // namespace add2::cuda
