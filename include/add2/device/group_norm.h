// The reductions of group_norm, forward and backward, in torch's order.
#pragma once

#include "add2/device/batch_norm.h"

namespace add2::cuda {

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

constexpr int kPrefetchedRuns = 3072;  // Of all warps together.

struct GroupWords {
  GroupMoments* parts;
  const char* groups;
  int64_t length;
};

// torch gives a group 512 threads, so few groups leave most of a GPU idle. Here each of those warps
// is a block of its own. Its steps form one chain, which is kept short: loads run ahead, and each
// quotient comes from a reciprocal that was taken beforehand.
template <class T, int Vector>
__global__ void __launch_bounds__(32, 16) group_moments(GroupWords words) {
  const int32_t length = words.length;
  constexpr int kRun = 32 / Vector, kRound = 32 * kGroupWarps * Vector;
  wait_for_kernel_before();
  const char* const group = words.groups + int64_t{blockIdx.x / kGroupWarps} * length * sizeof(T);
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
  if (threadIdx.x == 0) words.parts[blockIdx.x] = moments;
}

template <class T>
struct ScaleWords {
  T *means, *inverse_deviations;
  float* factors;  // [2, batch, channels]
  const GroupMoments* parts;
  const T *weight, *bias;
  int64_t groups, channels;  // The channels of one group.
  double epsilon;
};

// A warp for each group: its statistics, and for each of its channels the a and b of a * x + b.
// Up to 2.13, torch rounds epsilon and the statistics to T before it uses them.
template <class T>
__global__ void __launch_bounds__(32) group_scales(ScaleWords<T> words) {
  const uint32_t group = blockIdx.x, channels = words.channels, planes = gridDim.x * channels;
  wait_for_kernel_before();
  const auto as_used = [](float x) { return ADD2_TORCH < 214 ? cast<float>(cast<T>(x)) : x; };
  const GroupMoments all =
      over_lanes(words.parts[group * kGroupWarps + threadIdx.x % kGroupWarps], kGroupWarps);
  const float mean = as_used(__shfl_sync(~0u, all.mean, 0));
  const float variance = __shfl_sync(~0u, all.squares / all.count, 0);
  const float inverse = as_used(inverse_root(rounded_sum(variance, as_used(words.epsilon))));
  if (threadIdx.x == 0)
    words.means[group] = cast<T>(mean), words.inverse_deviations[group] = cast<T>(inverse);
  for (uint32_t c = threadIdx.x; c < channels; c += 32) {
    const uint32_t own = group % uint32_t(words.groups) * channels + c;
    float* const factors = words.factors + group * channels + c;
    const float scale = factors[0] = rounded_product(inverse, cast<float>(words.weight[own]));
    factors[planes] = rounded_sum(cast<float>(words.bias[own]), -rounded_product(scale, mean));
  }
}

template <class T>
struct GroupGradientWords {
  T *of_weight, *of_bias;
  float* factors;  // [3, batch, channels], for the functor GroupNormBackward.
  const CentredSums<float>::State* sums;  // Of each plane, from planes.h.
  const T *means, *inverse_deviations, *weight;
  int64_t batch, groups, channels;  // The channels of one group.
  double inverse_count;
};

// A warp for each group of each sample makes the factors of the input's gradient. The warps of the
// first sample also add up the batch, for the gradients of their channels' weights and biases.
template <class T>
__global__ void __launch_bounds__(32)
    group_gradients(const __grid_constant__ GroupGradientWords<T> words) {
  const uint32_t group = blockIdx.x, groups = words.groups, channels = words.channels;
  const uint32_t planes = gridDim.x * channels;
  const auto weight = [&](uint32_t c) {
    return cast<float>(words.weight[group % groups * channels + c]);
  };
  wait_for_kernel_before();
  ScaledSum dots, sums;
  for (uint32_t c = threadIdx.x; c < channels; c += 32) {
    const auto plane = words.sums[group * channels + c];
    dots.push(plane.dot, {0, weight(c)}), sums.push(plane.sum, {0, weight(c)});
  }
  const float dot = __shfl_sync(~0u, over_lanes(dots).value, 0);
  const float sum = __shfl_sync(~0u, over_lanes(sums).value, 0);
  const float mean = cast<float>(words.means[group]), share = words.inverse_count;
  const float inverse = cast<float>(words.inverse_deviations[group]);
  const float slope = std::fma(sum, mean, -dot) * inverse * inverse * inverse * share;
  const float shift = std::fma(slope, -mean, -rounded_product(sum * inverse, share));
  for (uint32_t c = threadIdx.x; c < channels; c += 32) {
    float* const factors = words.factors + group * channels + c;
    factors[0] = inverse * weight(c), factors[planes] = slope, factors[2 * planes] = shift;
    if (group >= groups) continue;
    ScaledSum of_weight;
    Sum of_bias;
    _Pragma("unroll 8") for (uint32_t own = group; own < words.batch * groups; own += groups) {
      const auto plane = words.sums[own * channels + c];
      of_weight.push(std::fma(plane.sum, -cast<float>(words.means[own]), plane.dot),
                     {0, cast<float>(words.inverse_deviations[own])});
      of_bias.push(plane.sum, {});
    }
    words.of_weight[group * channels + c] = cast<T>(of_weight.value);
    words.of_bias[group * channels + c] = cast<T>(of_bias.value);
  }
}

}  // namespace add2::cuda
