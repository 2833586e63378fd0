// Every tuning constant of the GPU routes. Figures are shares of the memory limit, or with an x the
// speed against torch, on an H200 unless an H100 is named.
#pragma once

#include <cstdint>

namespace add2::cuda::tuning {

// From this size of output, a call is walked backwards. Between two torch kernels that gains 1 to
// 7% at 32 to 256 MB, and loses 1 to 4% at 4 to 16 MB.
constexpr int64_t kBackwardsBytes = 24 << 20;

// Dense operands of this many bytes together crowd the output out of L2, so inputs are marked to
// leave first. Between two torch kernels that gains 3 to 9% at 9 to 20 MB a tensor, and loses up to
// 8% at 6 MB (H100). It ends where walking backwards begins: from 64 MB it would lose 1 to 6%.
constexpr int64_t kCrowdedBytes = 27 << 20;

// A thread takes as many elements as torch's do, in up to so many packs. Between two torch kernels,
// half as many reach 0.92x against 1.01x for fp32 at 8 MB, and 0.84x against 0.98x for fp64 at 10.
// Twice as many reach 0.93x against 1.08x for bf16 at 9 MB, back to back.
constexpr int kFlatElements = 8;
constexpr int kMaxFlatPacks = 4;

// A GPU starts about 0.8 blocks a nanosecond, so a block must move 4 KB of an operand: 64 threads
// with one pack reach 0.59. Fewer bytes in flight gain 1% on an H100, but lose 2 to 4% on an H200.
constexpr int kFlatBlockPacks = 256;
constexpr int kMinFlatThreads = 128;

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

// An input with such a step is scattered: 0.84, against 0.62 when gathered into packs. So are short
// rows that far apart: 0.83 against 0.44 for bf16 pairs 18 apart (H100).
constexpr int64_t kScatteredStep = 4;

// Smaller calls have too few packs to fill the GPU, and are scattered unless dense. The figures are
// scattering's time against packs' (H100).
// 16-bit floats: 0.8 at 2^18, and in aligned rows 1.2 at 2^19.5.
constexpr int64_t kStridedAbove = 1 << 19;
// Shifted bf16 rows: 0.6 at 2^19.3. Packs of two elements: 0.86 from 2^19, 1.00 from 2^20.
constexpr int64_t kShiftedAbove = 1 << 20;
// A step of 2 in bf16: 0.5 at 2^21, and level at 2^26. Short broadcast rows: 1.2 at 2^22.5.
constexpr int64_t kGatheredAbove = 1 << 22;
// Transposes: 0.9 at 2^17, 1.3 at 2^18.
constexpr int64_t kTiledAbove = 1 << 18;
// Those with rows of up to so many bytes: 0.6 to 0.95 below 2^22, and 1.0 to 1.3 above.
// With 8-byte elements it is 0.9 to 1.0 at any size, so those are never tiled.
constexpr int64_t kShortRowBytes = 256;
constexpr int64_t kShortTiledAbove = 1 << 22;

// bool + bf16.T: 2.6x, against 1.7x for a width of 32. bf16.T + bool: 2.7x, against 1.7x for a
// width of 8. A height of 256 loses up to a tenth (H100).
constexpr int64_t kPatchWidth = 16;
constexpr int64_t kPatchHeight = 64;

// Patches take up to four launches. Below both sizes that mostly loses, by up to half. For fp32 +
// fp64.T with 4 million elements, 75 MB, they gain 1.7x (H100).
constexpr int64_t kPatchedAbove = 1 << 22;
constexpr int64_t kPatchedBytes = 40 << 20;

// Reaches 0.99 on GPT-2's tensors (H100).
constexpr int kBatchedThreads = 128;
constexpr int kBatchedPacks = 2;

}  // namespace add2::cuda::tuning
