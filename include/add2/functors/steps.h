// What the programs of add2.fuse are written in: the built-in functors, and the smaller operators
// of torch as its CUDA kernels round them.
#pragma once

#include "add2/functors/activations.h"
#include "add2/functors/arithmetic.h"
#include "add2/functors/lerp.h"

namespace add2::steps {

// A sum that takes in no product from the step before.
template <class T>
ADD2_FN T sum(T a, T b) {
  if constexpr (kind_of<T> != Kind::Floating) {
    return T(Wrapping<T>(a) + Wrapping<T>(b));
  } else {
#ifdef __CUDA_ARCH__
    return sizeof(T) == 4 ? T(__fadd_rn(a, b)) : T(__dadd_rn(a, b));
#else
    return a + b;
#endif
  }
}

// a + scale * b.
template <class T>
ADD2_FN T scaled_sum(T a, T scale, T b) {
  if constexpr (kind_of<T> == Kind::Floating) {
    return std::fma(scale, b, a);
  } else {
    return sum(a, Mul{}(scale, b));
  }
}

// On its own, a GPU changes a float's sign by an addition, which gives every NaN one payload. In a
// chain it might only flip the bit.
template <class T>
ADD2_FN T with_plain_nan(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) return x != x ? bit_cast<float>(0x7FFFFFFF) : x;
#endif
  return x;
}

template <class T>
ADD2_FN T magnitude(T x) {
  if constexpr (kind_of<T> == Kind::Floating) {
    return std::fabs(x);
  } else {
    return x < 0 ? Neg{}(x) : x;
  }
}

template <class T>
ADD2_FN T greater(T a, T b) {
  if constexpr (kind_of<T> == Kind::Floating) {
    return std::fmax(a, b);
  } else {
    return a < b ? b : a;
  }
}

template <class T>
ADD2_FN T lesser(T a, T b) {
  if constexpr (kind_of<T> == Kind::Floating) {
    return std::fmin(a, b);
  } else {
    return b < a ? b : a;
  }
}

// The two halves of clamp by numbers. From 2.14 on, torch keeps a zero's sign.
template <class T>
ADD2_FN T at_least(T x, T low) {
  return x != x || (ADD2_TORCH >= 214 && x == low) ? x : greater(x, low);
}

template <class T>
ADD2_FN T at_most(T x, T high) {
  return x != x || (ADD2_TORCH >= 214 && x == high) ? x : lesser(x, high);
}

// Of two neighbours in memory that were loaded as one integer.
template <class T, class Both>
ADD2_FN T half_of(Both both, int which) {
  return bit_cast<Array<T, 2>>(both)[which];
}

template <class Both, class T, class Value>
ADD2_FN Both paired(Value first, Value second) {
  if constexpr (is_float16<T> && std::is_same_v<Value, float>) {
    return Both(narrow_pair<T>(first, second));
  } else {
    return bit_cast<Both>(Array<T, 2>{cast<T>(first), cast<T>(second)});
  }
}

}  // namespace add2::steps
