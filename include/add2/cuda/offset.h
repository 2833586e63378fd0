// The offset route: dense operands that start anywhere. Packs are aligned to the output, and each
// input is shifted to match. The strided route can do this too, but not fast enough for tensors
// that are in the cache.
#pragma once

#include "add2/cuda/strided_layout.h"

namespace add2::cuda {

inline bool suits_offset(const Plan& plan, int width) {
  for (int k = 0; k < plan.operands; ++k) {
    if (plan.dim[0].stride[k] != 1) return false;
    if (k < plan.outputs && !is_aligned(plan, k, width, head_elements(plan, width))) return false;
  }
  return plan.rank == 1 && plan.numel >= 3 * width;
}

template <class Op, class Sig>
struct Offset {
  static constexpr int kThreads = tuning::kOffsetThreads, kPacks = tuning::kOffsetPacks;
  static constexpr int kWidth = Sig::kWidth, kBlockElements = kThreads * kPacks * kWidth;
  static constexpr bool kUsesSharedMemory = false;

  char* data[Op::kOperands];
  PackedSpan span;
  uint32_t blocks;
  Op op;

  Offset(const Plan& plan, const Op& functor)
      : span(plan, kWidth),
        blocks(ceil_div(span.tail - span.head, kBlockElements) + 1),
        op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) data[k] = plan.operand[k].data;
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    if (block + 1 < blocks) {
      process<kWidth, kPacks>(span.head + block * kBlockElements + thread * kWidth, span.tail);
    } else {
      process<1, 1>(span.leftover(thread), span.numel);
    }
  }

 private:
  template <int Width, int Packs>
  ADD2_FN void process(uint32_t first, uint32_t end) const {
    Array<Pack, Op::kInputs> inputs[Packs];
    ADD2_UNROLL
    for (int p = 0; p < Packs; ++p) {
      const uint32_t at = at_most(first + p * kThreads * Width, end - Width);
      static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
        using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
        if constexpr (Width == 1) {
          inputs[p][k - Op::kOutputs] = Memory::load(data[k], at);
        } else {
          inputs[p][k - Op::kOutputs] = Memory::load_shifted(data[k], at);
        }
      });
    }
    ADD2_UNROLL
    for (int p = 0; p < Packs; ++p) {
      const auto outputs = apply<Sig, Width>(op, inputs[p]);
      const uint32_t at = first + p * kThreads * Width;
      static_for<0, Op::kOutputs>([&](auto k) {
        using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
        if (at < end) Memory::store(data[k], at, outputs[k]);
      });
    }
  }
};

}  // namespace add2::cuda
