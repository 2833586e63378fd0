// The pointwise parts of torch's norms and softmax, as its CUDA kernels round them. They compute in
// float, and are given the results of device/orders.h.
#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

struct MeanOfMoments : Functor<1> {
  ADD2_FN float operator()(int64_t moments) const { return bit_cast<Array<float, 2>>(moments)[0]; }
};

struct InverseDeviation : Functor<1> {
  Scalar length, epsilon;

  ADD2_FN float operator()(float squares) const {
    return inverse_root(rounded_sum(squares / length.as<float>(), epsilon.as<float>()));
  }

  ADD2_FN float operator()(int64_t moments) const {
    return (*this)(bit_cast<Array<float, 2>>(moments)[1]);
  }
};

struct LayerNorm : Functor<5> {
  ADD2_FN float operator()(float x, float mean, float inverse) const {
    return rounded_product(inverse, x - mean);
  }

  ADD2_FN float operator()(float x, float mean, float inverse, float weight) const {
    return rounded_product(weight, (*this)(x, mean, inverse));
  }

  ADD2_FN float operator()(float x, float mean, float inverse, float weight, float bias) const {
    return std::fma(weight, (*this)(x, mean, inverse), bias);
  }
};

struct RmsNorm : Functor<3> {
  ADD2_FN float operator()(float x, float inverse) const { return rounded_product(inverse, x); }

  ADD2_FN float operator()(float x, float inverse, float weight) const {
    return rounded_product(weight, (*this)(x, inverse));
  }
};

// `centred` is x - mean, or for rms_norm x. The sums are of grad * weight, which rms_norm lacks,
// and of that times the normalised x.
struct NormBackward : Functor<6> {
  Scalar length;

  ADD2_FN float operator()(float grad, float centred, float inverse, float weight,
                           float weighted_sum, float sum = 0) const {
    const float n = length.as<float>();
    const float correction = rounded_product(rounded_product(centred, inverse), weighted_sum);
    const float scaled = rounded_sum(std::fma(grad, rounded_product(n, weight), -correction), -sum);
    return rounded_product(scaled, rounded_product(1 / n, inverse));
  }
};

struct Scaled : Functor<1> {
  Scalar factor;

  ADD2_FN float operator()(float x) const { return rounded_product(x, factor.as<float>()); }
};

struct Difference : Functor<2> {
  ADD2_FN float operator()(float a, float b) const { return rounded_sum(a, -b); }
};

// part / sum, correctly rounded, for a part of at most 1 and a sum from 1 to 2^14. A GPU's division
// would branch for each element. Here the reciprocal is taken once for all of a thread's, and the
// remainder is scaled up so that it cannot underflow.
struct Share : Functor<2> {
  ADD2_FN float operator()(float part, float sum) const {
    constexpr float kUp = 0x1p64f, kDown = 0x1p-64f;
    const float inverse = easy_reciprocal(sum);
    const float rest = rounded_product(std::fma(-sum, inverse, 1.f), inverse);
    const float estimate =
        rounded_product(std::fma(part, inverse * kUp, rounded_product(part, rest * kUp)), kDown);
    const float remainder = std::fma(-estimate, sum * kUp, part * kUp);
    // Only a whole sum can put a quotient halfway between two subnormals. The estimate is then
    // right, and so the correction must fall just short.
    const float step = inverse * (sum == std::rint(sum) ? kDown * (1 - 0x1p-20f) : kDown);
    return std::fma(remainder, step, estimate);
  }

  // In attention, a row that is masked throughout gives zeros.
  ADD2_FN float operator()(float part, float sum, float peak) const {
    return peak == -INFINITY ? 0 : (*this)(part, sum);
  }
};

// So that a row with a NaN is not taken for a masked one.
struct NanAsInfinity : Functor<1> {
  ADD2_FN float operator()(float x) const { return std::fmin(x, INFINITY); }
};

struct LogShare : Functor<2> {
  ADD2_FN float operator()(float shifted, float sum) const {
    return rounded_sum(shifted, -std::log(sum));
  }
};

// The two for long rows, whose sums may be too large for Share.
struct Softmax : Functor<3> {
  ADD2_FN float operator()(float x, float peak, float sum) const {
    return std::exp(Difference()(x, peak)) / sum;
  }
};

struct LogSoftmax : Functor<3> {
  ADD2_FN float operator()(float x, float peak, float sum) const {
    return LogShare()(Difference()(x, peak), sum);
  }
};

struct LogSoftmaxBackward : Functor<3> {
  ADD2_FN float operator()(float grad, float output, float sum) const {
    return std::fma(-std::exp(output), sum, grad);
  }
};

struct SoftmaxBackward : Functor<3> {
  ADD2_FN float operator()(float grad, float share, float sum) const {
    return std::fma(-share, sum, grad);
  }
};

struct ScaleAndShift : Functor<3> {
  ADD2_FN float operator()(float x, float scale, float shift) const {
    return std::fma(scale, x, shift);
  }
};

struct GroupNormBackward : Functor<5> {
  ADD2_FN float operator()(float grad, float x, float scale, float slope, float shift) const {
    return rounded_sum(std::fma(scale, grad, rounded_product(slope, x)), shift);
  }
};

struct BatchNorm : Functor<5> {
  ADD2_FN float operator()(float x, float mean, float inverse, float weight, float bias) const {
    return std::fma(rounded_product(weight, x - mean), inverse, bias);
  }
};

struct InverseOfVariance : Functor<2> {
  ADD2_FN float operator()(float variance, float epsilon) const {
    return inverse_root(rounded_sum(variance, epsilon));
  }
};

// With running statistics, where nothing needs the inverse deviation to be stored.
struct BatchNormOfVariance : Functor<6> {
  ADD2_FN float operator()(float x, float mean, float variance, float weight, float bias,
                           float epsilon) const {
    return BatchNorm()(x, mean, InverseOfVariance()(variance, epsilon), weight, bias);
  }
};

// `sum` is that of the gradient over a channel, and `share` the reciprocal of its count.
struct BatchNormBackward : Functor<7> {
  ADD2_FN float operator()(float grad, float x, float mean, float slope, float sum, float scale,
                           float share) const {
    const float projected = std::fma(-slope, x - mean, grad);
    return rounded_product(rounded_sum(projected, -rounded_product(sum, share)), scale);
  }
};

struct ChannelsLastBatchNormBackward : Functor<7> {
  ADD2_FN float operator()(float grad, float x, float mean, float slope, float sum, float scale,
                           float share) const {
    return rounded_product(std::fma(-slope, x - mean, std::fma(-sum, share, grad)), scale);
  }
};

// For amax. It takes an element to a float and back with a NaN's payload, which a GPU's casts lose.
template <class T>
struct WithPayload : Functor<1> {
  static constexpr bool kSelects = true;

  ADD2_FN T operator()(float x) const {
    const uint32_t bits = bit_cast<uint32_t>(x);
    if constexpr (std::is_same_v<T, Half>) {
      return x != x ? Half{uint16_t((bits >> 16 & 0xFC00) | (bits >> 13 & 0x3FF))}
                    : narrow<Half>(x);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return {uint16_t(bits >> 16)};
    } else {
      return x;
    }
  }

  ADD2_FN float operator()(BFloat16 x) const { return widen(x); }

  ADD2_FN float operator()(Half x) const {
    const uint32_t nan = (x.bits & 0x8000u) << 16 | 0x7F800000u | (x.bits & 0x3FFu) << 13;
    return (x.bits & 0x7FFF) > 0x7C00 ? bit_cast<float>(nan) : widen(x);
  }
};

}  // namespace add2
