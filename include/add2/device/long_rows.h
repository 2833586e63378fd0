// The statistics of rows that are too long to stay on the chip, in torch's order. What follows from
// them is pointwise. These are compiled at run time.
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

// Each row's largest element, and its sum of exp(x - largest). `Vector` is that of the dtype in
// which torch would have had the row.
template <class T, int Vector>
__global__ void __launch_bounds__(1024)
    softmax_statistics(float* peaks, float* sums, const char* rows, int32_t length,
                       bool ends_in_vectors) {
  wait_for_kernel_before();
  const char* const row = rows + int64_t{blockIdx.x} * length * sizeof(T);
  const float largest = over_block(peak_of<T>(row, length));
  Sum sum;
  deal_out<T, Vector>(row, length, ends_in_vectors,
                      [&](float x) { sum.value += std::exp(x - largest); });
  const float total = over_block(sum);
  if (threadIdx.x == 0) peaks[blockIdx.x] = largest, sums[blockIdx.x] = total;
}

// group_norm's running mean, and sum of squared deviations. It divides where layer_norm multiplies.
struct GroupMoments {
  float mean = 0, squares = 0, count = 0;

  __device__ __forceinline__ void push(float x, float step) {
    const float deviation = x - mean;
    mean = rounded_sum(mean, step);
    squares = std::fma(deviation, x - mean, squares);
  }

  __device__ __forceinline__ void absorb(GroupMoments other) {
    if (count == 0) *this = other, other.count = 0;
    if (other.count == 0) return;
    const float deviation = other.mean - mean, share = other.count / (count + other.count);
    squares = std::fma(rounded_product(rounded_product(deviation, deviation), count), share,
                       rounded_sum(squares, other.squares));
    mean = std::fma(deviation, share, mean);
    count += other.count;
  }
};

constexpr int kGroupWarps = 16;
constexpr int kPrefetchedRuns = 3072;  // Of all warps together.

// torch gives a group 512 threads, so few groups leave most of a GPU idle. Here each of those warps
// is a block of its own. Its steps form one chain, which is kept short: loads run ahead, and each
// quotient comes from a reciprocal that was taken beforehand.
template <class T, int Vector>
__global__ void __launch_bounds__(32, 16)
    group_moments(GroupMoments* parts, const char* groups, int32_t length) {
  constexpr int kRun = 32 / Vector, kRound = 32 * kGroupWarps * Vector;
  wait_for_kernel_before();
  const char* const group = groups + int64_t{blockIdx.x / kGroupWarps} * length * sizeof(T);
  int32_t first = (blockIdx.x % kGroupWarps * 32 + threadIdx.x) * Vector;
  GroupMoments moments;
  const auto push_slowly = [&](float x) { moments.push(x, (x - moments.mean) / ++moments.count); };

  Pack next[2][kRun];
  const int32_t runs = length / (kRun * kRound);
  // Few groups have too few loads under way. So each thread also asks L2 for 32 elements in a row,
  // some runs ahead: at batch 1 that takes 0.8 of the time on an H100.
  const int32_t ahead = kPrefetchedRuns / gridDim.x, own_share = first / Vector * 32;
  const auto fetch = [&](Pack(&packs)[kRun], int32_t run) {
    const char* const start =
        in_register(const_cast<char*>(group) + (first + int64_t{run} * kRun * kRound) * sizeof(T));
    ADD2_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (run < runs) packs[i] = Packed<T, Vector>::load(start, i * kRound);
    }
  };
  const auto take = [&](Pack(&packs)[kRun], int32_t run) {
    float values[32];
    ADD2_UNROLL
    for (int i = 0; i < 32; ++i)
      values[i] = cast<float>(packs[i / Vector].template get<T>(i % Vector));
    fetch(packs, run + 2);
    if (ahead > 2 && run + ahead < runs)
      prefetch(group + (int64_t{run + ahead} * kRun * kRound + own_share) * sizeof(T));
    const GroupMoments before = moments;
    const float own_inverse = 1 / (before.count + threadIdx.x + 1);
    bool is_exact = true;
    ADD2_UNROLL
    for (int i = 0; i < 32; ++i) {
      const float deviation = values[i] - moments.mean;
      is_exact &= has_easy_quotients(deviation);
      moments.push(values[i], easy_quotient(deviation, before.count + (i + 1),
                                            __shfl_sync(~0u, own_inverse, i)));
    }
    moments.count += 32;
    if (is_exact) return;
    moments = before;
    ADD2_NO_UNROLL
    for (int i = 0; i < 32; ++i)
      push_slowly(cast<float>(
          load_element<T>(group, first + (run * kRun + i / Vector) * kRound + i % Vector)));
  };
  fetch(next[0], 0), fetch(next[1], 1);
  for (int32_t run = 0; run < runs; run += 2) {
    take(next[0], run);
    if (run + 1 < runs) take(next[1], run + 1);
  }
  for (first += runs * kRun * kRound; first < length; first += kRound) {
    for (int j = 0; j < Vector; ++j) push_slowly(cast<float>(load_element<T>(group, first + j)));
  }
  moments = over_lanes(moments);
  if (threadIdx.x == 0) parts[blockIdx.x] = moments;
}

// A warp for each group: its statistics, and for each of its channels the a and b of a * x + b.
// Up to 2.13, torch rounds epsilon and the statistics to T before it uses them.
template <class T>
__global__ void __launch_bounds__(32)
    group_scales(T* means, T* inverse_deviations, float* a, float* b, const GroupMoments* parts,
                 const T* weight, const T* bias, int32_t groups, int32_t channels, float epsilon) {
  wait_for_kernel_before();
  const auto as_used = [](float x) { return ADD2_TORCH < 214 ? cast<float>(cast<T>(x)) : x; };
  const GroupMoments all =
      over_lanes(parts[blockIdx.x * kGroupWarps + threadIdx.x % kGroupWarps], kGroupWarps);
  const float mean = as_used(__shfl_sync(~0u, all.mean, 0));
  const float variance = __shfl_sync(~0u, all.squares / all.count, 0);
  const float inverse = as_used(inverse_root(rounded_sum(variance, as_used(epsilon))));
  if (threadIdx.x == 0)
    means[blockIdx.x] = cast<T>(mean), inverse_deviations[blockIdx.x] = cast<T>(inverse);
  for (int32_t c = threadIdx.x; c < channels; c += 32) {
    const int32_t own = blockIdx.x % groups * channels + c, place = blockIdx.x * channels + c;
    const float scale = a[place] = rounded_product(inverse, cast<float>(weight[own]));
    b[place] = rounded_sum(cast<float>(bias[own]), -rounded_product(scale, mean));
  }
}

}  // namespace add2::cuda
