// Every tuning constant of the CPU back end. Measured on two threads of an AMD EPYC.
#pragma once

#include <cstdint>

namespace add2::cpu::tuning {

// The least work for a thread. It is torch's own grain, so both start threads at the same size.
constexpr int64_t kGrainElements = 32768;

// Calls that touch more stream their output: the size of that CPU's L3. Streaming takes a 48 MB
// add from 850 to 530 us, and gains nothing at 12 MB.
constexpr int64_t kCachedBytes = 32 << 20;

// Only rows of kCachedBytes / 512 = 2^16 elements are streamed. Slices with rows of 4100 run at 0.8
// of torch's speed streamed and 1.0 not; with rows of 2^16, at 1.2 streamed.
constexpr int64_t kStreamedRowDivisor = 512;

// A block that needs no staging. Threads share out whole blocks: 75,000 floats run at 1.2 of
// torch's speed, and at 0.7 in blocks of the grain.
constexpr int64_t kUnstagedBytes = 32 << 10;

// Blocks of fewer elements take their rows from a longer dimension. For blocks of 5 x 2, that goes
// from 0.2 of torch's speed to 2.
constexpr int64_t kSmallestBlock = 128;

// A staged block. 1 KB and 16 KB were no faster.
constexpr int64_t kBlockBytes = 4096;

// Shorter rows are staged end to end. Not swept: it is one step of a float32 loop.
constexpr int64_t kLongRowBytes = 256;

// From this length on, a value that is broadcast along a row is staged for one step and not for
// the row. With rows of 3136, that goes from 0.6 of torch's speed to 0.9.
constexpr int64_t kRepeatedRowElements = 256;

// A row of a transposed tile. Not a power of two, which would put a column into one cache set.
// 576 is as fast; at 320, NCHW + NHWC loses a tenth.
constexpr int64_t kTileRowBytes = 1088;

// How far a transposition fetches ahead: 25 GB/s against 19 without. 24 is no faster.
constexpr int64_t kPrefetchColumns = 8;

// All of a thread's buffers. 512 KB transposes a tenth faster, but is too much to ask of a stack.
constexpr int64_t kStagingBytes = 128 << 10;

}  // namespace add2::cpu::tuning
