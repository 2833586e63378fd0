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

// Packs cover [head, tail). One more block takes the few elements outside, a thread each. They
// include the last whole pack, which a shifted load could not fetch without reading past the end.
struct PackedSpan {
  uint32_t head, tail, numel;

  PackedSpan(const Plan& plan, int width)
      : head(head_elements(plan, width)),
        tail(head + ((plan.numel - head) / width - 1) * width),
        numel(plan.numel) {}

  ADD2_FN uint32_t leftover(uint32_t thread) const {
    return thread < head ? thread : tail + thread - head;
  }
};

struct Runs {
  int64_t length;
  int dims;  // How many dimensions a run covers.
  bool hold_whole_packs;

  Runs(const Plan& plan, int k, int width) : length(plan.dim[0].size), dims(1) {
    while (dims < plan.rank && plan.dim[dims].stride[k] == length * plan.dim[0].stride[k]) {
      length *= plan.dim[dims++].size;
    }
    hold_whole_packs =
        dims == plan.rank || (length % width == 0 && head_elements(plan, width) == 0);
  }
};

inline Access choose_access(const Plan& plan, int k, int width) {
  if (plan.operand[k].is_constant()) return Access::Constant;
  const Runs runs(plan, k, width);
  const int64_t inner = plan.dim[0].stride[k];
  bool aligned = runs.hold_whole_packs && is_aligned(plan, k, width, head_elements(plan, width));
  for (int d = runs.dims; d < plan.rank; ++d) aligned &= plan.dim[d].stride[k] % width == 0;
  const bool few_packs_cross =
      runs.hold_whole_packs || runs.length >= tuning::kLongRunPacks * width;

  if (inner == 1 && aligned) return Access::Aligned;
  if (inner == 1 && few_packs_cross) return Access::Shifted;
  if (inner == 0 && few_packs_cross) return Access::Splat;
  return Access::Gather;
}

// Whether operand k's elements lie so far apart that, with a pack a thread, a warp would touch a
// cache line for every thread or two. Short rows count with the gaps between them.
inline bool is_sparse(const Plan& plan, int k) {
  const Dim& row = plan.dim[0];
  if (row.size >= tuning::kMinTileExtent) return std::abs(row.stride[k]) >= tuning::kScatteredStep;
  return plan.rank > 1 && std::abs(plan.dim[1].stride[k]) >= tuning::kScatteredStep * row.size;
}

// Up to this many elements, scattering is faster: the more so, the less a pack saves.
inline int64_t scattered_up_to(Access access, int width) {
  if (access == Access::Gather) return tuning::kGatheredAbove;
  return access == Access::Shifted || width == 2 ? tuning::kShiftedAbove : tuning::kStridedAbove;
}

inline bool suits_strided(const Plan& plan, int width, int64_t size) {
  if (size <= tuning::kStridedAbove) return false;  // Spares small calls the rest.
  for (int k = 0; k < plan.operands; ++k) {
    const Access access = choose_access(plan, k, width);
    if (k < plan.outputs && access != Access::Aligned) return false;
    if (size <= scattered_up_to(access, width)) return false;
    if (access == Access::Gather && is_sparse(plan, k)) return false;
    // Two loads for two elements save nothing.
    if (width == 2 && (access == Access::Shifted || access == Access::Gather)) return false;
  }
  return plan.numel >= 3 * width;
}

struct StridedOperand {
  char* data;
  Access access;
  bool packs_cross_runs;
  int32_t last_shiftable;  // Past this offset, a shifted load would leave the operand's memory.
  IndexMap<kTypedRank - 1> map;

  void assign(const Plan& plan, int k, int width) {
    data = plan.operand[k].data;
    access = choose_access(plan, k, width);
    packs_cross_runs = !Runs(plan, k, width).hold_whole_packs;
    map.assign(plan, k);
    int64_t end = 1;
    for (int d = 0; d < plan.rank; ++d) {
      end += (plan.dim[d].size - 1) * std::max<int64_t>(plan.dim[d].stride[k], 0);
    }
    last_shiftable = int32_t(end - 2 * width);
  }
};

}  // namespace add2::cuda
