// The statistics of softmax over rows that are too long to stay on the chip, in torch's order.
// What follows from them is pointwise.
#pragma once

#include "add2/device/orders.h"
#include "add2/device/pack.h"

namespace add2::cuda {

// Over a block of 1024 threads. Each gets the result.
template <class State>
__device__ __forceinline__ float over_block(State state) {
  __shared__ float of_warp[32];
  state = over_lanes(state);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = state.value;
  __syncthreads();
  state.value = of_warp[threadIdx.x % 32];
  return __shfl_sync(~0u, over_lanes(state).value, 0);
}

// Calls body(x) for this thread's share of a row, as torch's softmax deals it out: single elements
// up to a boundary of `Vector`, then rounds of vectors, then single elements again. With
// `ends_in_vectors` the last round need not be whole.
template <class T, int Vector, class Body>
__device__ __forceinline__ void deal_out(const char* row, int32_t length, bool ends_in_vectors,
                                         const Body& body) {
  const int32_t thread = threadIdx.x;
  if (const int32_t skew = reinterpret_cast<uintptr_t>(row) / sizeof(T) % Vector) {
    if (thread >= skew) body(cast<float>(load_element<T>(row, thread - skew)));
    row += (1024 - skew) * sizeof(T), length -= 1024 - skew;
  }
  const int32_t end = ends_in_vectors ? length : length - length % (1024 * Vector);
  const auto take = [&](const Pack& pack) {
    ADD2_UNROLL
    for (int j = 0; j < Vector; ++j) body(cast<float>(pack.get<T>(j)));
  };
  constexpr int kInFlight = 32 / Vector, kRound = 1024 * Vector;
  int32_t first = thread * Vector;
  for (; first + (kInFlight - 1) * kRound < end; first += kInFlight * kRound) {
    Pack packs[kInFlight];
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) packs[i] = Packed<T, Vector>::load(row, first + i * kRound);
    ADD2_UNROLL
    for (const Pack& pack : packs) take(pack);
  }
  for (; first < end; first += kRound) take(Packed<T, Vector>::load(row, first));
  for (int32_t i = end + thread; i < length; i += 1024) body(cast<float>(load_element<T>(row, i)));
}

// From the end to the start, so that the sum's walk begins with what the cache still holds.
template <class T>
__device__ __forceinline__ Peak peak_of(const char* row, int32_t length) {
  constexpr int kWidth = kPackBytes / sizeof(T), kInFlight = 4;
  const int32_t head = -reinterpret_cast<uintptr_t>(row) / sizeof(T) % kWidth;
  const int32_t packs = (length - head) / kWidth, thread = threadIdx.x;
  Peak peak;
  for (int32_t last = packs - 1 - thread; last >= 0; last -= 1024 * kInFlight) {
    Pack some[kInFlight];
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      some[i] = Packed<T, kWidth>::load(row, head + clamped(last - 1024 * i, 0, last) * kWidth);
    ADD2_UNROLL
    for (int j = 0; j < kInFlight * kWidth; ++j)
      peak.push(cast<float>(some[j / kWidth].template get<T>(j % kWidth)));
  }
  if (thread < 2 * kWidth)
    peak.push(cast<float>(load_element<T>(row, thread % 2 ? length - 1 - thread / 2 : thread / 2)));
  return peak;
}

struct SoftmaxWords {
  float* statistics;  // [2, rows]
  const char* rows;
  int64_t length, ends_in_vectors;
};

// Each row's largest element, and its sum of exp(x - largest). `Vector` is that of the dtype in
// which torch would have had the row.
template <class T, int Vector>
__global__ void __launch_bounds__(1024) softmax_statistics(SoftmaxWords words) {
  const int32_t length = words.length;
  wait_for_kernel_before();
  const char* const row = words.rows + int64_t{blockIdx.x} * length * sizeof(T);
  const float largest = over_block(peak_of<T>(row, length));
  Sum sum;
  deal_out<T, Vector>(row, length, words.ends_in_vectors,
                      [&](float x) { sum.value += std::exp(x - largest); });
  const float total = over_block(sum);
  if (threadIdx.x < 2)
    words.statistics[threadIdx.x * gridDim.x + blockIdx.x] = threadIdx.x ? total : largest;
}

}  // namespace add2::cuda
