// Where the router's decisions go: to a GPU, or in the tests to an emulator.
#pragma once

#include "add2/cuda/tuning.h"
#include "add2/device/routes.h"
#include "add2/plan.h"

namespace add2::cuda {

struct Launch {
  Route route;
  const void* arguments;  // The route's, filled in for kMaxOperands.
  int64_t blocks;
  int threads;
  uint32_t shared_bytes = 0;
};

struct Launcher {
  virtual void start(const Launch& launch) = 0;
};

inline Operands operands_of(const Plan& plan) {
  int largest = 1;
  for (int k = 0; k < plan.operands; ++k) {
    largest = std::max(largest, size_of(plan.operand[k].dtype));
  }
  return {plan.operands - plan.outputs, largest};
}

// Whether operand k is at a pack boundary `head` elements after its first.
inline bool is_aligned(const Plan& plan, int k, int width, int head = 0) {
  const int size = size_of(plan.operand[k].dtype);
  const auto address = reinterpret_cast<uintptr_t>(plan.operand[k].data);
  return ((address + head * size) & (width * size - 1)) == 0;
}

// The same for the start of each of its rows along dimension `side`.
inline bool has_aligned_rows(const Plan& plan, int k, int side, int width) {
  for (int d = 0; d < plan.rank; ++d) {
    if (d != side && plan.dim[d].stride[k] % width != 0) return false;
  }
  return is_aligned(plan, k, width);
}

inline int elements_before_pack(const Operand& operand, int width) {
  return -(reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.dtype)) % width;
}

// Operand k's offset from the index of a step in the dimensions from `first` on.
template <int MaxTerms>
void map_operand(IndexMap<MaxTerms>& map, const Plan& plan, int k, int first = 0) {
  map.assign(
      plan.rank - first, [&](int d) { return plan.dim[first + d].size; },
      [&](int d) { return plan.dim[first + d].stride[k]; });
}

}  // namespace add2::cuda
