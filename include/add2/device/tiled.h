// The tiled route: some input's fastest dimension is not the output's. A block reads a tile of each
// input along that input's own fastest dimension, and transposes it through shared memory.
#pragma once

#include "add2/device/index_map.h"
#include "add2/device/signature.h"

namespace add2::cuda {

constexpr int kSideRank = 3;  // The most dimensions that make up a side of a tile.

struct TileSide {
  uint32_t extent;    // Of all its dimensions together.
  uint32_t bits;      // log2 of the tile's length.
  IndexMap<2> start;  // From the number of a tile.
};

// Side x runs through the output's fastest dimensions, side y through a transposed input's.
struct TileLayout {
  TileSide x, y;
  IndexMap<2> rest;  // From the number of a tile.
};

template <int N>
struct TiledArguments {
  TileLayout layout;
  struct {
    char* data;
    int32_t shared_offset;                  // In bytes; negative unless staged.
    IndexMap<kSideRank - 1> along, across;  // The side that it is accessed by, and the other.
    IndexMap<kUsualRank - 3> rest;
  } operand[N];
};

// Width is the signature's where every operand allows packs, and 1 for odd extents and strides.
template <class Sig, int Width>
struct Tiled : TiledArguments<Sig::kOperands> {
  using Signature = Sig;
  using Arguments = TiledArguments<Sig::kOperands>;
  using Arguments::layout, Arguments::operand;

  static constexpr int kThreads = tile_shape(Sig::operands(), Width).threads;
  static constexpr int kPacks = tile_shape(Sig::operands(), Width).steps;
  static constexpr bool kUsesSharedMemory = true;
  static constexpr int kPassBits = ceil_log2(kThreads * Width);  // The block moves 2^this at once.

  template <int K>
  using Stored = typename Sig::template Stored<K>;

  // A thread's part of a tile: pack p starts at (along, across + p * step).
  struct Share {
    uint32_t along, across, step;
    uint32_t along_start, across_start;  // Where the tile lies.
    uint32_t along_extent, across_extent;
  };

  // What a thread keeps in registers across the barrier.
  struct State {
    Share by_x;
    uint32_t rest;
    Array<Pack, Sig::kInputs> inputs[kPacks];
  };

  ADD2_FN void load(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread,
                    char* shared, State& state) const {
    const uint32_t x = layout.x.start.offset(block), y = layout.y.start.offset(block);
    const Share by_y = share(layout.y, y, layout.x, x, thread);
    state.by_x = share(layout.x, x, layout.y, y, thread);
    state.rest = layout.rest.offset(block);
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (arithmetic.is_number(k)) return;
      const Share mine = operand[k].shared_offset < 0 ? state.by_x : by_y;
      const char* base = locate<k.value>(mine, state.rest);
      ADD2_UNROLL
      for (int first = 0; first < kPacks; first += kBatch) {
        const auto offset = operand[k].across.offsets(rows(mine, first));
        ADD2_UNROLL
        for (int p = 0; p < kBatch; ++p) {
          state.inputs[first + p][k - Sig::kOutputs] =
              Packed<Stored<k.value>, Width>::load(base, offset[p]);
        }
      }
    });
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      const uint32_t first = slot(by_y.across, by_y.along);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        // Rows a step apart are the same distance apart only if the step is whole packs.
        const uint32_t at = Width == 1 ? first + p * slot(by_y.step, 0)
                                       : slot(by_y.across + p * by_y.step, by_y.along);
        Packed<Stored<k.value>, Width>::store(shared + operand[k].shared_offset, at,
                                              state.inputs[p][k - Sig::kOutputs]);
      }
    });
  }

  ADD2_FN void store(const Arithmetic<Sig>& arithmetic, const char* shared, State& state) const {
    const Share& mine = state.by_x;
    if (mine.along_start + mine.along >= mine.along_extent) return;
    char* base[Sig::kOutputs];
    static_for<0, Sig::kOutputs>([&](auto k) { base[k] = locate<k.value>(mine, state.rest); });
    const int32_t left = mine.across_extent - mine.across_start - mine.across;
    ADD2_UNROLL
    for (int first = 0; first < kPacks; first += kBatch) {
      static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
        if (operand[k].shared_offset < 0) return;
        ADD2_UNROLL
        for (int p = first; p < first + kBatch; ++p) {
          state.inputs[p][k - Sig::kOutputs] = read_column<k.value>(shared, mine, p);
        }
      });
      Array<int32_t, kBatch> offset[Sig::kOutputs];
      ADD2_UNROLL
      for (int k = 0; k < Sig::kOutputs; ++k)
        offset[k] = operand[k].across.offsets(rows(mine, first));
      ADD2_UNROLL
      for (int p = 0; p < kBatch; ++p) {
        const auto outputs = arithmetic.template apply<Width>(state.inputs[first + p]);
        static_for<0, Sig::kOutputs>([&](auto k) {
          if (int32_t((first + p) * mine.step) >= left) return;
          Packed<Stored<k.value>, Width>::store(base[k], offset[k][p], outputs[k]);
        });
      }
    }
  }

 private:
  // Offsets are worked out a few at a time: all at once, they would take half of the registers.
  static constexpr int kBatch = clamped(kPacks, 1, kTileOffsets);

  static ADD2_FN Share share(const TileSide& along, uint32_t along_start, const TileSide& across,
                             uint32_t across_start, uint32_t thread) {
    return {thread * Width & ((1u << along.bits) - 1),
            thread * Width >> along.bits,
            1u << (kPassBits - along.bits),
            along_start,
            across_start,
            along.extent,
            across.extent};
  }

  // Here and in rows(), packs outside the tensor are moved to its edge, so loads need no guard.
  template <int K>
  ADD2_FN char* locate(const Share& mine, uint32_t rest) const {
    const uint32_t along = at_most(mine.along_start + mine.along, mine.along_extent - Width);
    const int64_t offset = operand[K].rest.offset(rest) + operand[K].along.offset(along);
    return in_register(operand[K].data + offset * int64_t{sizeof(Stored<K>)});
  }

  static ADD2_FN Array<uint32_t, kBatch> rows(const Share& mine, int first) {
    Array<uint32_t, kBatch> across;
    ADD2_UNROLL
    for (int p = 0; p < kBatch; ++p) {
      across[p] = at_most(mine.across_start + mine.across + (first + p) * mine.step,
                          mine.across_extent - 1);
    }
    return across;
  }

  template <int K>
  ADD2_FN Pack read_column(const char* shared, const Share& mine, int p) const {
    const uint32_t first = slot(mine.along, mine.across) + p * mine.step;
    Pack pack{};
    ADD2_UNROLL
    for (int j = 0; j < Width; ++j) {
      const uint32_t at = first + (j << layout.y.bits);
      pack.set(j, load_element<Stored<K>>(shared + operand[K].shared_offset, at));
    }
    return pack;
  }

  // Rows run along y. A pack of padding after every Width of them spreads a column over the banks.
  ADD2_FN uint32_t slot(uint32_t x, uint32_t y) const {
    return (x << layout.y.bits) + x / Width * Width + y;
  }
};

}  // namespace add2::cuda
