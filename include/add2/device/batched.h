// The batched route: many dense calls in one launch. Their table is the kernel's argument, so
// nothing is copied to the device and a CUDA graph can hold it.
#pragma once

#include "add2/device/dense.h"

namespace add2::cuda {

// These keep a kernel's arguments within 4 KB. Past that, a launch takes some 40 us of the host's
// time.
constexpr int kMaxBatchCalls = 160, kMaxBatchAddresses = 320;

// A call's blocks start this many elements before its first, which aligns the output's packs.
ADD2_FN int batch_skew(const char* output, int size_bits, int width) {
  return reinterpret_cast<uintptr_t>(output) >> size_bits & (width - 1);
}

template <int N>
struct BatchedArguments {
  uint32_t calls, columns;
  uint32_t first_block[kMaxBatchCalls], numel[kMaxBatchCalls];
  char* data[kMaxBatchAddresses];  // A row for each call.
  uint8_t column[N];  // An operand that is updated in place has one for both its roles.
};

template <class Sig>
struct Batched : BatchedArguments<Sig::kOperands> {
  using Signature = Sig;
  static constexpr int kThreads = batched_shape().threads, kPacks = batched_shape().steps;
  static constexpr int kWidth = Sig::kWidth, kBlockElements = kThreads * kPacks * kWidth;
  static constexpr int kSizeBits = ceil_log2(sizeof(typename Sig::template Stored<0>));
  static constexpr bool kUsesSharedMemory = false;

  ADD2_FN void run(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread) const {
    uint32_t call = 0;
    for (uint32_t past = this->calls; past - call > 1;) {
      const uint32_t middle = (call + past) / 2;
      (this->first_block[middle] <= block ? call : past) = middle;
    }
    char* data[Sig::kOperands];
    static_for<0, Sig::kOperands>(
        [&](auto k) { data[k] = this->data[call * this->columns + this->column[k]]; });
    const int32_t numel = this->numel[call];
    const int32_t start =
        (block - this->first_block[call]) * kBlockElements - batch_skew(data[0], kSizeBits, kWidth);

    bool inputs_aligned = true, outputs_aligned = true;
    static_for<1, Sig::kOperands>([&](auto k) {
      constexpr int64_t kSize = sizeof(typename Sig::template Stored<k.value>);
      (k < Sig::kOutputs ? outputs_aligned : inputs_aligned) &=
          (reinterpret_cast<uintptr_t>(data[k]) + start * kSize) % (kWidth * kSize) == 0;
    });
    // A shifted load reads up to a pack further.
    const int32_t end = start + kBlockElements + (inputs_aligned ? 0 : kWidth);
    const uint32_t first = start + thread * kWidth;
    if (start < 0 || end > numel || !outputs_aligned) {
      constexpr int kSteps = kPacks * (kWidth < 4 ? kWidth : 4);
      ADD2_NO_UNROLL
      for (int done = 0; done < kBlockElements; done += kSteps * kThreads) {
        process_dense<1, kSteps, kThreads>(arithmetic, data, start + done + thread, numel,
                                           LoadAligned{});
      }
    } else if (inputs_aligned) {
      process_dense<kWidth, kPacks, kThreads>(arithmetic, data, first, numel, LoadAligned{});
    } else if constexpr (kWidth > 1) {
      process_dense<kWidth, kPacks, kThreads>(arithmetic, data, first, numel, LoadShifted{});
    }
  }
};

}  // namespace add2::cuda
