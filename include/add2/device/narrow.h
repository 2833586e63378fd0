// The narrow route: a transposition with one short side, such as channels-last against contiguous
// with 3 channels or 7 x 7 pixels. A tile takes all of the short dimension and a stretch of the
// long one, so every operand moves in whole packs, whatever the short extent is.
#pragma once

#include "add2/device/index_map.h"
#include "add2/device/signature.h"

namespace add2::cuda {

template <int N>
struct NarrowArguments {
  uint32_t rows, row_packs;  // The short extent, and the long one in packs.
  uint32_t tile_bits;        // log2 of the packs in a row of a tile.
  Divisor by_rows;
  IndexMap<1> first_pack;  // In the row, from the number of a tile.
  // Each operand is either planar, with a row of the long dimension for each step of the short one,
  // or interleaved: then its part of a tile is one stretch of memory.
  struct {
    char* data;
    bool interleaved;
    int32_t row_stride;               // If planar.
    int32_t shared_offset;            // In bytes; negative if it is laid out as the output is.
    IndexMap<kUsualRank - 2> corner;  // From the number of a tile.
  } operand[N];
};

template <class Sig>
struct Narrow : NarrowArguments<Sig::kOperands> {
  using Signature = Sig;
  using Arguments = NarrowArguments<Sig::kOperands>;
  using Arguments::by_rows, Arguments::first_pack, Arguments::operand, Arguments::row_packs,
      Arguments::rows, Arguments::tile_bits;

  static constexpr int kWidth = Sig::kWidth, kThreads = tile_shape(Sig::operands(), kWidth).threads;
  static constexpr int kPacks = tile_shape(Sig::operands(), kWidth).steps;
  static constexpr bool kUsesSharedMemory = true;

  template <int K>
  using Stored = typename Sig::template Stored<K>;

  struct State {
    uint32_t block, thread;
    Array<Pack, Sig::kInputs> inputs[kPacks];
  };

  ADD2_FN void load(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread,
                    char* shared, State& state) const {
    state.block = block, state.thread = thread;
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (arithmetic.is_number(k)) return;
      const char* corner = locate<k.value>(block);
      const Places places = find(k, state);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        state.inputs[p][k - Sig::kOutputs] =
            Packed<Stored<k.value>, kWidth>::load(corner, places.inside[p] ? places.offset[p] : 0);
      }
    });
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].shared_offset < 0) return;
      using T = Stored<k.value>;
      char* tile = shared + operand[k].shared_offset;
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        const uint32_t number = thread + p * kThreads;
        const Pack& pack = state.inputs[p][k - Sig::kOutputs];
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

  ADD2_FN void store(const Arithmetic<Sig>& arithmetic, const char* shared, State& state) const {
    char* corner[Sig::kOutputs];
    Places places[Sig::kOutputs];
    static_for<0, Sig::kOutputs>([&](auto k) {
      corner[k] = locate<k.value>(state.block);
      places[k] = find(k, state);
    });
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (!places[0].inside[p]) continue;
      static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
        if (operand[k].shared_offset < 0) return;
        state.inputs[p][k - Sig::kOutputs] =
            read_staged<k.value>(shared, state.thread + p * kThreads);
      });
      const auto outputs = arithmetic.template apply<kWidth>(state.inputs[p]);
      static_for<0, Sig::kOutputs>([&](auto k) {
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
