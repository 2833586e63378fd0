// The strided route: broadcasts, slices, misaligned pointers and constants. It walks the output in
// aligned packs, and each input follows in the way that strided_layout.h chose for it.
#pragma once

#include "add2/cuda/strided_layout.h"

namespace add2::cuda {

template <class Op, class Sig>
struct Strided {
  static constexpr int kThreads = tuning::kStridedThreads, kPacks = tuning::kStridedPacks;
  static constexpr int kWidth = Sig::kWidth, kBlockElements = kThreads * kPacks * kWidth;
  static constexpr bool kUsesSharedMemory = false;

  using Value = Compute<typename Sig::Common>;
  template <int K>
  using Stored = typename Sig::template Stored<K>;

  PackedSpan span;
  BlockOrder order;
  uint32_t blocks;
  StridedOperand operand[Op::kOperands];
  Value constant[Op::kOperands];
  Op op;

  Strided(const Plan& plan, const Op& functor)
      : span(plan, kWidth),
        order(plan, span.tail - span.head, kBlockElements),
        blocks(order.blocks + 1),
        op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) {
      operand[k].assign(plan, k, kWidth);
      constant[k] = plan.operand[k].is_constant() ? plan.operand[k].constant.as<Value>() : Value{};
    }
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    if (block == order.blocks) return run_element(span.leftover(thread));
    const uint32_t start =
        span.head + order.chunk.offset(block) * uint32_t{kBlockElements} + thread * kWidth;
    if (start >= span.tail) return;
    // Packs out of range are moved to the last one, so that loads need no guard.
    Indices first;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p)
      first[p] = at_most(start + p * kThreads * kWidth, span.tail - kWidth);

    Array<Pack, kPacks> loaded[Op::kOperands] = {};
    // Aligned loads first: nothing waits for them, so they are in flight during the others.
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (operand[k].access != Access::Aligned) return;
      const auto offset = operand[k].map.offsets(first);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        loaded[k][p] = Packed<Stored<k.value>, kWidth>::load(operand[k].data, offset[p]);
      }
    });
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (operand[k].access != Access::Aligned) loaded[k] = load_unaligned<k.value>(first);
    });

    Array<int32_t, kPacks> target[Op::kOutputs];
    ADD2_UNROLL
    for (int k = 0; k < Op::kOutputs; ++k) target[k] = operand[k].map.offsets(first);
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      Array<Pack, Op::kInputs> inputs;
      ADD2_UNROLL
      for (int i = 0; i < Op::kInputs; ++i) inputs[i] = loaded[Op::kOutputs + i][p];
      const auto outputs = compute<kWidth>(inputs);
      if (start + p * kThreads * kWidth >= span.tail) break;
      static_for<0, Op::kOutputs>([&](auto k) {
        Packed<Stored<k.value>, kWidth>::store(operand[k].data, target[k][p], outputs[k]);
      });
    }
  }

 private:
  using Indices = Array<uint32_t, kPacks>;

  // A 16-bit pack cannot carry a constant at the precision that it is due, so compute() puts it in.
  static constexpr bool kPacksHoldConstants = !is_float16<typename Sig::Common>;

  template <int K>
  ADD2_FN Pack constant_pack() const {
    if constexpr (kPacksHoldConstants && std::is_same_v<Stored<K>, typename Sig::Common>) {
      return Packed<Stored<K>, kWidth>::splat(cast<Stored<K>>(constant[K]));
    }
    return {};
  }

  template <int Width>
  ADD2_FN Array<Pack, Op::kOutputs> compute(const Array<Pack, Op::kInputs>& inputs) const {
    return apply<Sig, Width>(op, inputs, [&](int k, Value loaded) {
      return !kPacksHoldConstants && operand[k].access == Access::Constant ? constant[k] : loaded;
    });
  }

  ADD2_FN void run_element(uint32_t index) const {
    if (index >= span.numel) return;
    Array<Pack, Op::kInputs> inputs;
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      const StridedOperand& source = operand[k];
      inputs[k - Op::kOutputs] =
          source.access == Access::Constant
              ? constant_pack<k.value>()
              : Packed<Stored<k.value>, 1>::load(source.data, source.map.offset(index));
    });
    const auto outputs = compute<1>(inputs);
    static_for<0, Op::kOutputs>([&](auto k) {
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

    if (source.access == Access::Constant) {
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) packs[p] = constant_pack<K>();
      return packs;
    }

    if (source.access != Access::Gather) {
      const auto offset = source.map.offsets(first);
      const bool in_one_run = !source.packs_cross_runs || are_in_one_run(source, first, offset);
      if (in_one_run && source.access == Access::Splat) {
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
