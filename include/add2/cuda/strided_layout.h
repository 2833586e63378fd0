// Host side of the strided route: the widest way in which each operand can be accessed.
#pragma once

#include "add2/cuda/block_order.h"
#include "add2/cuda/signature.h"

namespace add2::cuda {

// A run is a stretch of the walk over which an operand's offset moves by its inner stride.
enum class Access : uint8_t {
  Aligned,   // Every pack lies in one run, at an aligned address: one instruction.
  Shifted,   // Most packs lie in one run, at any address: two aligned loads and a shift.
  Splat,     // Most packs are one element, repeated.
  Gather,    // Element by element. Shifted and Splat packs that cross a run do this too.
  Constant,  // Not in memory.
};

// How many elements the walk leaves out at its start, to align the packs of a dense output.
inline int head_elements(const Plan& plan, int width) {
  for (int d = 1; d < plan.rank; ++d) {
    if (plan.dim[d].stride[0] != plan.dim[d - 1].size * plan.dim[d - 1].stride[0]) return 0;
  }
  const Operand& out = plan.operand[0];
  return -(reinterpret_cast<uintptr_t>(out.data) / size_of(out.dtype)) % width;
}

inline Access choose_access(const Plan& plan, int k, int width) {
  if (plan.operand[k].is_constant()) return Access::Constant;
  const int head = head_elements(plan, width);
  const int64_t inner = plan.dim[0].stride[k];
  int64_t run = plan.dim[0].size;
  int d = 1;
  while (d < plan.rank && plan.dim[d].stride[k] == run * inner) run *= plan.dim[d++].size;

  const bool packs_fit_runs = d == plan.rank || (run % width == 0 && head == 0);
  bool aligned = packs_fit_runs && is_aligned(plan, k, width, head);
  for (; d < plan.rank; ++d) aligned &= plan.dim[d].stride[k] % width == 0;
  const bool few_packs_cross = packs_fit_runs || run >= tuning::kLongRunPacks * width;

  if (inner == 1 && aligned) return Access::Aligned;
  if (inner == 1 && few_packs_cross) return Access::Shifted;
  if (inner == 0 && few_packs_cross) return Access::Splat;
  return Access::Gather;
}

inline bool suits_strided(const Plan& plan, int width) {
  for (int k = 0; k < plan.operands; ++k) {
    if (k < plan.outputs && choose_access(plan, k, width) != Access::Aligned) return false;
    // With a pack a thread, a warp would touch a cache line for every thread or two.
    const int64_t step = std::abs(plan.dim[0].stride[k]);
    if (step >= tuning::kScatteredStep && plan.dim[0].size >= tuning::kMinTileExtent) return false;
  }
  return plan.numel >= 3 * width;
}

struct StridedOperand {
  char* data;
  Access access;
  int32_t last_shiftable;  // Past this offset, a shifted load would leave the operand's memory.
  IndexMap<kTypedRank - 1> map;

  void assign(const Plan& plan, int k, int width) {
    data = plan.operand[k].data;
    access = choose_access(plan, k, width);
    map.assign(plan, k);
    int64_t end = 1;
    for (int d = 0; d < plan.rank; ++d) {
      end += (plan.dim[d].size - 1) * std::max<int64_t>(plan.dim[d].stride[k], 0);
    }
    last_shiftable = int32_t(end - 2 * width);
  }
};

}  // namespace add2::cuda
