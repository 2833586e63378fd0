// The order in which blocks take the chunks of a linear walk.
#pragma once

#include "add2/cuda/launcher.h"

namespace add2::cuda {

// Whether input k is read again at each step of dimension d, and has left the cache by then.
inline bool rereads_too_much(const Plan& plan, int k, int d) {
  constexpr int kSectorBytes = 32;
  const int size = size_of(plan.operand[k].dtype);
  int64_t bytes = size;
  for (int inner = 0; inner < d; ++inner) {
    if (plan.dim[inner].stride[k] != 0) bytes *= plan.dim[inner].size;
  }
  return std::abs(plan.dim[d].stride[k]) * size < kSectorBytes && bytes > tuning::kCachedBytes;
}

// Blocks that read the same part of such an input (a mask shared by all heads) are run together.
// Returns the number of blocks. If that is more than `chunks`, the extra ones lie past the end.
inline uint32_t order_blocks(IndexMap<2>& chunk, const Plan& plan, int64_t chunks,
                             int chunk_elements) {
  int64_t period = 1, repeats = 1, elements = plan.dim[0].size;
  for (int d = 1; d < plan.rank && repeats == 1; elements *= plan.dim[d++].size) {
    for (int k = plan.outputs; k < plan.operands; ++k) {
      if (rereads_too_much(plan, k, d)) {
        period = ceil_div(elements, chunk_elements);
        repeats = plan.dim[d].size;
      }
    }
  }
  // The indices of the extra blocks must not wrap round.
  if ((chunks + repeats * period) * chunk_elements > UINT32_MAX) period = repeats = 1;
  const int64_t size[] = {repeats, period, ceil_div(chunks, repeats * period)};
  const int64_t stride[] = {period, 1, repeats * period};
  chunk.assign(3, [&](int d) { return size[d]; }, [&](int d) { return stride[d]; });
  return size[0] * size[1] * size[2];
}

}  // namespace add2::cuda
