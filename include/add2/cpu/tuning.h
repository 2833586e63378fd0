// Every tuning constant of the CPU back end. They were measured on two threads of an AMD EPYC, and
// a figure such as 1.2x is the speed against torch.
#pragma once

#include <cstdint>

namespace add2::cpu::tuning {

// The least work for a thread. It is torch's own grain, so both start threads at the same size.
constexpr int64_t kGrainElements = 32768;

// Calls that touch more than this, the size of that CPU's L3, stream their output past the cache.
// Streaming takes a 48 MB add from 850 to 530 us, and gains nothing at 12 MB.
constexpr int64_t kCachedBytes = 32 << 20;

// Only rows of kCachedBytes / 512 = 2^16 elements or more are streamed. Those run at 1.2x, but
// streaming would slow slices with rows of 4100 from 1.0x to 0.8x.
constexpr int64_t kStreamedRowDivisor = 512;

// The size of a block that needs no staging. Threads share out whole blocks, so with this size
// 75,000 floats run at 1.2x, and in blocks of the grain at 0.7x.
constexpr int64_t kUnstagedBytes = 32 << 10;

// Blocks of fewer elements take their rows from a longer dimension. That speeds up blocks of 5 x 2
// from 0.2x to 2x.
constexpr int64_t kSmallestBlock = 128;

// The size of a staged block. Blocks of 1 KB and of 16 KB were no faster.
constexpr int64_t kBlockBytes = 4096;

// Shorter rows are staged end to end. This was not measured: it is one step of a float32 loop.
constexpr int64_t kLongRowBytes = 256;

// The same, if only a broadcast row needs staging. A bias of 96 floats then runs at 0.9x and not
// 0.6x. One of 700 would fall from 0.9x to 0.75x.
constexpr int64_t kLongBroadcastRowBytes = 1024;

// From this length on, a value that is broadcast along a row is staged for one step and not for
// the row. That speeds up rows of 3136 from 0.6x to 0.9x.
constexpr int64_t kRepeatedRowElements = 256;

// A row of a transposed tile. It is not a power of two, which would put a column into one cache
// set. Rows of 576 bytes are as fast; with 320, NCHW + NHWC loses a tenth.
constexpr int64_t kTileRowBytes = 1088;

// A transposition fetches this far ahead, which takes it from 19 to 25 GB/s. 24 are no faster.
constexpr int64_t kPrefetchColumns = 8;

// All of a thread's buffers, which it keeps for as long as it lives. With 512 KB, transposes are a
// tenth faster.
constexpr int64_t kStagingBytes = 128 << 10;

}  // namespace add2::cpu::tuning
