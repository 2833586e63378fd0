// How the kernels that reduce are laid over their operands, and what they are given. The host and
// the device both need these.
#pragma once

#include "add2/device/index_map.h"

namespace add2::cuda {

// A row's terms must fit in 48 KB of shared memory.
constexpr int kShortestRow = 8, kLongestRow = 10 << 10;

// Rows that need fewer threads than this share a block.
constexpr int kRowBlock = 128;

// The largest blocks of the grid reductions. group_norm's statistics have a block for each warp.
constexpr int kColumnThreads = 256, kRowSumThreads = 512, kGroupWarps = 16;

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
    uint32_t step;  // Along the row.
  };

  // Without a reduction, a row may be longer than the shape, and is then taken in several parts.
  uint32_t length, parts, all_parts;
  Divisor by_parts;
  bool backwards;
  uint32_t* checksums;  // Null but in a self-check, which gets a word from the start of each row.
  Operand operand[N];   // Outputs first.
};

// The inputs from which a grid reduction computes its terms. See terms.h.
template <int N>
struct TermArguments {
  struct Operand {
    const char* data;
    int32_t stride[3];
  };

  uint32_t size[3];
  Operand operand[N];
};

// How an operand meets the rows.
enum class Extent : uint8_t {
  Whole,    // It moves in aligned packs.
  PerRow,   // It has one element for each row.
  Shared,   // All rows have the same, and no reduction needs it: a norm's weights.
  Strided,  // It moves element by element.
  // These two are no memory. Their values are the offsets, in int32s, that their loads would have.
  Iota,  // Consecutive, and aligned as a pack is.
  StridedIota,
};

// One of a generated Program's operands.
template <class T, int Reach>
struct Slot {
  using Type = T;
  static constexpr Extent kExtent = Extent(Reach);
};

}  // namespace add2::cuda
