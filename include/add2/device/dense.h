// The routes for dense operands. In each, a thread loads all its packs, and then stores.
#pragma once

#include "add2/device/index_map.h"
#include "add2/device/signature.h"

namespace add2::cuda {

// One thread's packs of dense operands, `Threads` packs apart, from element `first` on. Those past
// `end` are moved to the last one, so that loads need no guard. `load` fetches a pack.
template <int Width, int Packs = 1, int Threads = 0, class Sig, class Load>
ADD2_FN void process_dense(const Arithmetic<Sig>& arithmetic, char* const* data, uint32_t first,
                           uint32_t end, const Load& load) {
  Array<Pack, Sig::kInputs> inputs[Packs] = {};
  ADD2_UNROLL
  for (int p = 0; p < Packs; ++p) {
    const uint32_t at = at_most(first + p * Threads * Width, end - Width);
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
      if (!arithmetic.is_number(k)) inputs[p][k - Sig::kOutputs] = load(Memory{}, data[k], at);
    });
  }
  ADD2_UNROLL
  for (int p = 0; p < Packs; ++p) {
    const auto outputs = arithmetic.template apply<Width>(inputs[p]);
    const uint32_t at = first + p * Threads * Width;
    static_for<0, Sig::kOutputs>([&](auto k) {
      using Memory = Packed<typename Sig::template Stored<k.value>, Width>;
      if (at < end) Memory::store(data[k], at, outputs[k]);
    });
  }
}

struct LoadAligned {
  bool evicts = false;

  template <class Memory>
  ADD2_FN Pack operator()(Memory, const char* data, int32_t index) const {
    return evicts ? Memory::load_evicting(data, index) : Memory::load(data, index);
  }
};

struct LoadShifted {
  template <class Memory>
  ADD2_FN Pack operator()(Memory, const char* data, int32_t index) const {
    return Memory::load_shifted(data, index);
  }
};

template <int N>
struct FlatArguments {
  uint32_t numel, blocks;
  bool evicts_inputs;
  char* data[N];
};

// Every operand is aligned.
template <class Sig>
struct Flat : FlatArguments<Sig::kOperands> {
  using Signature = Sig;
  static constexpr int kThreads = flat_shape(Sig::operands()).threads, kWidth = Sig::kWidth;
  static constexpr int kPacks = flat_shape(Sig::operands()).steps;
  static constexpr bool kUsesSharedMemory = false;

  ADD2_FN void run(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread) const {
    const uint32_t packed = this->numel / kWidth * kWidth;
    const uint32_t first = (block * kThreads * kPacks + thread) * kWidth;
    if (first < packed) {
      process_dense<kWidth, kPacks, kThreads>(arithmetic, this->data, first, packed,
                                              LoadAligned{this->evicts_inputs});
    }
    // What is left goes to the last threads, which often have no pack to wait for first.
    const uint32_t left = packed + kThreads - 1 - thread;
    if (block + 1 == this->blocks && left < this->numel) {
      process_dense<1>(arithmetic, this->data, left, this->numel, LoadAligned{});
    }
  }
};

// Packs cover [head, tail). One more block takes the few elements outside, a thread each. They
// include the last whole pack, which a shifted load could not fetch without reading past the end.
struct PackedSpan {
  uint32_t head, tail, numel;
  uint32_t blocks;  // Without that last one.

  ADD2_FN uint32_t leftover(uint32_t thread) const {
    return thread < head ? thread : tail + thread - head;
  }
};

template <int N>
struct OffsetArguments {
  PackedSpan span;
  char* data[N];
};

// Operands start anywhere. Packs are aligned to the output, and each input is shifted to match. The
// strided route can do this too, but not fast enough for tensors that are in the cache.
template <class Sig>
struct Offset : OffsetArguments<Sig::kOperands> {
  using Signature = Sig;
  static constexpr int kThreads = offset_shape().threads, kPacks = offset_shape().steps;
  static constexpr bool kUsesSharedMemory = false;

  ADD2_FN void run(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread) const {
    const PackedSpan& span = this->span;
    if (block < span.blocks) {
      const uint32_t first = span.head + (block * kThreads * kPacks + thread) * Sig::kWidth;
      process_dense<Sig::kWidth, kPacks, kThreads>(arithmetic, this->data, first, span.tail,
                                                   LoadShifted{});
    } else {
      process_dense<1>(arithmetic, this->data, span.leftover(thread), span.numel, LoadAligned{});
    }
  }
};

}  // namespace add2::cuda
