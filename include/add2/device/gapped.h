// The gapped route: an output with gaps, whose rows start anywhere. Each row is walked in packs
// that are aligned in memory, so its first and last may be partial; inputs are shifted to match.
#pragma once

#include "add2/device/index_map.h"
#include "add2/device/signature.h"

namespace add2::cuda {

template <int N>
struct GappedArguments {
  uint32_t length;            // Of a row.
  uint32_t row_packs, packs;  // The most that a row can touch, and those of all rows.
  Divisor by_row_packs;
  struct {
    char* data;
    bool repeats;  // One element stands for the whole row.
    int32_t last;  // The greatest offset of an element.
    IndexMap<kUsualRank - 2> row;
  } operand[N];
};

template <class Sig>
struct Gapped : GappedArguments<Sig::kOperands> {
  using Signature = Sig;
  static constexpr int kThreads = gapped_shape(Sig::operands()).threads, kWidth = Sig::kWidth;
  static constexpr int kPacks = gapped_shape(Sig::operands()).steps;
  static constexpr bool kUsesSharedMemory = false;

  ADD2_FN void run(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread) const {
    using Out = typename Sig::template Stored<0>;
    const uint32_t first = block * kThreads * kPacks + thread;
    Array<uint32_t, kPacks> row;
    Array<int32_t, kPacks> column;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const uint32_t pack = at_most(first + p * kThreads, this->packs - 1);
      row[p] = this->by_row_packs.quotient(pack);
      column[p] = (pack - row[p] * this->row_packs) * kWidth;
    }
    char* const out = this->operand[0].data;
    const auto target = this->operand[0].row.offsets(row);
    const uint32_t skew = reinterpret_cast<uintptr_t>(out) / sizeof(Out);
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) column[p] -= (skew + target[p]) % kWidth;

    Array<Pack, Sig::kInputs> inputs[kPacks] = {};
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (arithmetic.is_number(k)) return;
      const auto packs = load<k.value>(row, column);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) inputs[p][k - Sig::kOutputs] = packs[p];
    });

    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (first + p * kThreads >= this->packs) break;
      const Pack result = arithmetic.template apply<kWidth>(inputs[p])[0];
      Packed<Out, kWidth>::store_in_row(out, target[p] + column[p], result, column[p],
                                        this->length);
    }
  }

 private:
  // A partial pack is read whole, and so takes in elements around its row.
  template <int K>
  ADD2_FN Array<Pack, kPacks> load(const Array<uint32_t, kPacks>& row,
                                   const Array<int32_t, kPacks>& column) const {
    using T = typename Sig::template Stored<K>;
    const auto& source = this->operand[K];
    auto offset = source.row.offsets(row);
    bool shiftable = !source.repeats;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      if (!source.repeats) offset[p] += column[p];
      shiftable &= offset[p] >= 0 && offset[p] + 2 * kWidth <= source.last;
    }
    Array<Pack, kPacks> packs{};
    if (shiftable) {
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        packs[p] = Packed<T, kWidth>::load_shifted(source.data, offset[p]);
      }
      return packs;
    }
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      packs[p] =
          Packed<T, kWidth>::load_within(source.data, offset[p], !source.repeats, source.last);
    }
    return packs;
  }
};

}  // namespace add2::cuda
