// The orders in which torch's CUDA kernels add up a row. A float sum depends on its order, so these
// are what gives a reduction torch's bits.
//
// In each, Width x Height threads take the row's vectors in turn, and then pair off: thread i
// absorbs thread i + n/2, then i + n/4, and so on, first along the width and then along the height.
// That binds the additions and not the threads, so here whatever lanes a row has play them all.
#pragma once

#include "add2/arithmetic.h"
#include "add2/dtype.h"

namespace add2::cuda {

// What a kind of sum is given beside a term.
struct Pushed {
  float inverse_count;  // Of the thread's terms, this one included.
  float scale;          // The same for the whole row.
};

struct Sum {
  static constexpr bool kIsOrderFree = false;
  float value = 0;

  ADD2_FN void push(float x, Pushed) { value = rounded_sum(value, x); }
  ADD2_FN void absorb(Sum other) { value = rounded_sum(value, other.value); }
  ADD2_FN uint64_t bits() const { return bit_cast<uint32_t>(value); }
};

struct SumOfSquares : Sum {
  ADD2_FN void push(float x, Pushed) { value = std::fma(x, x, value); }
};

struct ScaledSum : Sum {
  ADD2_FN void push(float x, Pushed with) { value = std::fma(x, with.scale, value); }
};

// Which of two zeros or NaNs it keeps depends on the order too.
struct Largest {
  static constexpr bool kIsOrderFree = false;
  float value = -INFINITY;

  ADD2_FN void push(float x, Pushed = {}) { value = value != value || value > x ? value : x; }
  ADD2_FN void absorb(Largest other) { push(other.value); }
  ADD2_FN uint64_t bits() const { return bit_cast<uint32_t>(value); }
};

// torch moves a bfloat16 from lane to lane as a float, and the cast back loses a NaN's payload.
struct LargestBFloat16 : Largest {
  ADD2_FN void leave_lane() { value = value != value ? bit_cast<float>(0x7FFFFFFF) : value; }
};

// For softmax, where neither matters.
struct Peak : Largest {
  static constexpr bool kIsOrderFree = true;

  ADD2_FN void push(float x, Pushed = {}) { value = std::fmax(value, x); }
  ADD2_FN void absorb(Peak other) { push(other.value); }
};

// layer_norm's running mean, and sum of squared deviations.
struct Moments {
  static constexpr bool kIsOrderFree = false;
  float mean = 0, squares = 0, count = 0;

  ADD2_FN void push(float x, Pushed with) {
    const float deviation = x - mean;
    mean = std::fma(deviation, with.inverse_count, mean);
    squares = std::fma(deviation, x - mean, squares);
    ++count;
  }

  ADD2_FN void absorb(Moments other) {
    const float all = count + other.count, inverse = easy_reciprocal(std::fmax(all, 1.f));
    const float own_share = rounded_product(count, inverse), deviation = mean - other.mean;
    squares =
        std::fma(own_share, rounded_product(other.count, rounded_product(deviation, deviation)),
                 rounded_sum(squares, other.squares));
    if constexpr (ADD2_TORCH >= 216) {
      mean = other.count > 0 ? std::fma(deviation, own_share, other.mean) : mean;
    } else {
      mean = std::fma(other.mean, rounded_product(other.count, inverse),
                      rounded_product(own_share, mean));
    }
    count = all;
  }

  ADD2_FN uint64_t bits() const { return bit_cast<uint64_t>(Array<float, 2>{mean, squares}); }
};

template <class State>
using Words = Array<float, sizeof(State) / 4>;

template <class State>
__device__ __forceinline__ State from_lane_above(State state, int distance) {
  auto words = bit_cast<Words<State>>(state);
  ADD2_UNROLL
  for (float& word : words.item) word = __shfl_down_sync(~0u, word, distance);
  return bit_cast<State>(words);
}

// The first of so many lanes gets the result. The whole warp must call it.
template <class State>
__device__ __forceinline__ State over_lanes(State state, int lanes = 32) {
  ADD2_UNROLL
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    state.absorb(from_lane_above(state, distance));
  return state;
}

// The same within one thread.
template <class State, int N>
__device__ __forceinline__ State paired_off(State (&states)[N]) {
  static_for<1, 1 + ceil_log2(N)>([&](auto level) {
    constexpr int kHalf = N >> decltype(level)::value;
    ADD2_UNROLL
    for (int i = 0; i < kHalf; ++i) states[i].absorb(states[i + kHalf]);
  });
  return states[0];
}

// Where term i of a row lies in shared memory. The gaps spread a warp's packs over the banks.
ADD2_FN constexpr uint32_t spaced(uint32_t i) { return i + i / 32 * 4; }

template <int N>
struct alignas(N < 4 ? 4 * N : 16) Terms {
  float item[N];
};

// Element e of a thread's k-th vector goes to its accumulator (k * Vector + e) % Accumulators.
template <class Kind, int Width, int Height = 1, int Vector = 1, int Accumulators = 1>
struct Order {
  using State = Kind;
  static constexpr int kVector = Vector;

  // So many lanes form a team for each step along the height that can have a term, in a row of
  // Least to Most.
  template <int Lanes, int Least, int Most>
  struct Teams {
    static constexpr int kCount = clamped(1 << ceil_log2(ceil_div(Most, Width* Vector)), 1, Height);
    static_assert(kCount <= Lanes);
    static constexpr int kSize = clamped(Lanes / kCount, 1, Width < 32 ? Width : 32);

    // The first lane of each team gets its result.
    static __device__ __forceinline__ State along_width(const float* row, uint32_t length,
                                                        float scale, uint32_t lane) {
      constexpr int kPlayed = Width / kSize,
                    kLastLane = ((kCount - 1) * Width + kSize - 1) * Vector;
      const uint32_t own = (lane / kSize % kCount * Width + lane % kSize) * Vector;
      row += spaced(own);

      State played[kPlayed];
      ADD2_UNROLL
      for (int i = 0; i < kPlayed; ++i) {
        State accumulator[Accumulators];
        ADD2_UNROLL
        for (int k = 0; k < ceil_div(Most, Width * Height * Vector); ++k) {
          const int first = (k * Width * Height + i * kSize) * Vector;
          if (first >= Most || (first + kLastLane >= Least && first + own >= length)) continue;
          const auto terms = *reinterpret_cast<const Terms<Vector>*>(row + spaced(first));
          ADD2_UNROLL
          for (int e = 0; e < Vector; ++e) {
            const int before = k * Vector + e;
            accumulator[before % Accumulators].push(terms.item[e], {1.f / (before + 1), scale});
          }
        }
        played[i] = accumulator[0];
        ADD2_UNROLL
        for (int a = 1; a < Accumulators; ++a) played[i].absorb(accumulator[a]);
        if constexpr (std::is_same_v<State, LargestBFloat16>) {
          if ((i * kSize + lane % kSize) % 32) played[i].leave_lane();
        }
      }
      return over_lanes(paired_off(played), kSize);
    }

    // Of the teams' results, which lie so many lanes apart.
    static __device__ __forceinline__ State along_height(State state, int spacing) {
      ADD2_UNROLL
      for (int distance = Height / 2; distance > 0; distance /= 2)
        state.absorb(distance < kCount ? from_lane_above(state, distance * spacing) : State{});
      return state;
    }
  };
};

}  // namespace add2::cuda
