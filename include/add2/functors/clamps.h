// torch's operators that keep an element or replace it. A NaN that they keep has its payload.
#pragma once

#include "add2/functors/moves.h"

namespace add2 {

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

// The two halves of a clamp. From 2.14 on, torch keeps a zero's sign.
template <class T>
ADD2_FN T at_least(T x, T low) {
  return x != x || (ADD2_TORCH >= 214 && x == low) ? x : greater(x, low);
}

template <class T>
ADD2_FN T at_most(T x, T high) {
  return x != x || (ADD2_TORCH >= 214 && x == high) ? x : lesser(x, high);
}

template <class T>
ADD2_FN Compute<T> value_of(T stored) {
  return cast<Compute<T>>(stored);
}

// The first operand that is a NaN, and failing that, the result.
template <class T, class... Rest>
ADD2_FN T unless_nan(Compute<T> result, T first, Rest... rest) {
  const bool is_nan = value_of(first) != value_of(first);
  if constexpr (sizeof...(Rest) == 0) {
    return is_nan ? first : cast<T>(result);
  } else {
    return is_nan ? first : unless_nan<T>(result, rest...);
  }
}

struct ClampMin : Selection<1> {
  Scalar low;

  template <class T>
  ADD2_FN T operator()(T x) const {
    return unless_nan<T>(at_least(value_of(x), low.as<Compute<T>>()), x);
  }
};

struct ClampMax : Selection<1> {
  Scalar high;

  template <class T>
  ADD2_FN T operator()(T x) const {
    return unless_nan<T>(at_most(value_of(x), high.as<Compute<T>>()), x);
  }
};

struct Clamp : Selection<1> {
  Scalar low, high;

  template <class T>
  ADD2_FN T operator()(T x) const {
    const Compute<T> raised = at_least(value_of(x), low.as<Compute<T>>());
    return unless_nan<T>(at_most(raised, high.as<Compute<T>>()), x);
  }
};

struct ClampByTensors : Selection<3> {
  template <class T>
  ADD2_FN T operator()(T x, T low, T high) const {
    const Compute<T> raised = at_least(value_of(x), value_of(low));
    return unless_nan<T>(at_most(raised, value_of(high)), x, low, high);
  }
};

struct Relu : Selection<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return ClampMin{{}, Scalar(0)}(x);
  }
};

struct Maximum : Selection<2> {
  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return unless_nan<T>(greater(value_of(a), value_of(b)), a, b);
  }
};

struct Minimum : Selection<2> {
  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return unless_nan<T>(lesser(value_of(a), value_of(b)), a, b);
  }
};

struct HardtanhBackward : Functor<2> {
  Scalar low, high;

  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    return x <= low.as<T>() || x >= high.as<T>() ? 0 : grad;
  }
};

// torch's kernels for lists pick another of two zeros, or of two NaNs, than its others do. They
// first multiply the second operand by 1, which on a GPU drops the payload of a float's NaN.
template <class T>
ADD2_FN T times_one(T x) {
  if constexpr (std::is_same_v<T, float>) return x != x ? bit_cast<float>(0x7FFFFFFFu) : x;
  return x;
}

struct ListMaximum : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return a != a || a > b ? a : times_one(b);
  }
};

struct ListMinimum : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return a != a || a < b ? a : times_one(b);
  }
};

struct MaskedFill : Selection<3> {
  template <class T>
  ADD2_FN T operator()(T x, bool mask, T value) const {
    return Where{}(mask, value, x);
  }
};

struct ThresholdBackward : Selection<3> {
  template <class T>
  ADD2_FN T operator()(T grad, T x, T threshold) const {
    return Where{}(value_of(x) <= value_of(threshold), T{}, grad);
  }
};

}  // namespace add2
