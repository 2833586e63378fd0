// Host side of the flat, offset and batched routes.
#pragma once

#include "add2/cuda/launcher.h"

namespace add2::cuda {

inline bool is_dense(const Plan& plan) {
  for (int k = 0; k < plan.operands; ++k) {
    if (plan.dim[0].stride[k] != 1 && !plan.operand[k].is_constant()) return false;
  }
  return plan.rank == 1;
}

// Of the first `count` operands.
inline bool are_aligned(const Plan& plan, int count, int width, int head = 0) {
  for (int k = 0; k < count; ++k) {
    if (!is_aligned(plan, k, width, head)) return false;
  }
  return true;
}

inline void start_flat(const Plan& plan, Operands operands, Launcher& launcher) {
  const BlockShape shape = flat_shape(operands);
  FlatArguments<kMaxOperands> flat;
  flat.numel = plan.numel;
  flat.blocks = ceil_div(plan.numel, shape.size() * operands.width());
  flat.evicts_inputs = operands.inputs > 1 && tuning::crowds_cache(plan.bytes(0), plan.bytes());
  for (int k = 0; k < plan.operands; ++k) flat.data[k] = plan.operand[k].data;
  launcher.start({Route::Flat, &flat, flat.blocks, shape.threads});
}

// How many elements a walk leaves out at its start, to align the packs of a dense output.
inline int head_elements(const Plan& plan, int width) {
  for (int d = 1; d < plan.rank; ++d) {
    if (plan.dim[d].stride[0] != plan.dim[d - 1].size * plan.dim[d - 1].stride[0]) return 0;
  }
  return elements_before_pack(plan.operand[0], width);
}

inline PackedSpan packed_span(const Plan& plan, int width, BlockShape shape) {
  const int64_t head = std::min<int64_t>(head_elements(plan, width), plan.numel);
  const int64_t packs = std::max<int64_t>((plan.numel - head) / width - 1, 0);
  return {uint32_t(head), uint32_t(head + packs * width), uint32_t(plan.numel),
          uint32_t(ceil_div(packs, shape.size()))};
}

inline void start_offset(const Plan& plan, Operands operands, Launcher& launcher) {
  OffsetArguments<kMaxOperands> offset;
  offset.span = packed_span(plan, operands.width(), offset_shape());
  for (int k = 0; k < plan.operands; ++k) offset.data[k] = plan.operand[k].data;
  launcher.start({Route::Offset, &offset, offset.span.blocks + 1, offset_shape().threads});
}

// In as few launches as hold it. Calls of more than `max_elements` are cut up.
inline void start_batch(const Plan& plan, int64_t max_elements, Launcher& launcher) {
  const int width = operands_of(plan).width(), n = plan.operands;
  const std::vector<char*>& all = plan.batch->data;
  BatchedArguments<kMaxOperands> table;
  int columns = 0, source[kMaxOperands];  // The first operand of each column.
  int64_t size[kMaxOperands];
  for (int k = 0; k < n; ++k) {
    const auto repeats = [&](int j) {
      bool same = plan.operand[j].dtype == plan.operand[k].dtype;
      for (size_t row = 0; same && row < all.size(); row += n) same = all[row + j] == all[row + k];
      return same;
    };
    table.column[k] = std::find_if(source, source + columns, repeats) - source;
    if (table.column[k] < columns) continue;
    size[columns] = size_of(plan.operand[k].dtype);
    source[columns++] = k;
  }
  table.columns = columns;
  const int capacity = std::min(kMaxBatchCalls, kMaxBatchAddresses / columns);
  // These are powers of two, and a division would be most of the loop.
  const int size_bits = ceil_log2(size[0]), block_bits = ceil_log2(batched_shape().size() * width);
  int64_t blocks = 0, calls = 0;
  const auto flush = [&] {
    table.calls = calls;
    if (blocks > 0) launcher.start({Route::Batched, &table, blocks, batched_shape().threads});
    blocks = calls = 0;
  };
  for (size_t call = 0; call < plan.batch->numel.size(); ++call) {
    const int64_t whole = plan.batch->numel[call];
    for (int64_t done = 0; done < whole; done += max_elements) {
      if (calls == capacity) flush();
      char** data = table.data + calls * columns;
      for (int c = 0; c < columns; ++c) data[c] = all[call * n + source[c]] + done * size[c];
      const int64_t numel = std::min(whole - done, max_elements);
      table.first_block[calls] = blocks;
      table.numel[calls++] = numel;
      blocks += ((numel + batch_skew(data[0], size_bits, width) - 1) >> block_bits) + 1;
    }
  }
  flush();
}

}  // namespace add2::cuda
