// Arithmetic that functors need in a particular form.
#pragma once

#include "add2/portable.h"

namespace add2 {

// Unsigned, so that an integer overflow wraps as it does in torch.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// A product that is rounded on its own: nvcc would fuse a plain one into the next addition.
template <class T>
ADD2_FN T rounded_product(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

// A sum that takes in no product from the step before.
template <class T>
ADD2_FN T rounded_sum(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    return __fadd_rn(a, b);
  } else {
    return __dadd_rn(a, b);
  }
#else
  return a + b;
#endif
}

// 1 / x, correctly rounded, for an x from 1 to 2^24. A GPU's own division would test for others.
ADD2_FN float easy_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return std::fma(estimate, -std::fma(x, estimate, -1.f), estimate);
#else
  return 1 / x;
#endif
}

// a / b, correctly rounded, from 1 / b. That holds for a b from 1 to 2^24, and an a that passes the
// test below: one whose remainder can neither underflow nor overflow.
ADD2_FN float easy_quotient(float a, float b, float inverse) {
  const float estimate = rounded_product(a, inverse);
  return std::fma(std::fma(-estimate, b, a), inverse, estimate);
}

ADD2_FN bool has_easy_quotients(float a) {
  return (std::fabs(a) > 1e-22f && std::fabs(a) < 1e37f) || bit_cast<uint32_t>(a) == 0;
}

// a + b. Of two float64 NaNs a GPU keeps the one that the compiler happened to put first; this
// keeps a. Narrower NaNs all come out alike.
template <class T>
ADD2_FN T ordered_sum(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, double>) return a + (a != a ? a : b);
#endif
  return a + b;
}

template <class T>
ADD2_FN T inverse_root(T x) {
#ifdef __CUDA_ARCH__
  return ::rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// e^x within an ulp or two, without a call or a branch, so that CPU loops over it are vectorised.
template <class T>
ADD2_FN T exponential(T x) {
#ifdef __CUDA_ARCH__
  return std::exp(x);
#else
  constexpr bool kSingle = std::is_same_v<T, float>;
  using Bits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  constexpr int kMantissaBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  constexpr T kRange = kSingle ? 110 : 750;  // Past this, the result is 0 or infinite anyway.
  x = x < -kRange ? -kRange : x;
  x = x > kRange ? kRange : x;

  // x = n ln 2 + r. Adding kRounder leaves n in the low bits. ln 2 comes in two parts.
  constexpr T kRounder = T(3) * T(Bits{1} << (kMantissaBits - 1));
  const T shifted = std::fma(x, T(1.4426950408889634), kRounder), n = shifted - kRounder;
  T r = std::fma(n, T(-0.6931471805599453), x);
  r = std::fma(n, T(kSingle ? 1.904654299957768e-09 : -2.3190468138462996e-17), r);

  // Taylor's series by Horner's rule.
  constexpr int kDegree = kSingle ? 7 : 13;
  double coefficient = 1 / (kSingle ? 5040.0 : 6227020800.0);
  T sum = T(coefficient);
  static_for<0, kDegree>([&](auto i) { sum = std::fma(sum, r, T(coefficient *= kDegree - i)); });

  // 2^n in two factors, since one would leave the exponent's range before the result does.
  const Bits biased = bit_cast<Bits>(shifted) - bit_cast<Bits>(kRounder) + 2 * kBias;
  const Bits half = biased >> 1;
  return sum * bit_cast<T>(Bits(half << kMantissaBits)) *
         bit_cast<T>(Bits((biased - half) << kMantissaBits));
#endif
}

// An overflow in the denominator gives 0, the right limit, so no input needs a special case.
template <class T>
ADD2_FN T logistic(T x) {
#ifdef __CUDA_ARCH__
  // Good to 2 ulp. Exact division would make a 16-bit sigmoid wait for arithmetic, not memory.
  if constexpr (std::is_same_v<T, float>) return __fdividef(1, 1 + exponential(-x));
#endif
  return 1 / (1 + exponential(-x));
}

}  // namespace add2
