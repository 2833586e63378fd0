// The number type that add2.elementwise evaluates an expression in: a value and its slopes.
// Arithmetic on it applies the chain rule, which makes the derivatives.
//
// Being one concrete type, a Dual takes in any literal: `0.5 * x` and `x > 0 ? x : 0` stay in
// float.
#pragma once

#include "add2/arithmetic.h"
#include "add2/dtype.h"

namespace add2::expression {

enum class Pass { Value, Gradient, Tangent };

// The generated source defines these macros.
using Real = Compute<ADD2_COMMON>;
constexpr Pass kPass = Pass::ADD2_PASS;
constexpr int kChosen = ADD2_CHOSEN;  // Bit i: input i needs its gradient, or has a tangent.
constexpr int kSlopes = ADD2_SLOPES;

struct Dual {
  Real value;
  // A slope that is flat is left out of products, where an infinite factor would turn it into NaN.
  // The compiler works most of these flags out, and drops the arithmetic.
  Real slope[kSlopes + 1] = {};
  bool varies[kSlopes + 1] = {};

  // The second parameter asks for a number, and keeps every other type out.
  template <class T, class = decltype(static_cast<void (*)(Real)>(nullptr)(T{}))>
  ADD2_FN Dual(T constant) : value(Real(constant)) {}

  ADD2_FN explicit operator bool() const { return value != 0; }
};

// A function's derivative by one of its arguments.
struct Derivative {
  Real factor;
  bool is_flat;

  ADD2_FN Derivative(Real value, bool flat = false) : factor(value), is_flat(flat) {}
};

// For a function that picks one of its arguments, or is constant.
ADD2_FN Derivative only_if(bool picked, Real factor = 1) { return {factor, !picked}; }

// Adds what comes through `argument` to the slopes of `result`.
ADD2_FN void follow(Dual& result, const Dual& argument, Derivative by) {
  static_for<0, kSlopes>([&](auto i) {
    const Real more = by.factor * argument.slope[i];
    const bool counts = argument.varies[i] && !by.is_flat;
    result.slope[i] = !counts ? result.slope[i] : result.varies[i] ? result.slope[i] + more : more;
    result.varies[i] |= counts;
  });
}

// A function's result, given its value and its derivatives by its arguments.
ADD2_FN Dual chain(Real value, const Dual& a, Derivative by_a, const Dual& b = 0,
                   Derivative by_b = 0) {
  Dual result = value;
  follow(result, a, by_a);
  follow(result, b, by_b);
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
