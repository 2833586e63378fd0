// Every tuning constant of the GPU routes.
#pragma once

#include <cstdint>

namespace add2::cuda::tuning {

constexpr int64_t kBackwardsBytes = 24 << 20;

constexpr int kFlatThreads = 256;
constexpr int kFlatPacks = 1;
constexpr int kUnaryThreads = 128;
constexpr int kUnaryPacks = 2;

constexpr int kOffsetThreads = 256;
constexpr int kOffsetPacks = 1;

constexpr int kStridedThreads = 96;
constexpr int kStridedPacks = 4;
constexpr int64_t kLongRunPacks = 128;
constexpr int64_t kCachedBytes = 4 << 20;

constexpr int kTiledThreads = 256;
constexpr int kTiledBatch = 4;
constexpr int kTiledPacks = 4;
constexpr int kTiledElements = 16;
constexpr int kMinTileExtent = 12;
constexpr int kFullTileInputs = 3;
constexpr int kMinNarrowRowPacks = 4;
constexpr int kTileSide = 64;
constexpr int kLongSide = 512;

constexpr int kScatteredThreads = 128;
constexpr int kScatteredElements = 8;
constexpr int kUntypedElements = 8;
constexpr int64_t kScatteredStep = 4;
constexpr int64_t kSmallElements = 1 << 19;

constexpr int64_t kPatchWidth = 16;
constexpr int64_t kPatchHeight = 256;
constexpr int64_t kPatchedFactor = 8;

constexpr int kBatchedThreads = 128;
constexpr int kBatchedPacks = 2;

}  // namespace add2::cuda::tuning
