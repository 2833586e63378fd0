// The offset route: dense operands that start anywhere. Packs are aligned to the output, and each
// input is shifted to match. The strided route can do this too, but not fast enough for tensors
// that are in the cache.
#pragma once

#include "add2/cuda/flat.h"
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
      const uint32_t first = span.head + block * kBlockElements + thread * kWidth;
      process_dense<Sig, kWidth, kPacks, kThreads, /*Shifted=*/true>(op, data, first, span.tail);
    } else {
      process_dense<Sig, 1>(op, data, span.leftover(thread), span.numel);
    }
  }
};

}  // namespace add2::cuda
