// Every tuning constant of the GPU routes.
#pragma once

#include <cstdint>

namespace add2::cuda::tuning {

constexpr int kFlatThreads = 256;
constexpr int kFlatPacks = 1;

constexpr int kStridedThreads = 256;
constexpr int kStridedPacks = 2;
constexpr int64_t kLongRunPacks = 128;
constexpr int64_t kCachedBytes = 4 << 20;

constexpr int kTiledThreads = 256;
constexpr int kTiledPacks = 4;
constexpr int kTiledElements = 16;
constexpr int kMinTileExtent = 8;

constexpr int kGeneralThreads = 128;
constexpr int kGeneralElements = 8;

}  // namespace add2::cuda::tuning
