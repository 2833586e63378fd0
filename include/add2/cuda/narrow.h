// The narrow route: a transposition with one short side, such as channels-last against contiguous
// with 3 channels or 7 x 7 pixels. A tile takes all of the short dimension and a stretch of the
// long one, so every operand moves in whole packs, whatever the short extent is.
#pragma once

#include "add2/cuda/tiled_layout.h"

namespace add2::cuda {

// Each operand is either planar, with a row of the long dimension for each step of the short one,
// or interleaved: then its part of a tile is one stretch of memory.
struct NarrowDims {
  int short_dim, long_dim;

  bool is_interleaved(const Plan& plan, int k) const {
    return plan.dim[short_dim].stride[k] == 1 &&
           plan.dim[long_dim].stride[k] == plan.dim[short_dim].size;
  }

  bool have_packs(const Plan& plan, int width) const {
    for (int k = 0; k < plan.operands; ++k) {
      const bool interleaved = is_interleaved(plan, k);
      if (k < plan.outputs && interleaved != is_interleaved(plan, 0)) return false;
      if (!is_aligned(plan, k, width)) return false;
      if (!interleaved && plan.dim[long_dim].stride[k] != 1) return false;
      for (int d = 0; d < plan.rank; ++d) {
        const bool is_dense = d == long_dim || (d == short_dim && interleaved);
        if (!is_dense && plan.dim[d].stride[k] % width != 0) return false;
      }
    }
    return plan.dim[long_dim].size % width == 0;
  }
};

template <class Op, class Sig>
struct Narrow {
  static constexpr int kThreads = tuning::kTiledThreads, kWidth = Sig::kWidth;
  static constexpr int kPacks = tile_packs(Op::kInputs);
  static constexpr bool kUsesSharedMemory = true;

  template <int K>
  using Stored = typename Sig::template Stored<K>;

  struct State {
    uint32_t block, thread;
    Array<Pack, Op::kInputs> inputs[kPacks];
  };

  struct {
    char* data;
    bool interleaved;
    int32_t row_stride;               // If planar.
    int32_t shared_offset;            // In bytes; negative if it is laid out as the output is.
    IndexMap<kTypedRank - 2> corner;  // From the number of a tile.
  } operand[Op::kOperands];
  uint32_t rows, row_packs;  // The short extent, and the long one in packs.
  uint32_t tile_bits;        // log2 of the packs in a row of a tile.
  Divisor by_rows;
  IndexMap<1> first_pack;  // In the row, from the number of a tile.
  uint32_t blocks = 1, shared_bytes = 0;
  Op op;

  // Whether a tile's rows are long enough to be read well, and fill enough of a block.
  static bool suits(const Plan& plan, NarrowDims dims) {
    const int64_t rows = plan.dim[dims.short_dim].size;
    return rows * tuning::kMinNarrowRowPacks <= kThreads * kPacks &&
           rows * plan.dim[dims.long_dim].size >= kThreads * kWidth &&
           dims.have_packs(plan, kWidth);
  }

  Narrow(const Plan& plan, NarrowDims dims, const Op& functor)
      : rows(plan.dim[dims.short_dim].size),
        row_packs(plan.dim[dims.long_dim].size / kWidth),
        tile_bits(std::min(ceil_log2(kThreads * kPacks / rows + 1) - 1, ceil_log2(row_packs))),
        by_rows(Divisor::of(rows)),
        op(functor) {
    // Tiles are numbered along the long dimension, then the others.
    DimGroup order;
    order.add(plan, dims.long_dim);
    for (int d = 0; d < plan.rank; ++d) {
      if (d != dims.long_dim && d != dims.short_dim) order.add(plan, d);
    }
    const auto count = [&](int i) {
      return i == 0 ? ceil_div(row_packs, 1 << tile_bits) : plan.dim[order.dim[i]].size;
    };
    for (int i = 0; i < order.rank; ++i) blocks *= count(i);
    first_pack.assign(order.rank, count, [&](int i) { return i == 0 ? 1 << tile_bits : 0; });

    for (int k = 0; k < Op::kOperands; ++k) {
      operand[k].data = plan.operand[k].data;
      operand[k].interleaved = dims.is_interleaved(plan, k);
      operand[k].row_stride = plan.dim[dims.short_dim].stride[k];
      operand[k].corner.assign(order.rank, count, [&](int i) {
        return plan.dim[order.dim[i]].stride[k] * (i == 0 ? kWidth << tile_bits : 1);
      });
      const bool staged = operand[k].interleaved != operand[0].interleaved;
      operand[k].shared_offset = staged ? int32_t(shared_bytes) : -1;
      if (staged) shared_bytes += ((rows | 1) << tile_bits) * kPackBytes;
    }
  }

