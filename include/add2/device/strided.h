// The strided route: broadcasts, slices and misaligned pointers. It walks the output in aligned
// packs, and each input follows in the widest way that it can.
#pragma once

#include "add2/device/dense.h"

namespace add2::cuda {

// A run is a stretch of the walk over which an operand's offset moves by its inner stride.
enum class Access : uint8_t {
  Aligned,  // Every pack lies in one run, at an aligned address: one instruction.
  Shifted,  // Most packs lie in one run, at any address: two aligned loads and a shift.
  Splat,    // Most packs are one element, repeated.
  Gather,   // Element by element. Shifted and Splat packs that cross a run do this too.
  None,     // A number.
};

struct StridedOperand {
  char* data;
  Access access;
  bool packs_cross_runs;
  int32_t last_shiftable;  // Past this offset, a shifted load would leave the operand's memory.
  IndexMap<kUsualRank - 1> map;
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
    if (block == span.blocks) return run_element(arithmetic, span.leftover(thread));
    const uint32_t start =
        span.head + chunk.offset(block) * uint32_t{kBlockElements} + thread * kWidth;
    if (start >= span.tail) return;
    // Packs out of range are moved to the last one, so that loads need no guard.
    Indices first;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p)
      first[p] = at_most(start + p * kThreads * kWidth, span.tail - kWidth);

    Array<Pack, kPacks> loaded[Sig::kOperands] = {};
    // Aligned loads first: nothing waits for them, so they are in flight during the others.
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].access != Access::Aligned) return;
      const auto offset = operand[k].map.offsets(first);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        loaded[k][p] = Packed<Stored<k.value>, kWidth>::load(operand[k].data, offset[p]);
      }
    });
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (operand[k].access == Access::Aligned || arithmetic.is_number(k)) return;
      loaded[k] = load_unaligned<k.value>(first);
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

  ADD2_FN void run_element(const Arithmetic<Sig>& arithmetic, uint32_t index) const {
    if (index >= span.numel) return;
    Array<Pack, Sig::kInputs> inputs{};
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (arithmetic.is_number(k)) return;
      inputs[k - Sig::kOutputs] =
          Packed<Stored<k.value>, 1>::load(operand[k].data, operand[k].map.offset(index));
    });
    const auto outputs = arithmetic.template apply<1>(inputs);
    static_for<0, Sig::kOutputs>([&](auto k) {
      Packed<Stored<k.value>, 1>::store(operand[k].data, operand[k].map.offset(index), outputs[k]);
    });
  }

  static ADD2_FN bool are_in_one_run(const StridedOperand& source, const Indices& first,
                                     const Array<int32_t, kPacks>& first_offset) {
    Indices last;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) last[p] = first[p] + kWidth - 1;
    const auto last_offset = source.map.offsets(last);
    bool all = true;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      all &= uint32_t(last_offset[p]) - first_offset[p] == (kWidth - 1) * source.map.stride;
    }
    return all;
  }

  template <int K>
  ADD2_FN Array<Pack, kPacks> load_unaligned(const Indices& first) const {
    using T = Stored<K>;
    using Memory = Packed<T, kWidth>;
    const StridedOperand& source = operand[K];
    Array<Pack, kPacks> packs{};

    if (!AnyAccess || source.access != Access::Gather) {
      const auto offset = source.map.offsets(first);
      const bool in_one_run =
          !AnyAccess || !source.packs_cross_runs || are_in_one_run(source, first, offset);
      if (!AnyAccess || (in_one_run && source.access == Access::Splat)) {
        ADD2_UNROLL
        for (int p = 0; p < kPacks; ++p) {
          packs[p] = Memory::splat(load_element<T>(source.data, offset[p]));
        }
        return packs;
      }
      bool shiftable = in_one_run;
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) shiftable &= offset[p] <= source.last_shiftable;
      if (shiftable) {
        ADD2_UNROLL
        for (int p = 0; p < kPacks; ++p) packs[p] = Memory::load_shifted(source.data, offset[p]);
        return packs;
      }
    }

    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      Array<uint32_t, kWidth> index;
      ADD2_UNROLL
      for (int j = 0; j < kWidth; ++j) index[j] = first[p] + j;
      const auto offset = source.map.offsets(index);
      ADD2_UNROLL
      for (int j = 0; j < kWidth; ++j) packs[p].set(j, load_element<T>(source.data, offset[j]));
    }
    return packs;
  }
};

}  // namespace add2::cuda
