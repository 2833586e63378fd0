// Every tuning constant of the GPU routes. Figures are shares of the memory limit, or with an x the
// speed against torch, on an H200 unless an H100 is named.
#pragma once

#include <cstdint>

namespace add2::cuda::tuning {

// From this size of output, a call is walked backwards. Between two torch kernels that gains 1 to
// 7% at 32 to 256 MB, and loses 1 to 4% at 4 to 16 MB.
constexpr int64_t kBackwardsBytes = 24 << 20;

// A GPU starts about 0.8 blocks a nanosecond, so a block must move 4 KB of an operand: 64 x 1
// reaches 0.59. 256 x 1 is as fast from memory, but 0.90x against 0.99x at 8 MB (H100).
constexpr int kFlatThreads = 128;
constexpr int kFlatPacks = 2;

// For 2^21 bf16 in the cache: 1.07x, against 0.86x for 128 x 2 and 0.82x for 128 x 4 (H100).
constexpr int kOffsetThreads = 256;
constexpr int kOffsetPacks = 1;

// Outer sum 1.02, column 0.96, row 0.97. 128 x 2 gives the first 0.77, 256 x 1 the second 0.76.
constexpr int kStridedThreads = 96;
constexpr int kStridedPacks = 4;

// Runs shorter than this many packs are gathered. Derived: it is what a warp takes at once, and one
// pack that crosses a run sends its whole warp through the gather as well.
constexpr int64_t kLongRunPacks = 32 * kStridedPacks;

// A broadcast input up to this size is trusted to stay in L2. Derived: the smallest L2 among the
// supported data-centre GPUs.
constexpr int64_t kCachedBytes = 4 << 20;

// a + b.T reaches 0.99 in fp32 and 0.96 in bf16. 128 threads, or 2 packs, lose 2 to 3 points.
constexpr int kTiledThreads = 256;
constexpr int kTiledPacks = 4;

// With more inputs, fewer packs: gated_add gains half a point (H100).
constexpr int kFullTileInputs = 2;

// Where extents are odd, a thread takes single elements: 0.75 with 16 of them, 0.63 with 8.
constexpr int kTiledElements = 16;

// Offsets held at once. All 16 take 77 registers against 57, and reach 0.69 against 0.75.
constexpr int kTiledBatch = 4;

// Shorter sides leave a tile empty: 3 channels reach 0.18 in tiles, and 0.86 gathered.
constexpr int kMinTileExtent = 12;

// Derived: two whole sectors of each row. 7 x 7 pixels then reach 1.00 (H100); tiles gave 0.64.
constexpr int kMinNarrowRowPacks = 4;

// Dimensions join a tile's side until it is a multiple of the first, or as long as the second.
// Derived: the last tile then wastes an eighth at most.
constexpr int kTileSide = 64;
constexpr int kLongSide = 8 * kTileSide;

// 4 elements are better for small calls and worse for large ones; 16 gain nothing.
constexpr int kScatteredThreads = 128;
constexpr int kScatteredElements = 8;

// An input with such a step is scattered: 0.84, against 0.62 when gathered into packs.
constexpr int64_t kScatteredStep = 4;

// Smaller calls have too few packs to fill the GPU, and are scattered unless dense. Up to 8 times
// that they are in the cache, where scattering beats gathering: for a step of 2 at 2^21 bf16, 1.49x
// against 0.73x, and level at 2^26 (H100).
constexpr int64_t kSmallElements = 1 << 19;
constexpr int64_t kCachedFactor = 8;

// bool + bf16.T: 2.6x, against 1.7x for a width of 32. bf16.T + bool: 2.7x, against 1.7x for a
// width of 8. A height of 256 loses up to a tenth (H100).
constexpr int64_t kPatchWidth = 16;
constexpr int64_t kPatchHeight = 64;

// The flat route's shape, which reaches 0.99 on GPT-2's tensors (H100).
constexpr int kBatchedThreads = kFlatThreads;
constexpr int kBatchedPacks = kFlatPacks;

}  // namespace add2::cuda::tuning
