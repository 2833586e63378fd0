// The sources and sinks of batch norm in training, for columns.h and planes.h. torch has one set
// of roundings for contiguous tensors, and another for those whose channels come last.
#pragma once

#include "add2/device/columns.h"
#include "add2/device/planes.h"

namespace add2::cuda {

// Welford's running mean, and sum of squared deviations.
struct BatchMoments {
  float mean = 0, squares = 0, count = 0;

 protected:
  // `spread` is the squared distance of the means times both counts, and `sum` that of all terms.
  ADD2_FN void merge(const BatchMoments& other, float spread, float sum) {
    count += other.count;
    const float inverse = easy_reciprocal(std::fmax(count, 1.f));
    squares = rounded_sum(squares, std::fma(spread, inverse, other.squares));
    mean = rounded_product(sum, inverse);
  }

  ADD2_FN float spread(const BatchMoments& other, float first_count, float second_count) const {
    const float distance = mean - other.mean, square = rounded_product(distance, distance);
    return rounded_product(rounded_product(square, first_count), second_count);
  }

  ADD2_FN float sum_with(const BatchMoments& other) const {
    return std::fma(count, mean, rounded_product(other.count, other.mean));
  }
};

struct ContiguousMoments {
  struct State : BatchMoments {
    static constexpr bool kMergesNeighboursFirst = true;

    // The states have one count, and so can share the reciprocal for their quotients.
    template <int N, class TermsAt>
    static ADD2_FN void push_each(State (&states)[N], const TermsAt& terms_at) {
      const float count = states[0].count + 1, inverse = easy_reciprocal(count);
      float x[N], deviation[N], step[N];
      bool are_easy = true;
      ADD2_UNROLL
      for (int j = 0; j < N; ++j) {
        x[j] = terms_at(j).first, deviation[j] = x[j] - states[j].mean;
        step[j] = easy_quotient(deviation[j], count, inverse);
        are_easy &= has_easy_quotients(deviation[j]);
      }
      if (!are_easy) {
        ADD2_UNROLL
        for (int j = 0; j < N; ++j) step[j] = deviation[j] / count;
      }
      ADD2_UNROLL
      for (int j = 0; j < N; ++j) {
        states[j].mean = rounded_sum(states[j].mean, step[j]), states[j].count = count;
        states[j].squares = std::fma(deviation[j], x[j] - states[j].mean, states[j].squares);
      }
    }

    ADD2_FN void absorb(State other) {
      merge(other, spread(other, count, other.count), sum_with(other));
    }
  };

  uint64_t unused;

  ADD2_FN State start(uint32_t) const { return {}; }
};

struct ChannelsLastMoments {
  struct State : BatchMoments {
    template <int N, class TermsAt>
    static ADD2_FN void push_each(State (&states)[N], const TermsAt& terms_at) {
      const float count = states[0].count + 1, inverse = easy_reciprocal(count);
      ADD2_UNROLL
      for (int j = 0; j < N; ++j) {
        State& own = states[j];
        const float x = terms_at(j).first, deviation = x - own.mean;
        own.mean = std::fma(deviation, inverse, own.mean), own.count = count;
        own.squares = rounded_sum(own.squares, rounded_product(deviation, x - own.mean));
      }
    }

    // Past the last row torch pushes a zero with no weight, which still turns infinities to NaN.
    ADD2_FN void skip() {
      const float deviation = 0 - mean;
      mean = std::fma(deviation, 0.f, mean);
      squares = std::fma(rounded_product(deviation, 0 - mean), 0.f, squares);
    }

    // torch's compiler has contracted another product in the fold than in the later merges.
    ADD2_FN void fold(State other) {
      merge(other, spread(other, other.count, count), other.sum_with(*this));
    }

    ADD2_FN void absorb(State other) {
      merge(other, spread(other, other.count, count), sum_with(other));
    }
  };

  uint64_t unused;

  ADD2_FN State start(uint32_t) const { return {}; }
};

// P is the dtype of the running statistics, which may be null.
template <class P>
struct BatchStatistics {
  float *means, *inverse_deviations;
  P *running_means, *running_variances;
  double momentum, epsilon, bessel_correction;
  int64_t count;

  ADD2_FN void store(uint32_t channel, const BatchMoments& moments) const {
    const float variance = moments.squares / float(count);
    means[channel] = moments.mean;
    inverse_deviations[channel] = inverse_root(rounded_sum(variance, float(epsilon)));
    if (!running_means) return;
    update(running_means[channel], moments.mean);
    update(running_variances[channel], rounded_product(variance, float(bessel_correction)));
  }

 private:
  ADD2_FN void update(P& running, float value) const {
    const float rate = momentum;
    running = cast<P>(std::fma(value, rate, rounded_product(1 - rate, cast<float>(running))));
  }
};

// The sums of grad, and of grad * (x - mean). Up to 2.14, torch's kernel for contiguous tensors
// rounds each product, and each sum that it moves between lanes, to the input's dtype: `Rounded`.
template <class Rounded>
struct CentredSums {
  struct State {
    static constexpr bool kMergesNeighboursFirst = false;
    float sum = 0, dot = 0, mean = 0;

    ADD2_FN void push(const Tuple<float, float>& terms) {
      const float grad = output<0>(terms), centred = output<1>(terms) - mean;
      sum = rounded_sum(sum, grad);
      dot = is_float16<Rounded> ? rounded_sum(dot, narrowed(rounded_product(grad, centred)))
                                : std::fma(grad, centred, dot);
    }

    template <int N, class TermsAt>
    static ADD2_FN void push_each(State (&states)[N], const TermsAt& terms_at) {
      ADD2_UNROLL
      for (int j = 0; j < N; ++j) states[j].push(terms_at(j));
    }

    ADD2_FN void skip() {}
    ADD2_FN void fold(State other) { absorb(other); }

    ADD2_FN void absorb(State other) {
      sum = rounded_sum(sum, narrowed(other.sum)), dot = rounded_sum(dot, narrowed(other.dot));
    }

    static ADD2_FN float narrowed(float x) { return cast<float>(cast<Rounded>(x)); }
  };

  const float* means;  // Null for group_norm, which does not centre.

  ADD2_FN State start(uint32_t channel) const { return {0, 0, means ? means[channel] : 0}; }
};

// The gradients of the weight and the bias, and as [3, channels] the factors that the functors
// BatchNormBackward and ChannelsLastBatchNormBackward are given.
template <class P, bool IsChannelsLast>
struct BatchGradients {
  P *of_weight, *of_bias;
  float* factors;
  const float* inverse_deviations;
  const P* weight;
  int64_t channels;
  double inverse_count;

  template <class State>
  ADD2_FN void store(uint32_t channel, const State& sums) const {
    const auto product = [](float a, float b, float c, float d) {
      return rounded_product(rounded_product(rounded_product(a, b), c), d);
    };
    const float inverse = inverse_deviations[channel], share = inverse_count;
    of_weight[channel] = cast<P>(rounded_product(sums.dot, inverse));
    of_bias[channel] = cast<P>(sums.sum);
    factors[channel] = IsChannelsLast ? product(inverse, inverse, sums.dot, share)
                                      : product(sums.dot, share, inverse, inverse);
    factors[channels + channel] = sums.sum;
    factors[2 * channels + channel] = rounded_product(inverse, cast<float>(weight[channel]));
  }
};

}  // namespace add2::cuda
