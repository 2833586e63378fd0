// The strided route: broadcasts, slices and misaligned pointers. It walks the output in aligned
// packs, and each input follows in the widest way that it can.
#pragma once

#include "add2/device/dense.h"
#include "add2/device/element.h"

namespace add2::cuda {

// A run is a stretch of the walk over which an operand's offset moves by its inner stride. A pack
// that crosses from one run into the next is joined from two parts.
enum class Access : uint8_t {
  Aligned,  // Every pack lies in one run, at an aligned address: one instruction.
  Shifted,  // Runs are long, and start at any address: two aligned loads and a shift.
  Splat,    // A run is one element, repeated.
  Gather,   // Element by element.
  None,     // A number.
};

struct StridedOperand {
  char* data;
  Access access;
  bool packs_cross_runs;
  uint32_t run_length;
  int32_t last_shiftable;  // Past this offset, a shifted load would leave the operand's memory.
  IndexMap<kUsualRank - 1> map;

  // From that index on. There must be several runs.
  ADD2_FN uint32_t left_in_run(uint32_t index) const {
    return (map.term[0].period.quotient(index) + 1) * run_length - index;
  }
};

template <int N>
struct StridedArguments {
  PackedSpan span;
  IndexMap<2> chunk;  // From the number of a block.
  StridedOperand operand[N];
};

// Without `AnyAccess` it is the broadcast route: every pack is aligned, or one repeated element.
// That is most calls, in a third of the time to compile.
template <class Sig, bool AnyAccess = true>
struct Strided : StridedArguments<Sig::kOperands> {
  using Signature = Sig;
  using Arguments = StridedArguments<Sig::kOperands>;
  using Arguments::chunk, Arguments::operand, Arguments::span;

  static constexpr int kThreads = strided_shape(Sig::operands()).threads;
  static constexpr int kPacks = strided_shape(Sig::operands()).steps;
  static constexpr int kWidth = Sig::kWidth, kBlockElements = kThreads * kPacks * kWidth;
  static constexpr bool kUsesSharedMemory = false;

  template <int K>
  using Stored = typename Sig::template Stored<K>;

  ADD2_FN void run(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread) const {
    if (block == span.blocks) {
      return process_element(arithmetic, operand, span.leftover(thread), span.numel);
    }
    const uint32_t start =
        span.head + chunk.offset(block) * uint32_t{kBlockElements} + thread * kWidth;
    if (start >= span.tail) return;
    // Packs out of range are moved to the last one, so that loads need no guard.
    Indices first;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p)
      first[p] = at_most(start + p * kThreads * kWidth, span.tail - kWidth);

    Array<Pack, kPacks> loaded[Sig::kOperands] = {};
    // Aligned loads come last, so that their registers are free while the other packs are put
    // together. On an H200 a mask on 49 x 49 windows then reaches 0.95 of the limit, and not 0.87.
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].access == Access::Aligned || arithmetic.is_number(k)) return;
      loaded[k] = load_unaligned<k.value>(first);
    });
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].access != Access::Aligned) return;
      const auto offset = operand[k].map.offsets(first);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        loaded[k][p] = Packed<Stored<k.value>, kWidth>::load(operand[k].data, offset[p]);
      }
    });

    Array<int32_t, kPacks> target[Sig::kOutputs];
    ADD2_UNROLL
    for (int k = 0; k < Sig::kOutputs; ++k) target[k] = operand[k].map.offsets(first);
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      Array<Pack, Sig::kInputs> inputs;
      ADD2_UNROLL
      for (int i = 0; i < Sig::kInputs; ++i) inputs[i] = loaded[Sig::kOutputs + i][p];
      const auto outputs = arithmetic.template apply<kWidth>(inputs);
      if (start + p * kThreads * kWidth >= span.tail) break;
      static_for<0, Sig::kOutputs>([&](auto k) {
        Packed<Stored<k.value>, kWidth>::store(operand[k].data, target[k][p], outputs[k]);
      });
    }
  }

 private:
  using Indices = Array<uint32_t, kPacks>;
  using Packs = Array<Pack, kPacks>;

  template <int K>
  ADD2_FN Packs load_unaligned(const Indices& first) const {
    using T = Stored<K>;
    const StridedOperand& source = operand[K];
    if constexpr (AnyAccess) {
      if (source.access == Access::Shifted) {
        const auto offset = source.map.offsets(first);
        bool shiftable = true;
        ADD2_UNROLL
        for (int p = 0; p < kPacks; ++p) shiftable &= offset[p] <= source.last_shiftable;
        if (shiftable) return shift<T>(source, first, offset);
      }
      if (source.access != Access::Splat) return gather<T>(source, first);
      if (source.packs_cross_runs) return splat_both_ends<T>(source, first);
    }
    const auto offset = source.map.offsets(first);
    Packs packs;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) packs[p] = splat<T>(source, offset[p]);
    return packs;
  }

  template <class T>
  static ADD2_FN Pack splat(const StridedOperand& source, int32_t offset) {
    return Packed<T, kWidth>::splat(load_element<T>(source.data, offset));
  }

  template <class T>
  static ADD2_FN Packs splat_both_ends(const StridedOperand& source, const Indices& first) {
    Array<uint32_t, 2 * kPacks> ends;
    ADD2_UNROLL
    for (int i = 0; i < 2 * kPacks; ++i) ends[i] = first[i / 2] + i % 2 * (kWidth - 1);
    const auto offset = source.map.offsets(ends);
    Packs packs;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const uint32_t count = at_most(source.left_in_run(first[p]), kWidth);
      packs[p] = Packed<T, kWidth>::joined(splat<T>(source, offset[2 * p]), count,
                                           splat<T>(source, offset[2 * p + 1]));
    }
    return packs;
  }

  template <class T>
  static ADD2_FN Packs shift(const StridedOperand& source, const Indices& first,
                             const Array<int32_t, kPacks>& offset) {
    using Memory = Packed<T, kWidth>;
    Packs packs;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) packs[p] = Memory::load_shifted(source.data, offset[p]);
    if (!source.packs_cross_runs) return packs;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const int32_t count = source.left_in_run(first[p]);
      if (count >= kWidth) continue;
      const int64_t start = source.map.offset(first[p] + count) - count;
      Pack rest{};
      ADD2_UNROLL
      for (int j = 1; j < kWidth; ++j) {
        if (j >= count) rest.set(j, load_element<T>(source.data + start * int64_t{sizeof(T)}, j));
      }
      packs[p] = Memory::joined(packs[p], count, rest);
    }
    return packs;
  }

  // A few elements of every pack at a time, so that memory is waited for once, and not once a pack.
  template <class T>
  static ADD2_FN Packs gather(const StridedOperand& source, const Indices& first) {
    constexpr int kEach = clamped(kGatheredOffsets / kPacks, 1, kWidth);
    Packs packs{};
    ADD2_UNROLL
    for (int start = 0; start < kWidth; start += kEach) {
      Array<uint32_t, kPacks * kEach> index;
      ADD2_UNROLL
      for (int i = 0; i < kPacks * kEach; ++i) index[i] = first[i / kEach] + start + i % kEach;
      const auto offset = source.map.offsets(index);
      ADD2_UNROLL
      for (int i = 0; i < kPacks * kEach; ++i) {
        packs[i / kEach].set(start + i % kEach, load_element<T>(source.data, offset[i]));
      }
    }
    return packs;
  }
};

}  // namespace add2::cuda
