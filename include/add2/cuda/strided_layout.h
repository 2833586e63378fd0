// Host side of the strided route: the widest way in which each operand can be accessed.
#pragma once

#include "add2/cuda/index_map.h"
#include "add2/cuda/signature.h"
#include "add2/cuda/tuning.h"

namespace add2::cuda {

// A run is a stretch of the walk over which an operand's offset moves by its inner stride.
enum class Access : uint8_t {
  Aligned,   // Every pack lies in one run, at an aligned address: one instruction.
  Shifted,   // Most packs lie in one run, at any address: two aligned loads and a shift.
  Splat,     // Most packs are one element, repeated.
  Gather,    // Element by element. Shifted and Splat packs that cross a run do this too.
  Constant,  // Not in memory.
};

struct StridedOperand {
  char* data;
  Access access;
  int32_t last_shiftable;  // Past this offset, a shifted load would leave the operand's memory.
  IndexMap<kTypedRank - 1> map;
};

struct StridedLayout {
  uint32_t numel, blocks;
  uint32_t skew;     // The walk starts this far before element 0, to align the output's packs.
  bool interleaved;  // A warp takes consecutive elements rather than consecutive packs.
  IndexMap<2> block_order;

  StridedLayout(const Plan& plan, int width, int block_elements, StridedOperand* operands)
      : numel(plan.numel), skew(0), interleaved(false) {
    for (int k = 0; k < plan.operands; ++k) operands[k].map.assign(plan, k);
    if (operands[0].map.terms == 0) {
      const Operand& out = plan.operand[0];
      skew = reinterpret_cast<uintptr_t>(out.data) / size_of(out.dtype) % width;
    }
    for (int k = 0; k < plan.operands; ++k) {
      operands[k].data = plan.operand[k].data;
      operands[k].access = choose_access(plan, k, width);
      operands[k].last_shiftable = int32_t(last_offset(plan, k) - 2 * width);
      // Scattered stores are only coalesced when neighbouring threads hold neighbouring elements.
      if (k < plan.outputs && operands[k].access != Access::Aligned) interleaved = true;
    }
    order_blocks(plan, block_elements);
  }

 private:
  static int64_t last_offset(const Plan& plan, int k) {
    int64_t last = 0;
    for (int d = 0; d < plan.rank; ++d) {
      last += (plan.dim[d].size - 1) * std::max<int64_t>(plan.dim[d].stride[k], 0);
    }
    return last;
  }

  Access choose_access(const Plan& plan, int k, int width) const {
    if (plan.operand[k].is_constant()) return Access::Constant;
    const int64_t inner = plan.dim[0].stride[k];
    int64_t run = plan.dim[0].size;
    int d = 1;
    while (d < plan.rank && plan.dim[d].stride[k] == run * inner) run *= plan.dim[d++].size;

    const bool packs_fit_runs = d == plan.rank || (run % width == 0 && skew == 0);
    bool aligned = packs_fit_runs && is_aligned(plan, k, width, skew);
    for (; d < plan.rank; ++d) aligned &= plan.dim[d].stride[k] % width == 0;
    const bool few_packs_cross = packs_fit_runs || run >= tuning::kLongRunPacks * width;

    if (inner == 1 && aligned) return Access::Aligned;
    if (inner == 1 && few_packs_cross) return Access::Shifted;
    if (inner == 0 && few_packs_cross) return Access::Splat;
    return Access::Gather;
  }

  // An input that is read again at each step of a slow dimension (a mask shared by all heads) may
  // have left the cache by then. If so, the blocks that read the same part are run together.
  void order_blocks(const Plan& plan, int block_elements) {
    blocks = ceil_div(plan.numel + skew, block_elements);
    int64_t period = 1, repeats = 1, elements = plan.dim[0].size;
    for (int d = 1; d < plan.rank && repeats == 1; elements *= plan.dim[d++].size) {
      for (int k = plan.outputs; k < plan.operands; ++k) {
        if (rereads_too_much(plan, k, d)) {
          period = ceil_div(elements, block_elements);
          repeats = plan.dim[d].size;
        }
      }
    }
    // Rounding up to whole groups adds idle blocks, whose indices must not wrap round.
    if ((blocks + repeats * period) * block_elements > UINT32_MAX) period = repeats = 1;
    const int64_t size[] = {repeats, period, ceil_div(blocks, repeats * period)};
    const int64_t stride[] = {period, 1, repeats * period};
    block_order.assign(3, [&](int d) { return size[d]; }, [&](int d) { return stride[d]; });
    blocks = size[0] * size[1] * size[2];
  }

  static bool rereads_too_much(const Plan& plan, int k, int d) {
    const int size = size_of(plan.operand[k].dtype);
    int64_t bytes = size;
    for (int inner = 0; inner < d; ++inner) {
      if (plan.dim[inner].stride[k] != 0) bytes *= plan.dim[inner].size;
    }
    constexpr int kSectorBytes = 32;
    return std::abs(plan.dim[d].stride[k]) * size < kSectorBytes && bytes > tuning::kCachedBytes;
  }
};

}  // namespace add2::cuda
