// The strided route: broadcasts, slices, misaligned pointers and constants. It walks the output in
// packs, and each input follows in the way that strided_layout.h chose for it.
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

  StridedOperand operand[Op::kOperands];
  StridedLayout layout;
  uint32_t blocks;
  Value constant[Op::kOperands];
  Op op;

  Strided(const Plan& plan, const Op& functor)
      : layout(plan, kWidth, kBlockElements, operand), blocks(layout.blocks), op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) {
      if (plan.operand[k].is_constant()) constant[k] = plan.operand[k].constant.as<Value>();
    }
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    const Walk walk = start_walk(block, thread);
    Array<Pack, Op::kInputs> inputs[kPacks];
    // Aligned loads first: nothing waits for them, so they are in flight during the others.
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (walk.by_element || operand[k].access != Access::Aligned) return;
      const auto offset = operand[k].map.offsets(walk.first);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        inputs[p][k - Op::kOutputs] =
            Packed<Stored<k.value>, kWidth>::load(operand[k].data, offset[p]);
      }
    });
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if (!walk.by_element && operand[k].access == Access::Aligned) return;
      const auto packs = load_unaligned<k.value>(walk);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) inputs[p][k - Op::kOutputs] = packs[p];
    });

    Array<Pack, Op::kOutputs> outputs[kPacks];
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      outputs[p] = apply<Sig, kWidth>(op, inputs[p], [&](int k, Value loaded) {
        // A 16-bit pack cannot carry a constant at the precision that it is due.
        const bool replace =
            is_float16<typename Sig::Common> && operand[k].access == Access::Constant;
        return replace ? constant[k] : loaded;
      });
    }
    static_for<0, Op::kOutputs>([&](auto k) { store<k.value>(walk, outputs); });
  }

 private:
  // The linear indices of a thread: pack p holds first[p] + j * step.
  struct Walk {
    Array<uint32_t, kPacks> first;
    bool by_element;

    ADD2_FN uint32_t index(int p, int j) const {
      return first[p] + j * (by_element ? kThreads : 1);
    }
  };

  ADD2_FN Walk start_walk(uint32_t block, uint32_t thread) const {
    // Before element 0 the index wraps, and so is out of range too.
    const uint32_t start =
        layout.block_order.offset(block) * uint32_t{kBlockElements} - layout.skew;
    const bool is_edge = start >= layout.numel || start + kBlockElements > layout.numel;
    Walk walk;
    walk.by_element = is_edge || layout.interleaved;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      walk.first[p] = start + p * kThreads * kWidth + thread * (walk.by_element ? 1 : kWidth);
    }
    return walk;
  }

  // Indices out of range are moved to the last element, so that loads need no guard.
  ADD2_FN Array<int32_t, kWidth> element_offsets(int k, const Walk& walk, int p) const {
    Array<uint32_t, kWidth> index;
    ADD2_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      index[j] = walk.index(p, j) < layout.numel - 1 ? walk.index(p, j) : layout.numel - 1;
    }
    return operand[k].map.offsets(index);
  }

  template <int K>
  ADD2_FN Array<Pack, kPacks> load_unaligned(const Walk& walk) const {
    using T = Stored<K>;
    using Memory = Packed<T, kWidth>;
    const StridedOperand& source = operand[K];
    Array<Pack, kPacks> packs{};

    if (source.access == Access::Constant) {
      if constexpr (std::is_same_v<T, typename Sig::Common> && !is_float16<T>) {
        ADD2_UNROLL
        for (int p = 0; p < kPacks; ++p) packs[p] = Memory::splat(cast<T>(constant[K]));
      }
      return packs;
    }

    if (kWidth > 1 && !walk.by_element && source.access != Access::Gather) {
      Array<uint32_t, 2 * kPacks> ends;
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p)
        ends[p] = walk.first[p], ends[kPacks + p] = ends[p] + kWidth - 1;
      const auto offset = source.map.offsets(ends);
      bool in_one_run = true, shiftable = true;
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p) {
        in_one_run &= uint32_t(offset[kPacks + p]) - offset[p] == (kWidth - 1) * source.map.stride;
        shiftable &= offset[p] >= kWidth && offset[p] <= source.last_shiftable;
      }
      if (in_one_run && source.access == Access::Splat) {
        ADD2_UNROLL
        for (int p = 0; p < kPacks; ++p)
          packs[p] = Memory::splat(load_element<T>(source.data, offset[p]));
        return packs;
      }
      if (in_one_run && shiftable) {
        ADD2_UNROLL
        for (int p = 0; p < kPacks; ++p) packs[p] = Memory::load_shifted(source.data, offset[p]);
        return packs;
      }
    }

    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const auto offset = element_offsets(K, walk, p);
      ADD2_UNROLL
      for (int j = 0; j < kWidth; ++j) packs[p].set(j, load_element<T>(source.data, offset[j]));
    }
    return packs;
  }

  template <int K>
  ADD2_FN void store(const Walk& walk, const Array<Pack, Op::kOutputs> (&outputs)[kPacks]) const {
    using T = Stored<K>;
    if (!walk.by_element) {
      const auto offset = operand[K].map.offsets(walk.first);
      ADD2_UNROLL
      for (int p = 0; p < kPacks; ++p)
        Packed<T, kWidth>::store(operand[K].data, offset[p], outputs[p][K]);
      return;
    }
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      const auto offset = element_offsets(K, walk, p);
      ADD2_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        if (walk.index(p, j) >= layout.numel) continue;
        store_element(operand[K].data, offset[j], outputs[p][K].template get<T>(j));
      }
    }
  }
};

}  // namespace add2::cuda
