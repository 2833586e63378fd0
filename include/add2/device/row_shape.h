// How the kernel in rowwise.h is laid over its rows, and what it is given.
#pragma once

#include "add2/device/index_map.h"

namespace add2::cuda {

// A row's terms must fit in 48 KB of shared memory.
constexpr int kShortestRow = 8, kLongestRow = 10 << 10;

// Rows that need fewer threads than this share a block.
constexpr int kRowBlock = 128;

// It is fixed when the kernel is compiled, which makes constants of most addresses, counts and
// bounds. One shape serves a range of lengths.
struct RowShape {
  uint16_t width;    // Elements in a pack.
  uint16_t threads;  // For each row; a power of two.
  uint16_t packs;    // For each thread.
  uint16_t sure;     // So many of those lie inside any row that the shape is used for.

  ADD2_FN constexpr int least() const { return width * threads * sure; }
  ADD2_FN constexpr int most() const { return width * threads * packs; }
  ADD2_FN constexpr int block_threads() const { return threads > kRowBlock ? threads : kRowBlock; }
  ADD2_FN constexpr int block_rows() const { return block_threads() / threads; }
};

template <int N>
struct RowwiseArguments {
  struct Operand {
    char* data;
    IndexMap<kUsualRank - 1> row;
  };

  // Without a reduction, a row may be longer than the shape, and is then taken in several parts.
  uint32_t length, parts, all_parts;
  Divisor by_parts;
  bool backwards;
  uint32_t* checksums;  // Null but in a self-check, which gets a word from the start of each row.
  Operand operand[N];   // Outputs first.
};

// How an operand meets the rows.
enum class Extent : uint8_t {
  Whole,
  PerRow,
  Shared,  // All rows have the same, and no reduction needs it: a norm's weights.
};

}  // namespace add2::cuda
