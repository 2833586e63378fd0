// The batched route: target = op(target, other) for many dense pairs in one launch. The table of
// pairs is the kernel's argument, so nothing is copied to the device and a CUDA graph can hold it.
#pragma once

#include "add2/backends.h"
#include "add2/cuda/routes.h"

namespace add2::cuda {

template <class Op, class Sig>
struct Batched {
  static constexpr int kThreads = tuning::kBatchedThreads, kPacks = tuning::kBatchedPacks;
  static constexpr int kWidth = Sig::kWidth, kBlockElements = kThreads * kPacks * kWidth;
  static constexpr int kCapacity = 160;  // What fits in the 4 KB of arguments that any GPU takes.
  static constexpr bool kUsesSharedMemory = false;

  using Target = typename Sig::template Stored<0>;
  using Other = typename Sig::template Stored<2>;

  uint32_t first_block[kCapacity], numel[kCapacity];
  struct {
    char *target, *other;
  } data[kCapacity];
  uint32_t pairs = 0, blocks = 0;
  Op op;

  explicit Batched(const Op& functor) : op(functor) {}

  void add(char* target, char* other, int64_t count) {
    first_block[pairs] = blocks;
    numel[pairs] = count;
    data[pairs++] = {target, other};
    blocks += ceil_div(count + skew(target), kBlockElements);
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    uint32_t pair = 0;
    for (uint32_t past = pairs; past - pair > 1;) {
      const uint32_t middle = (pair + past) / 2;
      (first_block[middle] <= block ? pair : past) = middle;
    }
    char *const target = data[pair].target, *const other = data[pair].other;
    const int32_t count = numel[pair];
    const int32_t start = (block - first_block[pair]) * kBlockElements - skew(target);
    const auto address = reinterpret_cast<uintptr_t>(other) + int64_t{start} * sizeof(Other);
    const bool aligned = address % (kWidth * sizeof(Other)) == 0;
    // A shifted load reads up to a pack further.
    if (start < 0 || start + kBlockElements + (aligned ? 0 : kWidth) > count) {
      process<1, true>(target, other, start + thread, count);
    } else if (aligned) {
      process<kWidth, true>(target, other, start + thread * kWidth, count);
    } else {
      process<kWidth, kWidth == 1>(target, other, start + thread * kWidth, count);
    }
  }

 private:
  // Blocks start this far before the target's first element, which aligns their packs.
  static ADD2_FN int skew(const char* target) {
    return reinterpret_cast<uintptr_t>(target) / sizeof(Target) % kWidth;
  }

  // Whole packs are all in range. Single elements may not be, and are then loaded from the end.
  template <int Width, bool Aligned>
  ADD2_FN void process(char* target, const char* other, int32_t first, uint32_t count) const {
    constexpr int kSteps = Width == kWidth ? kPacks : kPacks * (kWidth < 4 ? kWidth : 4);
    ADD2_NO_UNROLL
    for (int done = 0; done < kPacks * kWidth / Width; done += kSteps) {
      Array<Pack, 2> inputs[kSteps];
      ADD2_UNROLL
      for (int p = 0; p < kSteps; ++p) {
        const int32_t at = at_most(first + (done + p) * kThreads * Width, count - Width);
        inputs[p][0] = Packed<Target, Width>::load(target, at);
        if constexpr (Aligned) {
          inputs[p][1] = Packed<Other, Width>::load(other, at);
        } else {
          inputs[p][1] = Packed<Other, Width>::load_shifted(other, at);
        }
      }
      ADD2_UNROLL
      for (int p = 0; p < kSteps; ++p) {
        const uint32_t at = first + (done + p) * kThreads * Width;
        if (at < count)
          Packed<Target, Width>::store(target, at, apply<Sig, Width>(op, inputs[p])[0]);
      }
    }
  }
};

template <class Sig, class Op, class Launcher>
bool try_batch(const Batch& batch, const Op& op, Launcher& launch, int64_t max_elements) {
  using Route = Batched<Op, Sig>;
  using Target = typename Route::Target;
  using Other = typename Route::Other;
  if (batch.target != dtype_of<Target> || batch.other != dtype_of<Other>) return false;
  Route route(op);
  for (const auto& [target, other, numel] : batch.pairs) {
    for (int64_t done = 0; done < numel; done += max_elements) {
      if (route.pairs == Route::kCapacity) launch(route), route.pairs = route.blocks = 0;
      route.add(target + done * sizeof(Target), other + done * sizeof(Other),
                std::min(numel - done, max_elements));
    }
  }
  if (route.pairs > 0) launch(route);
  return true;
}

// Calls launch(route) as few times as it can. False, and nothing run, if the dtypes have no kernel.
template <class Op, class Launcher>
bool route_batch(const Batch& batch, const Op& op, Launcher&& launch,
                 int64_t max_elements = 1 << 30) {
  bool done = false;
  visit(batch.target, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (Op::template kSupports<T>) {
      done = try_batch<Uniform<T, 3>>(batch, op, launch, max_elements);
    }
    if constexpr (Op::template kSupports<T> && is_float16<T>) {
      done |= try_batch<Signature<float, T, T, float>>(batch, op, launch, max_elements);
    }
  });
  return done ||
         try_batch<Signature<float, float, float, BFloat16>>(batch, op, launch, max_elements) ||
         try_batch<Signature<float, float, float, Half>>(batch, op, launch, max_elements);
}

}  // namespace add2::cuda
