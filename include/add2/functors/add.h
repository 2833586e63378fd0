#pragma once

#include "add2/functor.h"

namespace add2 {

// a + alpha * b. Each fused multiply-add stands where it does in torch's CUDA kernel.
struct Add : Functor<2> {
  template <class T>
  static constexpr bool kSupports = true;

  Scalar alpha;

  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    const T scale = alpha.as<T>();
    if constexpr (kind_of<T> == Kind::Boolean) {
      return a | (scale & b);
    } else if constexpr (kind_of<T> == Kind::Integer) {
      using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
      return T(Wrapping(a) + Wrapping(scale) * Wrapping(b));
    } else if constexpr (kind_of<T> == Kind::Floating) {
      return std::fma(scale, b, a);
    } else {
      return {a.re + std::fma(scale.re, b.re, -(scale.im * b.im)),
              a.im + std::fma(scale.re, b.im, scale.im * b.re)};
    }
  }
};

}  // namespace add2
