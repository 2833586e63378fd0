// The number type that add2.elementwise evaluates an expression in: a value, and its derivative by
// each input. Arithmetic on it applies the chain rule, which makes the backward pass.
//
// A build defines ADD2_REAL (float or double) and ADD2_SLOPES (0 for the forward pass). Being one
// concrete type, a Dual takes in any literal: `0.5 * x` and `x > 0 ? x : 0` stay in float.
#pragma once

#include "add2/arithmetic.h"

namespace add2::expression {

using Real = ADD2_REAL;
constexpr int kSlopes = ADD2_SLOPES;

struct Dual {
  Real value;
  // A slope that is known to be zero is left out of products, where an infinite factor would turn
  // it into NaN. The compiler works most of these flags out, and drops the arithmetic.
  Real slope[kSlopes + 1] = {};
  bool varies[kSlopes + 1] = {};

  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  ADD2_FN Dual(T constant) : value(Real(constant)) {}

  static ADD2_FN Dual input(int index, Real value) {
    Dual x = value;
    if constexpr (kSlopes > 0) x.slope[index] = 1, x.varies[index] = true;
    return x;
  }

  ADD2_FN explicit operator bool() const { return value != 0; }
};

// A function's result, given its value and its derivatives by its arguments.
ADD2_FN Dual chain(Real value, const Dual& a, Real by_a, const Dual& b = 0, Real by_b = 0) {
  Dual result = value;
  static_for<0, kSlopes>([&](auto i) {
    const Real from_a = by_a * a.slope[i], from_b = by_b * b.slope[i];
    result.slope[i] =
        a.varies[i] ? (b.varies[i] ? from_a + from_b : from_a) : (b.varies[i] ? from_b : 0);
    result.varies[i] = a.varies[i] || b.varies[i];
  });
  return result;
}

ADD2_FN Dual operator+(Dual a) { return a; }
ADD2_FN Dual operator-(Dual a) { return chain(-a.value, a, -1); }
ADD2_FN Dual operator+(Dual a, Dual b) { return chain(a.value + b.value, a, 1, b, 1); }
ADD2_FN Dual operator-(Dual a, Dual b) { return chain(a.value - b.value, a, 1, b, -1); }
ADD2_FN Dual operator*(Dual a, Dual b) { return chain(a.value * b.value, a, b.value, b, a.value); }

ADD2_FN Dual operator/(Dual a, Dual b) {
  const Real quotient = a.value / b.value, reciprocal = 1 / b.value;
  return chain(quotient, a, reciprocal, b, -quotient * reciprocal);
}

ADD2_FN bool operator==(Dual a, Dual b) { return a.value == b.value; }
ADD2_FN bool operator!=(Dual a, Dual b) { return a.value != b.value; }
ADD2_FN bool operator<(Dual a, Dual b) { return a.value < b.value; }
ADD2_FN bool operator>(Dual a, Dual b) { return a.value > b.value; }
ADD2_FN bool operator<=(Dual a, Dual b) { return a.value <= b.value; }
ADD2_FN bool operator>=(Dual a, Dual b) { return a.value >= b.value; }

}  // namespace add2::expression
