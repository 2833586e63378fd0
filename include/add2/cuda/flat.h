// The flat route: every operand dense and aligned. A thread loads a pack of each and stores one.
#pragma once

#include "add2/cuda/signature.h"
#include "add2/cuda/tuning.h"

namespace add2::cuda {

inline bool is_flat(const Plan& plan, int width) {
  for (int k = 0; k < plan.operands; ++k) {
    if (plan.dim[0].stride[k] != 1 || !is_aligned(plan, k, width)) return false;
  }
  return plan.rank == 1;
}

template <class Op, class Sig>
struct Flat {
  static constexpr int kWidth = Sig::kWidth;
  static constexpr bool kUsesSharedMemory = false;
  static constexpr int kThreads = Op::kInputs == 1 ? tuning::kUnaryThreads : tuning::kFlatThreads;
  static constexpr int kPacks = Op::kInputs == 1 ? tuning::kUnaryPacks : tuning::kFlatPacks;
  static constexpr int kBlockElements = kThreads * kPacks * kWidth;

  char* data[Op::kOperands];
  uint32_t numel, blocks;
  Op op;

  Flat(const Plan& plan, const Op& functor)
      : numel(plan.numel), blocks(ceil_div(plan.numel, kBlockElements)), op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) data[k] = plan.operand[k].data;
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    const uint32_t start = block * kBlockElements;
    if (start + kBlockElements <= numel) {
      process<kWidth, kPacks>(start + thread * kWidth);
    } else {
      // The last block: whole packs while they fit. The elements that are left go to the last
      // threads, which mostly have no pack, so that a small call waits for memory once.
      const uint32_t packed = numel / kWidth * kWidth;
      ADD2_NO_UNROLL
      for (uint32_t i = start + thread * kWidth; i < packed; i += kThreads * kWidth) {
        process<kWidth, 1>(i);
      }
      if (const uint32_t i = packed + kThreads - 1 - thread; i < numel) process<1, 1>(i);
    }
  }

 private:
  template <int Width, int Packs>
  ADD2_FN void process(uint32_t first) const {
    Array<Pack, Op::kInputs> inputs[Packs];
    ADD2_UNROLL
    for (int p = 0; p < Packs; ++p) {
      static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
        using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
        inputs[p][k - Op::kOutputs] = Memory::load(data[k], first + p * kThreads * Width);
      });
    }
    ADD2_UNROLL
    for (int p = 0; p < Packs; ++p) {
      const auto outputs = apply<Sig, Width>(op, inputs[p]);
      static_for<0, Op::kOutputs>([&](auto k) {
        using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
        Memory::store(data[k], first + p * kThreads * Width, outputs[k]);
      });
    }
  }
};

}  // namespace add2::cuda
