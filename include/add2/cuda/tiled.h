// The tiled route: some input's fastest dimension is not the output's. A block reads a tile of each
// input along that input's own fastest dimension, and transposes it through shared memory.
#pragma once

#include "add2/cuda/tiled_layout.h"

namespace add2::cuda {

// Width is the signature's where every operand allows packs, and 1 for odd extents and strides.
template <class Op, class Sig, int Width>
struct Tiled {
  static constexpr int kThreads = tuning::kTiledThreads;
  static constexpr bool kUsesSharedMemory = true;
  // Halved for many inputs, to stay within the 48 KB of shared memory that every GPU grants.
  static constexpr int kThreadBytes = tuning::kTiledPacks * kPackBytes >>
                                      ceil_log2(ceil_div(Op::kInputs, 2));
  static constexpr int kPacks =
      std::clamp(kThreadBytes / (Width * Sig::kLargestSize), 1, tuning::kTiledElements);

  static constexpr int kPassBits = ceil_log2(kThreads * Width);  // The block moves 2^this at once.

  template <int K>
  using Stored = typename Sig::template Stored<K>;

  // What a thread keeps in registers across the barrier.
  struct State {
    Array<Pack, Op::kInputs> inputs[kPacks];
  };

  TiledOperand operand[Op::kOperands];
  TiledLayout layout;
  uint32_t blocks;
  Op op;

  Tiled(const Plan& plan, int y_dim, const Op& functor)
      : layout(plan, y_dim, ceil_log2(kThreads * kPacks * Width), kPassBits, operand),
        blocks(layout.blocks),
        op(functor) {}

  ADD2_FN void load(uint32_t block, uint32_t thread, char* shared, State& state) const {
    const Share by_x = share(layout.x, layout.y, block, thread);
    const Share by_y = share(layout.y, layout.x, block, thread);
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      const Share mine = operand[k].shared_offset < 0 ? by_x : by_y;
      const Cursor cursor = locate(operand[k], mine, block);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        Pack& pack = state.inputs[p][k - Op::kOutputs];
        pack = {};
        if (p < mine.packs)
          pack = Packed<Stored<k.value>, Width>::load(operand[k].data, cursor.at(p));
      }
    });
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      const uint32_t first = slot(by_y.across, by_y.along);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        // Rows a step apart are the same distance apart only if the step is whole packs.
        const uint32_t at = Width == 1 ? first + p * slot(by_y.step, 0)
                                       : slot(by_y.across + p * by_y.step, by_y.along);
        Packed<Stored<k.value>, Width>::store(shared + operand[k].shared_offset, at,
                                              state.inputs[p][k - Op::kOutputs]);
      }
    });
  }

  ADD2_FN void store(uint32_t block, uint32_t thread, const char* shared, State& state) const {
    const Share mine = share(layout.x, layout.y, block, thread);
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      const char* tile = shared + operand[k].shared_offset;
      const uint32_t first = slot(mine.along, mine.across);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        Pack pack{};
        ADD2_UNROLL
        for (int j = 0; j < Width; ++j) {
          pack.set(
              j, load_element<Stored<k.value>>(tile, first + (j << layout.y.bits) + p * mine.step));
        }
        state.inputs[p][k - Op::kOutputs] = pack;
      }
    });
    Cursor cursor[Op::kOutputs];
    ADD2_UNROLL
    for (int k = 0; k < Op::kOutputs; ++k) cursor[k] = locate(operand[k], mine, block);
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const auto outputs = apply<Sig, Width>(op, state.inputs[p]);
      static_for<0, Op::kOutputs>([&](auto k) {
        if (p < mine.packs)
          Packed<Stored<k.value>, Width>::store(operand[k].data, cursor[k].at(p), outputs[k]);
      });
    }
  }

 private:
  // A thread's part of a tile: pack p starts at (along, across + p * step).
  struct Share {
    uint32_t along, across, step;
    int packs;  // How many of them lie inside the tensor.
  };

  struct Cursor {
    uint32_t first, step;
    ADD2_FN int32_t at(int p) const { return first + p * step; }
  };

  static ADD2_FN Share share(const TileSide& along, const TileSide& across, uint32_t block,
                             uint32_t thread) {
    const uint32_t step_bits = kPassBits - along.bits;
    Share mine{thread * Width & ((1u << along.bits) - 1), thread * Width >> along.bits,
               1u << step_bits, 0};
    if (along.start.offset(block) + mine.along < along.extent) {
      const int32_t left = across.extent - across.start.offset(block) - mine.across;
      mine.packs = (left + int32_t(mine.step) - 1) >> step_bits;
    }
    return mine;
  }

  static ADD2_FN Cursor locate(const TiledOperand& target, const Share& mine, uint32_t block) {
    return {target.corner.offset(block) + mine.along * target.stride_along +
                mine.across * target.stride_across,
            mine.step * target.stride_across};
  }

  // Rows run along y. A pack of padding after every Width of them spreads a column over the banks.
  ADD2_FN uint32_t slot(uint32_t x, uint32_t y) const {
    return (x << layout.y.bits) + x / Width * Width + y;
  }
};

}  // namespace add2::cuda
