// torch's arithmetic operators, as its CUDA kernels round them. A product is never left for the
// compiler to fuse into whatever follows, so these can be chained.
#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

struct Mul : Functor<2> {
  template <class T>
  static constexpr bool kSupports = kind_of<T> != Kind::Complex;
  static constexpr bool kIsCheap = true;

  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    if constexpr (kind_of<T> == Kind::Floating) {
      return rounded_product(a, b);
    } else {
      return T(Wrapping<T>(a) * Wrapping<T>(b));
    }
  }
};

struct Div : Functor<2> {
  // On a GPU torch multiplies by a number's reciprocal. Asking for numbers would cost 4%.
  static constexpr bool kTakesNumbers = false;

  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return a / b;
  }
};

struct Neg : Functor<1> {
  template <class T>
  static constexpr bool kSupports = kind_of<T> == Kind::Floating || kind_of<T> == Kind::Integer;
  static constexpr bool kSetsSignBit = true;

  template <class T>
  ADD2_FN T operator()(T x) const {
    if constexpr (kind_of<T> == Kind::Floating) {
      return -x;
    } else {
      return T(0 - Wrapping<T>(x));
    }
  }
};

struct Addcmul : Functor<3> {
  static constexpr bool kTakesNumbers = false, kIsForCpus = false;

  Scalar value;

  template <class T>
  ADD2_FN T operator()(T input, T a, T b) const {
    const T scale = value.as<T>();
    return scale == 1 ? std::fma(a, b, input) : std::fma(scale, rounded_product(a, b), input);
  }
};

ADD2_BUILT_IN(Mul, Uniform<kLayoutRoutes | kFlatWithNumbers, BFloat16>,
              Uniform<kBasicRoutes | kFlatWithNumbers, Half, float>,
              Mixed<kBasicRoutes, float, float, BFloat16, float>,
              Mixed<kBasicRoutes, float, float, float, BFloat16>,
              Mixed<kBasicRoutes, float, float, Half, float>,
              Mixed<kBasicRoutes, float, float, float, Half>)
ADD2_BUILT_IN(Div, Uniform<kBasicRoutes, BFloat16, Half, float>)
ADD2_BUILT_IN(Neg, Uniform<kSlicingRoutes, BFloat16>, Uniform<kBasicRoutes, Half, float>)
ADD2_BUILT_IN(Addcmul, Uniform<kBasicRoutes, BFloat16, Half, float>)

}  // namespace add2
