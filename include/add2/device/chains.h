// How torch adds up the gradients of a norm's weights, which are sums down the columns. The rows
// are cut in tiles and dealt out to chains, each of which adds its own one after another.
#pragma once

#include "add2/portable.h"

namespace add2::cuda {

struct Chains {
  // With few chains a tile has 8 rows, and their sums pair off. Many rows that are too short to
  // fill the GPU get many chains, with tiles of 32, and `sum` adds those up.
  static constexpr uint32_t kFew = 32;
  static constexpr int64_t kFewestRows = 256, kManyRows = (64 << 10) + 1;

  uint32_t count, tile_bits;
  uint32_t tiles;  // Of all chains. torch fills the last ones up with zeros.

  static Chains of(int64_t rows, int64_t length, int processors) {
    if (rows < kManyRows || length / 32 >= processors / 2)
      return {kFew, 3, uint32_t(ceil_div(rows, 8 * kFew) * kFew)};
    const uint32_t tiles = ceil_div(rows, 32);
    return {clamped<uint32_t>((32 << 10) / ceil_div(length, 32), 1, tiles), 5, tiles};
  }

  ADD2_FN uint32_t steps_of(uint32_t chain) const {
    return ((tiles - chain + count - 1) / count) << tile_bits;
  }

  ADD2_FN uint32_t row_at(uint32_t chain, uint32_t step) const {
    return (((step >> tile_bits) * count + chain) << tile_bits) + step % (1 << tile_bits);
  }
};

// So many blocks share one of those chains. They take its rows in turn, and each has some of the
// columns: a word's worth for each thread.
struct Crew {
  static constexpr int kWordBytes = 4;
  static constexpr int kThreadsPerProcessor = 512;  // With more, their registers spill.

  uint32_t blocks, columns;

  // Few chains are long, so their blocks should fill the GPU and yet all run at once.
  static Crew of(Chains chains, int64_t length, int element_bytes, int threads, int processors) {
    const int64_t fewest = ceil_div(length * element_bytes, kWordBytes * threads);
    const int64_t resident = processors * (kThreadsPerProcessor / threads) / chains.count;
    const int64_t blocks = clamped(resident, fewest, ceil_div(length, 16));
    return {uint32_t(blocks), uint32_t(ceil_div(length, 8 * blocks) * 8)};
  }
};

}  // namespace add2::cuda