  ADD2_FN void load(uint32_t block, uint32_t thread, char* shared, State& state) const {
    state.block = block, state.thread = thread;
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      const char* corner = locate<k.value>(block);
      const Places places = find(k, state);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        state.inputs[p][k - Op::kOutputs] =
            Packed<Stored<k.value>, kWidth>::load(corner, places.inside[p] ? places.offset[p] : 0);
      }
    });
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      using T = Stored<k.value>;
      char* tile = shared + operand[k].shared_offset;
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const uint32_t number = thread + p * kThreads;
        const Pack& pack = state.inputs[p][k - Op::kOutputs];
        if (number >= rows << tile_bits) break;
        if (operand[k].interleaved) {
          Packed<T, kWidth>::store(tile, interleaved_slot(number), pack);
          continue;
        }
        ADD2_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          store_element(tile, planar_slot(number) + j * rows, pack.template get<T>(j));
        }
      }
    });
  }

  ADD2_FN void store(const char* shared, State& state) const {
    char* corner[Op::kOutputs];
    Places places[Op::kOutputs];
    static_for<0, Op::kOutputs>([&](auto k) {
      corner[k] = locate<k.value>(state.block);
      places[k] = find(k, state);
    });
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (!places[0].inside[p]) continue;
      static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
        if (operand[k].shared_offset < 0) return;
        state.inputs[p][k - Op::kOutputs] =
            read_staged<k.value>(shared, state.thread + p * kThreads);
      });
      const auto outputs = apply<Sig, kWidth>(op, state.inputs[p]);
      static_for<0, Op::kOutputs>([&](auto k) {
        Packed<Stored<k.value>, kWidth>::store(corner[k], places[k].offset[p], outputs[k]);
      });
    }
  }

 private:
  // A thread's packs of an operand, counted from the corner of the tile.
  struct Places {
    Array<int32_t, kPacks> offset;
    Array<bool, kPacks> inside;
  };

  template <int K>
  ADD2_FN char* locate(uint32_t block) const {
    return in_register(operand[K].data +
                       operand[K].corner.offset(block) * int64_t{sizeof(Stored<K>)});
  }

  ADD2_FN Places find(int k, const State& state) const {
    const uint32_t length = at_most(row_packs - first_pack.offset(state.block), 1u << tile_bits);
    Places places;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const uint32_t number = state.thread + p * kThreads;
      const uint32_t row = number >> tile_bits, pack = number & ((1u << tile_bits) - 1);
      const bool interleaved = operand[k].interleaved;
      places.offset[p] =
          interleaved ? number * kWidth : row * operand[k].row_stride + pack * kWidth;
      places.inside[p] = interleaved ? number < rows * length : row < rows && pack < length;
    }
    return places;
  }

  // Shared memory holds a tile interleaved. An even number of rows is padded to an odd one, or the
  // threads along a row would all meet in one bank.
  ADD2_FN uint32_t interleaved_slot(uint32_t number) const {
    return (number + by_rows.quotient(number) * (~rows & 1)) * kWidth;
  }

  // Of the pack's first element. The next ones follow `rows` apart.
  ADD2_FN uint32_t planar_slot(uint32_t number) const {
    return (number & ((1u << tile_bits) - 1)) * (rows | 1) * kWidth + (number >> tile_bits);
  }

  // The elements that go with the output's pack of that number.
  template <int K>
  ADD2_FN Pack read_staged(const char* shared, uint32_t number) const {
    const char* tile = shared + operand[K].shared_offset;
    if (operand[0].interleaved)
      return Packed<Stored<K>, kWidth>::load(tile, interleaved_slot(number));
    Pack pack{};
    ADD2_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      pack.set(j, load_element<Stored<K>>(tile, planar_slot(number) + j * rows));
    }
    return pack;
  }
};

}  // namespace add2::cuda
