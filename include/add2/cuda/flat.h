// The flat route: every operand dense and aligned. A thread loads all its packs, then stores.
#pragma once

#include "add2/cuda/index_map.h"
#include "add2/cuda/signature.h"
#include "add2/cuda/tuning.h"

namespace add2::cuda {

inline bool is_flat(const Plan& plan, int width) {
  for (int k = 0; k < plan.operands; ++k) {
    if (plan.dim[0].stride[k] != 1 || !is_aligned(plan, k, width)) return false;
  }
  return plan.rank == 1;
}

// Whether the call is too large for all its operands to stay in L2, but its output could.
inline bool crowds_cache(const Plan& plan) {
  return plan.bytes() >= tuning::kCrowdedBytes && plan.bytes(0) < tuning::kBackwardsBytes;
}

// One thread's packs of dense operands, a block's worth apart, from element `first` on. Those past
// `end` are moved to the last one, so that loads need no guard.
template <class Sig, int Width, int Packs = 1, int Threads = 0, bool Shifted = false, class Op>
ADD2_FN void process_dense(const Op& op, char* const* data, uint32_t first, uint32_t end,
                           bool evicts_inputs = false) {
  Array<Pack, Op::kInputs> inputs[Packs];
  ADD2_UNROLL
  for (int p = 0; p < Packs; ++p) {
    const uint32_t at = at_most(first + p * Threads * Width, end - Width);
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
      if constexpr (Shifted) {
        inputs[p][k - Op::kOutputs] = Memory::load_shifted(data[k], at);
      } else {
        inputs[p][k - Op::kOutputs] =
            evicts_inputs ? Memory::load_evicting(data[k], at) : Memory::load(data[k], at);
      }
    });
  }
  ADD2_UNROLL
  for (int p = 0; p < Packs; ++p) {
    const auto outputs = apply<Sig, Width>(op, inputs[p]);
    const uint32_t at = first + p * Threads * Width;
    static_for<0, Op::kOutputs>([&](auto k) {
      using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
      if (at < end) Memory::store(data[k], at, outputs[k]);
    });
  }
}

template <class Op, class Sig>
struct Flat {
  static constexpr int kWidth = Sig::kWidth;
  static constexpr bool kUsesSharedMemory = false;
  static constexpr int kMaxPacks = tuning::kMaxFlatPacks / (Op::kInputs > 2 ? 2 : 1);  // Registers.
  static constexpr int kPacks = std::clamp(tuning::kFlatElements / kWidth, 1, kMaxPacks);
  static constexpr int kThreads =
      std::max(tuning::kFlatBlockPacks / kPacks, tuning::kMinFlatThreads);
  static constexpr int kBlockElements = kThreads * kPacks * kWidth;

  char* data[Op::kOperands];
  uint32_t numel, blocks;
  bool evicts_inputs;
  Op op;

  Flat(const Plan& plan, const Op& functor)
      : numel(plan.numel),
        blocks(ceil_div(plan.numel, kBlockElements)),
        evicts_inputs(crowds_cache(plan)),
        op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) data[k] = plan.operand[k].data;
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    const uint32_t packed = numel / kWidth * kWidth;
    const uint32_t first = block * kBlockElements + thread * kWidth;
    if (first < packed) {
      process_dense<Sig, kWidth, kPacks, kThreads>(op, data, first, packed, evicts_inputs);
    }
    // What is left goes to the last threads, which often have no pack to wait for first.
    const uint32_t left = packed + kThreads - 1 - thread;
    if (block + 1 == blocks && left < numel) process_dense<Sig, 1>(op, data, left, numel);
  }
};

}  // namespace add2::cuda
