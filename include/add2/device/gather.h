// `gather` along the last dimension, with one index for a whole batch, as relative attention has
// it. A thread reads its part of the index once, and uses it for several items of the batch.
#pragma once

#include "add2/device/pack.h"

namespace add2::cuda {

// The source is [batch, rows, source_length], and the index [rows, length].
template <class T, int Width, int Items, int Threads>
__global__ void __launch_bounds__(Threads)
    gather(char* result, const char* source, const int64_t* index, uint32_t batch, uint32_t rows,
           uint32_t source_length, uint32_t length) {
  const uint32_t packs = rows * length / Width, thread = blockIdx.x * Threads + threadIdx.x;
  const uint32_t first = thread % packs * Width, first_item = thread / packs * Items;
  wait_for_kernel_before();

  uint32_t offset[Width];
  ADD2_UNROLL
  for (int j = 0; j < Width; ++j) {
    const int64_t column = index[first + j];
    assert(0 <= column && column < source_length && "gather: index out of bounds");
    offset[j] = (first + j) / length * source_length + column;
  }
  Pack picked[Items] = {};
  ADD2_UNROLL
  for (int i = 0; i < Items; ++i) {
    const uint32_t start = clamped(first_item + i, 0u, batch - 1) * rows * source_length;
    ADD2_UNROLL
    for (int j = 0; j < Width; ++j) picked[i].set(j, load_element<T>(source, start + offset[j]));
  }
  ADD2_UNROLL
  for (int i = 0; i < Items; ++i) {
    if (first_item + i < batch)
      Packed<T, Width>::store(result, (first_item + i) * rows * length + first, picked[i]);
  }
}

}  // namespace add2::cuda
