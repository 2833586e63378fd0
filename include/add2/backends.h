// The two ways to run a plan. Callers see only these declarations; an operator instantiates each
// once, in a file that includes cpu/launch.h or cuda/launch.cuh and no torch header.
#pragma once

#include <stdexcept>
#include <vector>

#include "add2/cpu/tuning.h"
#include "add2/plan.h"

struct CUstream_st;

namespace add2 {

// A call needs a kernel that was not built and could not be compiled. Nothing has been written.
struct NoKernel : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace add2

namespace add2::cpu {

enum class Isa { Baseline, Avx2, Avx512 };

// What the host program lends the CPU back end.
struct Context {
  using Task = void (*)(int64_t begin, int64_t end, void* state);

  Isa isa;
  // Covers [0, count) with calls of `task`, giving no thread fewer than `grain` items.
  void (*parallel_for)(int64_t count, int64_t grain, Task task, void* state);
  int64_t cached_bytes = tuning::kCachedBytes;  // Tests lower it, to stream small operands.
};

constexpr int kLoopStep = 64;  // Elements that a loop takes at once: whole cache lines of any type.

struct LoopMode {
  bool streams = false;   // The first output bypasses the cache. See cpu/streaming.h.
  uint32_t repeated = 0;  // Bit k: operand k is kLoopStep copies of one value, used at every step.
};

// Applies a functor to `n` elements of dense operands.
struct Loop {
  void (*run)(const void* op, char* const* data, int64_t n, LoopMode mode);
  // For each operand: what the loop reads or writes, and what it is cast to on the way.
  DType dtype[kMaxOperands], through[kMaxOperands];
};

// The dtype that a loop works in is the common one, unless it would round a constant.
inline DType loop_dtype(const Plan& plan) {
  const bool has_16_bits = plan.dtype == DType::Float16 || plan.dtype == DType::BFloat16;
  return has_16_bits && plan.has_constant() ? DType::Float32 : plan.dtype;
}

template <class Op>
void launch(const Plan& plan, const Op& op, const Context& context);

}  // namespace add2::cpu

namespace add2::cuda {

struct Stream {
  CUstream_st* handle;
  int device;  // Must be the current device.
};

template <class Op>
void launch(const Plan& plan, const Op& op, Stream stream);

// The virtual architectures that add's kernels were compiled for, such as 90.
std::vector<int> architectures();

}  // namespace add2::cuda
