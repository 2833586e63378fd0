#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

// a + alpha * b. Each fused multiply-add stands where it does in torch's CUDA kernel.
struct Add : Functor<2> {
  template <class T>
  static constexpr bool kSupports = true;
  static constexpr bool kIsCheap = true, kHasWordForm = true;

  Scalar alpha;
  bool is_plain_sum = false;  // NumPy's a + b. torch multiplies even by 1 + 0j: inf turns into NaN.
  bool keeps_nan_of_b = false;  // Where two float64 NaNs meet on a GPU. Otherwise a's is kept.

  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    const T scale = alpha.as<T>();
    if constexpr (kind_of<T> == Kind::Boolean) {
      return a | (scale & b);
    } else if constexpr (kind_of<T> == Kind::Integer) {
      return T(Wrapping<T>(a) + Wrapping<T>(scale) * Wrapping<T>(b));
    } else if constexpr (kind_of<T> == Kind::Floating) {
#ifdef __CUDA_ARCH__
      if (const T kept = keeps_nan_of_b ? b : a; sizeof(T) == 8 && kept != kept) a = b = kept;
#endif
      return std::fma(scale, b, a);
    } else {
      if (is_plain_sum) return {a.re + b.re, a.im + b.im};
      const T scaled{std::fma(scale.re, b.re, -(scale.im * b.im)),
                     std::fma(scale.re, b.im, scale.im * b.re)};
      const bool swap = sizeof(T) == 16 && keeps_nan_of_b;
      const T first = swap ? scaled : a, second = swap ? a : scaled;
      return {ordered_sum(first.re, second.re), ordered_sum(first.im, second.im)};
    }
  }

  // One byte at a time, a GPU runs out of integer units before it runs out of bandwidth.
  template <class T>
  ADD2_FN uint32_t on_words(uint32_t a, uint32_t b) const {
    const uint32_t scale = uint8_t(alpha.as<T>());
    if constexpr (kind_of<T> == Kind::Boolean) {
      constexpr uint32_t kLowBits = 0x7F7F7F7F;
      const uint32_t either = a | b * scale;
      return ((((either & kLowBits) + kLowBits) | either) & ~kLowBits) >> 7;
    } else {
      // Every other byte, so that each has room for its carry.
      constexpr uint32_t kEven = 0x00FF00FF, kOdd = ~kEven;
      return (((a & kEven) + scale * (b & kEven)) & kEven) |
             (((a & kOdd) + scale * (b & kOdd)) & kOdd);
    }
  }
};

}  // namespace add2
