// The order in which blocks take the chunks of a linear walk.
#pragma once

#include "add2/cuda/index_map.h"
#include "add2/cuda/tuning.h"

namespace add2::cuda {

// An input that is read again at each step of a slow dimension (a mask shared by all heads) may
// have left the cache by then. If so, the blocks that read the same part of it are run together.
struct BlockOrder {
  uint32_t blocks;  // May be more than there are chunks; the extra ones lie past the end.
  IndexMap<2> chunk;

  BlockOrder(const Plan& plan, int64_t walk_elements, int chunk_elements) {
    const int64_t chunks = ceil_div(walk_elements, chunk_elements);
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
    blocks = size[0] * size[1] * size[2];
  }

 private:
  static bool rereads_too_much(const Plan& plan, int k, int d) {
    constexpr int kSectorBytes = 32;
    const int size = size_of(plan.operand[k].dtype);
    int64_t bytes = size;
    for (int inner = 0; inner < d; ++inner) {
      const int64_t step = std::abs(plan.dim[inner].stride[k]) * size;
      if (step != 0) bytes *= plan.dim[inner].size;
    }
    return std::abs(plan.dim[d].stride[k]) * size < kSectorBytes && bytes > tuning::kCachedBytes;
  }
};

}  // namespace add2::cuda
