// Where one GPU route gives way to another. The shapes of blocks are in device/shapes.h.
//
// A plain figure such as 0.96 is a share of the memory limit, and 1.07x is the speed against torch.
// They were measured on an H200, unless an H100 is named.
#pragma once

#include <cstdint>

namespace add2::cuda::tuning {

// From this size of output, a call is walked backwards. Between two torch kernels that gains 1 to
// 4% at 24 to 256 MB, and would lose 3% at 16 MB.
constexpr int64_t kBackwardsBytes = 24 << 20;

// Dense operands of this many bytes together crowd the output out of L2, so inputs are marked to
// leave first. Between two torch kernels that gains up to 7% at 9 to 20 MB a tensor, and would lose
// up to 6% at 6 MB. It ends where walking backwards begins: from 64 MB it loses 2%.
// A lone input is not marked: a cast would gain 3% at most, and lose up to a third when repeated.
constexpr int64_t kCrowdedBytes = 27 << 20;

// Whether a call is too large for all its operands to stay in L2, but its output could.
constexpr bool crowds_cache(int64_t output_bytes, int64_t all_bytes) {
  return output_bytes < kBackwardsBytes && all_bytes >= kCrowdedBytes;
}

// Runs of fewer packs are gathered, and not shifted. This is what a warp takes at once, and it
// waits for each pack that crosses a run to fetch its second part.
constexpr int64_t kLongRunPacks = 128;

// Rows of fewer packs are scattered, since the two partial packs of each would be much of the work.
// Padding bf16 rows in this way takes 1.4 of torch's time with four packs, and 1.1 with eight.
constexpr int64_t kShortestRowPacks = 12;

// A broadcast input up to this size is trusted to stay in L2. It is the smallest L2 among the
// supported data-centre GPUs.
constexpr int64_t kCachedBytes = 4 << 20;

// A shorter side leaves most of a tile empty: 3 channels reach 0.18 in tiles, and 0.86 gathered.
constexpr int kMinTileExtent = 12;

// A narrow tile must hold two whole sectors of each row. Images of 7 x 7 pixels then reach 1.00 on
// an H100, where square tiles give 0.64.
constexpr int kMinNarrowRowPacks = 4;

// A tensor must fill this much of its skewed tiles. Matrices of 197 x 197 fill 0.59, and reach 0.73
// where tiles of single elements give 0.65. Those of 131 x 65 fill 0.26, and would fall to 0.47.
constexpr double kSkewedFill = 0.5;

// Skewed tiles take 1.1 of the time of single elements at 2^20, and 0.8 to 1.0 of it at 2^22.
constexpr int64_t kSkewedAbove = 3 << 20;

// Dimensions join a tile's side until it is a multiple of the first, or as long as the second. The
// last tile then wastes an eighth at most.
constexpr int kTileSide = 64;
constexpr int kLongSide = 8 * kTileSide;

// An input with this step is scattered, which reaches 0.84 where gathering it into packs gives
// 0.62. So are short rows that lie this far apart: on an H100, 0.83 against 0.44 for bf16 pairs 18
// apart.
constexpr int64_t kScatteredStep = 4;

// Up to here a scattered call takes as long as one thread does, so each takes only one element.
// That saves 0.1 to 0.2 microseconds, and would lose an eighth from 2^17 elements.
constexpr int64_t kTinyElements = 3 << 15;

// Small calls have too few packs to fill the GPU, and are scattered unless dense. The next six
// are where that ends, in elements, as measured on an H100.

// Scattering 16-bit floats takes 0.8 of the time of packs at 2^18, and 1.2 of it at 2^19.5.
constexpr int64_t kStridedAbove = 1 << 19;

// Shifted loads cost more: scattering bf16 rows takes 0.6 of their time at 2^19.3. Packs of only
// two elements draw level with scattering at 2^20.
constexpr int64_t kShiftedAbove = 1 << 20;

// With short broadcast rows, scattering takes 1.2 of the time of gathering at 2^22.5.
constexpr int64_t kGatheredAbove = 1 << 22;

// Elements of 1 or 2 bytes with gaps between them cost most to gather. On an H200, scattering takes
// 0.8 of the time at 2^22.5, 0.9 of it at 2^24, and the same from 2^25.
constexpr int64_t kSteppedAbove = 1 << 25;

// Scattering a transpose takes 0.9 of the time of tiles at 2^17, and 1.3 of it at 2^18. Tiles
// of bytes hold twice as many, and need twice this.
constexpr int64_t kTiledAbove = 1 << 18;

// L1 can transpose rows of up to so many bytes by itself. Scattering those takes 0.6 to 0.95 of the
// time of tiles below 2^22, and 1.0 to 1.3 above. With 8-byte elements tiles never win.
constexpr int64_t kShortRowBytes = 256;
constexpr int64_t kShortTiledAbove = 1 << 22;

// On an H100, patches of this shape run bool + bf16.T and bf16.T + bool at 2.6x. A width of 32
// slows the first to 1.7x, a width of 8 does the same to the second, and a height of 256 loses a
// tenth.
constexpr int64_t kPatchWidth = 16;
constexpr int64_t kPatchHeight = 64;

// Patches take up to four launches, which below both of these sizes loses up to half. For fp32 +
// fp64.T with 4 million elements, or 75 MB, they are 1.7 times as fast on an H100.
constexpr int64_t kPatchedAbove = 1 << 22;
constexpr int64_t kPatchedBytes = 40 << 20;

// A call of fewer elements makes do with the kernels that were built ahead of time. It takes a few
// microseconds on any route, which could never repay a compilation.
constexpr int64_t kCompiledAbove = 1 << 20;

}  // namespace add2::cuda::tuning
