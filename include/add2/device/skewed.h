// The skewed route: a transposition of small elements whose rows start anywhere. Each row is moved
// in the aligned packs that it lies in, so the rows of a tile are shifted against each other by
// less than a pack. Tiles overlap by one to make up for it, and shared memory is read singly.
#pragma once

#include "add2/device/index_map.h"
#include "add2/device/signature.h"

namespace add2::cuda {

template <int N>
struct SkewedArguments {
  // The output's rows run along x, and a staged input's along y.
  struct Side {
    int32_t extent;
    int32_t overlap;    // A pack, or 0 if all rows along this side are aligned.
    IndexMap<2> start;  // From the number of a tile.
  } x, y;
  IndexMap<2> rest;  // From the number of a tile.
  struct {
    char* data;
    int32_t shared_offset;  // In bytes; negative unless staged.
    int32_t row_stride;
    int32_t last;  // The greatest offset of an element.
    IndexMap<kUsualRank - 3> rest;
  } operand[N];
};

template <class Sig>
struct Skewed : SkewedArguments<Sig::kOperands> {
  using Signature = Sig;
  using Arguments = SkewedArguments<Sig::kOperands>;
  using Arguments::operand, Arguments::x, Arguments::y;

  static constexpr int kWidth = Sig::kWidth, kThreads = skewed_shape(Sig::operands()).threads;
  static constexpr int kPacks = skewed_shape(Sig::operands()).steps;
  static constexpr int kX = kSkewedRowPacks * kWidth, kY = kThreads * kPacks / kSkewedRowPacks;
  static constexpr bool kUsesSharedMemory = true;

  template <int K>
  using Stored = typename Sig::template Stored<K>;

  // A thread's pack p is the one that holds element `along` of row `row + p * Step`. Those rows are
  // a multiple of a pack apart, and so equally skewed.
  template <int Length>
  struct Share {
    static constexpr int kStep = kThreads * kWidth / Length;
    static_assert(kStep % kWidth == 0);
    int32_t along, row;

    static ADD2_FN Share of(uint32_t thread) {
      return {int32_t(thread * kWidth % Length), int32_t(thread * kWidth / Length)};
    }
  };

  struct State {
    uint32_t thread, rest;
    int32_t x, y;  // Where the tile lies.
    Array<Pack, Sig::kInputs> inputs[kPacks];
  };

  ADD2_FN void load(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread,
                    char* shared, State& state) const {
    state.thread = thread, state.rest = this->rest.offset(block);
    state.x = x.start.offset(block), state.y = y.start.offset(block);
    const auto by_x = Share<kX>::of(thread);
    const auto by_y = Share<kY>::of(thread);
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (arithmetic.is_number(k)) return;
      if (operand[k].shared_offset < 0) {
        // Lanes and rows in the overlap have nothing to store, so they repeat a neighbour's load.
        const int32_t along = state.x + at_most(by_x.along, kX - x.overlap - kWidth);
        const int32_t rows = at_most(y.extent, state.y + kY - y.overlap);
        load_rows<k.value>(state, along, state.y + by_x.row, by_x.kStep, rows);
      } else {
        const int32_t row = state.x - x.overlap + by_y.row;
        load_rows<k.value>(state, state.y + by_y.along, row, by_y.kStep, x.extent);
      }
    });
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        Packed<Stored<k.value>, kWidth>::store(shared + operand[k].shared_offset,
                                               slot(by_y.row + p * by_y.kStep, by_y.along),
                                               state.inputs[p][k - Sig::kOutputs]);
      }
    });
  }

  ADD2_FN void store(const Arithmetic<Sig>& arithmetic, const char* shared, State& state) const {
    const auto mine = Share<kX>::of(state.thread);
    const int32_t row = state.y + mine.row;
    uint32_t row_start[Sig::kOutputs];
    static_for<0, Sig::kOutputs>([&](auto k) { row_start[k] = offset<k.value>(state, row, 0); });
    const int32_t column = state.x + mine.along - skew<0>(row_start[0]);
    if (mine.along >= kX - x.overlap || column >= x.extent) return;
    const int32_t rows = at_most(y.extent - state.y, kY - y.overlap);

    Array<uint32_t, kWidth> slots[Sig::kOperands];
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      const uint32_t first = offset<k.value>(state, column, 0);
      ADD2_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const uint32_t along =
            mine.row + skew<k.value>(first + uint32_t(j) * operand[k].row_stride);
        slots[k][j] = slot(column + j - state.x + x.overlap, along);
      }
    });
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (mine.row + p * mine.kStep >= rows) break;
      static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
        if (operand[k].shared_offset < 0) return;
        const char* tile = shared + operand[k].shared_offset;
        Pack& pack = state.inputs[p][k - Sig::kOutputs] = {};
        ADD2_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          pack.set(j, load_element<Stored<k.value>>(tile, slots[k][j] + p * mine.kStep));
        }
      });
      const auto outputs = arithmetic.template apply<kWidth>(state.inputs[p]);
      static_for<0, Sig::kOutputs>([&](auto k) {
        const int32_t at = row_start[k] + uint32_t(p * mine.kStep) * operand[k].row_stride + column;
        Packed<Stored<k.value>, kWidth>::store_in_row(operand[k].data, at, outputs[k], column,
                                                      x.extent);
      });
    }
  }

 private:
  template <int K>
  ADD2_FN uint32_t offset(const State& state, uint32_t row, uint32_t along) const {
    return operand[K].rest.offset(state.rest) + row * operand[K].row_stride + along;
  }

  // How many elements come before this one in its aligned pack.
  template <int K>
  ADD2_FN uint32_t skew(uint32_t offset) const {
    return (uint32_t(reinterpret_cast<uintptr_t>(operand[K].data) / sizeof(Stored<K>)) + offset) %
           kWidth;
  }

  // Rows outside the tensor are moved to its edge, so that loads need no guard.
  template <int K>
  ADD2_FN void load_rows(State& state, int32_t along, int32_t row, int step, int32_t rows) const {
    const auto& source = operand[K];
    const uint32_t first = offset<K>(state, 0, along);
    Array<int32_t, kPacks> at;
    bool are_inside = true;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const uint32_t element = first + clamped(row + p * step, 0, rows - 1) * source.row_stride;
      at[p] = element - skew<K>(element);
      are_inside &= at[p] >= 0 && at[p] + kWidth - 1 <= source.last;
    }
    using Memory = Packed<Stored<K>, kWidth>;
    if (are_inside) {
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p)
        state.inputs[p][K - Sig::kOutputs] = Memory::load(source.data, at[p]);
      return;
    }
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p)
      state.inputs[p][K - Sig::kOutputs] = Memory::load_within(source.data, at[p], 1, source.last);
  }

  // Rows run along y. A pack of padding after every kWidth of them spreads a column over the banks.
  static ADD2_FN uint32_t slot(uint32_t x, uint32_t y) { return x * kY + x / kWidth * kWidth + y; }
};

}  // namespace add2::cuda
