// Host side of the kernel that reduces along rows.
#pragma once

#include "add2/cuda/launcher.h"
#include "add2/device/rowwise.h"

namespace add2::cuda {

// A row's terms must fit in 48 KB of shared memory.
constexpr int64_t kShortestRow = 8, kLongestRow = 11 << 10;

inline int threads_per_row(int64_t length) {
  return std::max<int64_t>(ceil_div(length, kHeldElements), 2);
}

// What a kernel for rows of this length is compiled for. Fewer threads may have more registers.
inline int most_threads(int64_t length) {
  return std::max(1 << ceil_log2(threads_per_row(length)), 256);
}

// The plan's first dimension is the row, and its others are in no particular order.
struct RowwiseLaunch {
  RowwiseArguments<kMaxOperands> arguments;
  int64_t blocks;
  int threads;
  uint32_t shared_bytes;

  RowwiseLaunch(const Plan& plan, uint32_t* witnesses) {
    arguments.witnesses = witnesses;
    static const int kBlockThreads = getenv("ROWT") ? atoi(getenv("ROWT")) : 128;
    constexpr int kSharedBytes = 20 << 10;
    const int64_t length = arguments.length = plan.dim[0].size;
    const int each = arguments.threads_per_row = threads_per_row(length);
    arguments.by_threads_per_row = Divisor::of(each);
    arguments.rows = plan.numel / length;
    arguments.pitch = 32 * ceil_div(length, 32);
    const int row_bytes =
        4 * (arguments.pitch + 1) + kPartBytes * std::min<int>(arguments.pitch / 32, kMostParts);
    const int fitting =
        std::min({kBlockThreads / each, kSharedBytes / row_bytes, int(arguments.rows)});
    const int rows_per_block = arguments.rows_per_block = std::max(fitting, 1);
    arguments.backwards = plan.bytes(plan.outputs) >= tuning::kBackwardsBytes;
    for (int k = 0; k < plan.operands; ++k) {
      arguments.operand[k].data = plan.operand[k].data;
      map_operand(arguments.operand[k].row, plan, k, /*first=*/1);
    }
    blocks = ceil_div(arguments.rows, rows_per_block);
    threads = 32 * ceil_div(rows_per_block * each, 32);
    shared_bytes = rows_per_block * row_bytes;
  }
};

}  // namespace add2::cuda
