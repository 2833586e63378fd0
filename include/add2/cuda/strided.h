// Host side of the strided route: the widest way in which each operand can be accessed.
#pragma once

#include "add2/cuda/block_order.h"
#include "add2/cuda/dense.h"

namespace add2::cuda {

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
  if (plan.operand[k].is_constant()) return Access::None;
  const Runs runs(plan, k, width);
  const int64_t inner = plan.dim[0].stride[k];
  bool aligned = runs.hold_whole_packs && is_aligned(plan, k, width, head_elements(plan, width));
  for (int d = runs.dims; d < plan.rank; ++d) aligned &= plan.dim[d].stride[k] % width == 0;
  const bool few_packs_cross =
      runs.hold_whole_packs || runs.length >= tuning::kLongRunPacks * width;

  if (inner == 1 && aligned) return Access::Aligned;
  if (inner == 1 && few_packs_cross) return Access::Shifted;
  if (inner == 0 && (few_packs_cross || runs.length >= width)) return Access::Splat;
  return Access::Gather;
}

// Whether operand k's elements lie so far apart that, with a pack a thread, a warp would touch a
// cache line for every thread or two. Short rows count with the gaps between them.
inline bool is_sparse(const Plan& plan, int k) {
  const Dim& row = plan.dim[0];
  if (row.size >= tuning::kMinTileExtent) return std::abs(row.stride[k]) >= tuning::kScatteredStep;
  constexpr int64_t kShortBlock = 32;
  int64_t block = row.size;
  for (int d = 1; d < plan.rank && block < kShortBlock; block *= plan.dim[d++].size) {
    if (std::abs(plan.dim[d].stride[k]) >= tuning::kScatteredStep * block) return true;
  }
  return false;
}

// How many elements a call needs before packs of input k are worth putting together.
inline int64_t elements_to_repay(const Plan& plan, int k, Access access, int width) {
  if (access == Access::Shifted) return tuning::kShiftedAbove;
  if (access != Access::Gather) return 0;
  const bool has_steps = width > 4 && std::abs(plan.dim[0].stride[k]) > 1;
  return has_steps ? tuning::kSteppedAbove : tuning::kGatheredAbove;
}

// Otherwise scattering is faster.
inline bool suits_strided(const Plan& plan, int width, int64_t size) {
  if (width == 1 || size <= (width == 2 ? tuning::kShiftedAbove : tuning::kStridedAbove))
    return false;
  int64_t needed = 0;
  for (int k = 0; k < plan.operands; ++k) {
    const Access access = choose_access(plan, k, width);
    if (k < plan.outputs && access != Access::Aligned) return false;
    if (access == Access::Gather && is_sparse(plan, k)) return false;
    needed += elements_to_repay(plan, k, access, width);
  }
  // With packs of two elements, two loads for each would save nothing.
  return size > needed && (width > 2 || needed == 0);
}

inline bool has_whole_packs(const Plan& plan, int width) {
  for (int k = plan.outputs; k < plan.operands; ++k) {
    const Access access = choose_access(plan, k, width);
    if (access == Access::Shifted || access == Access::Gather) return false;
    if (access == Access::Splat && !Runs(plan, k, width).hold_whole_packs) return false;
  }
  return true;
}

inline int32_t last_offset(const Plan& plan, int k) {
  int64_t last = 0;
  for (int d = 0; d < plan.rank; ++d) {
    last += (plan.dim[d].size - 1) * std::max<int64_t>(plan.dim[d].stride[k], 0);
  }
  return last;
}

inline void start_strided(Route route, const Plan& plan, Operands operands, Launcher& launcher) {
  const int width = operands.width();
  const BlockShape shape = strided_shape(operands);
  StridedArguments<kMaxOperands> strided;
  strided.span = packed_span(plan, width, shape);
  strided.span.blocks =
      order_blocks(strided.chunk, plan, strided.span.blocks, shape.size() * width);
  for (int k = 0; k < plan.operands; ++k) {
    StridedOperand& operand = strided.operand[k];
    operand.data = plan.operand[k].data;
    operand.access = choose_access(plan, k, width);
    const Runs runs(plan, k, width);
    operand.packs_cross_runs = !runs.hold_whole_packs;
    operand.run_length = runs.length;
    operand.last_shiftable = last_offset(plan, k) + 1 - 2 * width;
    map_operand(operand.map, plan, k);
  }
  launcher.start({route, &strided, strided.span.blocks + 1, shape.threads});
}

}  // namespace add2::cuda
