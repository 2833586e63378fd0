// The orders in which torch's CUDA kernels add up a row. A float sum depends on its order, so these
// are what gives a reduction torch's bits.
//
// In each, Width x Height threads take the row's vectors in turn, and then pair off: thread i
// absorbs thread i + n/2, then i + n/4, and so on, first along the width and then along the height.
// That binds the additions and not the threads, so here eight threads play 32 of torch's.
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
  static constexpr bool kCommutes = true, kIsOrderFree = false;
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
  static constexpr bool kCommutes = false, kIsOrderFree = false;
  float value = -INFINITY;

  ADD2_FN void push(float x, Pushed = {}) { value = value != value || value > x ? value : x; }
  ADD2_FN void absorb(Largest other) { push(other.value); }
  ADD2_FN uint64_t bits() const { return bit_cast<uint32_t>(value); }
};

// For softmax, where neither matters.
struct Peak : Largest {
  static constexpr bool kCommutes = true, kIsOrderFree = true;

  ADD2_FN void push(float x, Pushed = {}) { value = std::fmax(value, x); }
  ADD2_FN void absorb(Peak other) { push(other.value); }
};

// layer_norm's running mean, and sum of squared deviations.
struct Moments {
  static constexpr bool kCommutes = false, kIsOrderFree = false;
  float mean = 0, squares = 0, count = 0;

  ADD2_FN void push(float x, Pushed with) {
    const float deviation = x - mean;
    mean = std::fma(deviation, with.inverse_count, mean);
    squares = std::fma(deviation, x - mean, squares);
    ++count;
  }

  ADD2_FN void absorb(Moments other) {
    const float all = count + other.count, inverse = 1 / std::fmax(all, 1.f);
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

constexpr int kTeam = 8;

#ifdef __CUDACC__
template <class State>
__device__ __forceinline__ State from_lane_above(State state, int distance) {
  auto words = bit_cast<Array<float, sizeof(State) / 4>>(state);
  ADD2_UNROLL
  for (float& word : words.item) word = __shfl_down_sync(~0u, word, distance);
  return bit_cast<State>(words);
}

// Element e of a thread's k-th vector goes to its accumulator (k * Vector + e) % Accumulators.
template <class Kind, int Width, int Height = 1, int Vector = 1, int Accumulators = 1>
struct Order {
  using State = Kind;

  // A part is 32 of torch's threads. Where they pair off across warps first, they lie apart.
  static constexpr int kSpacing = Width > 32 ? Width / 32 : 1, kParts = kSpacing * Height;

  // The rest have no element.
  static __device__ __forceinline__ uint32_t parts_in(uint32_t length) {
    const uint32_t reached = (length + 32 * Vector - 1) / (32 * Vector);
    return Width == 32 && reached < kParts ? reached : kParts;
  }

  // A team's first thread gets the result. The whole warp must call it.
  static __device__ __forceinline__ State of_part(const float* row, uint32_t length, uint32_t part,
                                                  float scale) {
    constexpr int kPlayed = 32 / kTeam, kRounds = Accumulators > Vector ? Accumulators / Vector : 1;
    struct alignas(Vector > 1 ? 16 : 4) Terms {
      float item[Vector];
    };
    // Each team of a warp begins with another of its four, and so in other banks.
    const uint32_t turn = State::kCommutes && Vector == 1 ? threadIdx.x / kTeam : 0;
    State played[kPlayed][Accumulators];
    float pushed = 0;
    for (uint32_t start = 0; start < length; start += kRounds * Width * Height * Vector) {
      float inverse[Vector];
      ADD2_UNROLL
      for (float& each : inverse) each = 1 / ++pushed;
      ADD2_UNROLL
      for (int i = 0; i < kRounds * kPlayed; ++i) {
        const int round = i / kPlayed;
        const uint32_t lane = threadIdx.x % kTeam + kTeam * ((i + turn) % kPlayed);
        const uint32_t thread = part % Height * Width + lane * kSpacing + part / Height;
        const uint32_t first = start + (round * Width * Height + thread) * Vector;
        if (lane >= Width || first >= length) continue;
        const Terms terms = *reinterpret_cast<const Terms*>(row + first);
        ADD2_UNROLL
        for (int e = 0; e < Vector; ++e)
          played[i % kPlayed][(round * Vector + e) % Accumulators].push(terms.item[e],
                                                                        {inverse[e], scale});
      }
    }
    State each[kPlayed];
    ADD2_UNROLL
    for (int i = 0; i < kPlayed; ++i) {
      each[i] = played[i][0];
      ADD2_UNROLL
      for (int a = 1; a < Accumulators; ++a) each[i].absorb(played[i][a]);
    }
    State state = paired_off(each);
    ADD2_UNROLL
    for (int distance = kTeam / 2; distance > 0; distance /= 2)
      state.absorb(from_lane_above(state, distance));
    return state;
  }

  static __device__ __forceinline__ State of_row(const State* parts, uint32_t count) {
    State each[kParts];
    ADD2_UNROLL
    for (int i = 0; i < kParts; ++i) each[i] = i < count ? parts[i] : State{};
    return paired_off(each);
  }

 private:
  template <int N>
  static __device__ __forceinline__ State paired_off(State (&each)[N]) {
    static_for<1, 1 + ceil_log2(N)>([&](auto level) {
      ADD2_UNROLL
      for (int i = 0; i < N >> level.value; ++i) each[i].absorb(each[i + (N >> level.value)]);
    });
    return each[0];
  }
};
#endif

}  // namespace add2::cuda
