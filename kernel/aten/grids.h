// Adds the steps of a reduction down columns, or over planes. See add2/device/columns.h and
// planes.h.
#pragma once

#include "lowering.h"

namespace add2::fuse {

// The largest power of two that is at most n.
inline int64_t floor_power(int64_t n) { return int64_t{1} << (ceil_log2(n + 1) - 1); }

// The most elements that fit in a pack and divide `length`.
int widest_pack(const Tensor& x, int64_t length);

struct ColumnOrder {
  static constexpr int kTallest = 64;  // Our blocks have a thread for each accumulator.

  int64_t height, stack;  // Of torch's blocks, and the number of those that share a column.
  int width;              // Of our packs.
};

// A policy of add2/device/terms.h, with the words of its struct.
struct KernelPolicy {
  const char* type;
  c10::ArrayRef<Word> words;
};

// `state_floats` is the size of the source's State. Returns the sink's results.
c10::SmallVector<Value, 3> reduce_columns(Lowering& l, ColumnOrder order,
                                          c10::ArrayRef<Value> terms, KernelPolicy source,
                                          int state_floats, KernelPolicy sink);

struct PlaneOrder {
  int threads, line;  // Of torch's block, and of one of its lines.
  int width;          // Of our packs.
};

c10::SmallVector<Value, 3> reduce_planes(Lowering& l, PlaneOrder order, c10::ArrayRef<Value> terms,
                                         KernelPolicy source, KernelPolicy sink);

}  // namespace add2::fuse
