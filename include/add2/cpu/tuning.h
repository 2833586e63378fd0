// Every tuning constant of the CPU back end.
#pragma once

#include <cstdint>

namespace add2::cpu::tuning {

constexpr int64_t kGrainElements = 32768;
constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kLongRowBytes = 256;
constexpr int64_t kTileRowBytes = 1088;
constexpr int64_t kPrefetchColumns = 8;
constexpr int64_t kStagingBytes = 128 << 10;

}  // namespace add2::cpu::tuning
