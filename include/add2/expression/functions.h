// The maths functions that an expression may call. Where a derivative is a matter of convention
// (at a kink, a tie, 0^0 or a NaN), it is torch's, whose gradients and tangents do not always
// agree.
#pragma once

#include "add2/expression/dual.h"
#include "add2/expression/vector_math.h"

namespace add2::expression {

namespace functions {

constexpr Real kLn2 = Real(0.6931471805599453), kLn10 = Real(2.302585092994046);
constexpr Real kTwoOverRootPi = Real(1.1283791670955126);

// y is the result for x. Each function also goes by its C name for floats, such as expf.
#define ADD2_UNARY(name, result, derivative) \
  ADD2_FN Dual name(Dual a) {                \
    const Real x = a.value, y = result;      \
    return chain(y, a, derivative);          \
  }                                          \
  ADD2_FN Dual name##f(Dual a) { return name(a); }

ADD2_UNARY(exp, exponential(x), y)
ADD2_UNARY(exp2, maths::exp2(x), kLn2* y)
ADD2_UNARY(expm1, maths::expm1(x), y + 1)
ADD2_UNARY(log, maths::log(x), 1 / x)
ADD2_UNARY(log2, maths::log2(x), 1 / (kLn2 * x))
ADD2_UNARY(log10, maths::log10(x), 1 / (kLn10 * x))
ADD2_UNARY(log1p, maths::log1p(x), 1 / (1 + x))
ADD2_UNARY(sqrt, std::sqrt(x), 1 / (2 * y))
ADD2_UNARY(rsqrt, 1 / std::sqrt(x), -y * y * y / 2)
ADD2_UNARY(cbrt, maths::cbrt(x), 1 / (3 * y * y))
ADD2_UNARY(sin, maths::sin(x), maths::cos(x))
ADD2_UNARY(cos, maths::cos(x), -maths::sin(x))
ADD2_UNARY(tan, maths::tan(x), 1 + y * y)
ADD2_UNARY(asin, maths::asin(x), 1 / std::sqrt(1 - x * x))
ADD2_UNARY(acos, maths::acos(x), -1 / std::sqrt(1 - x * x))
ADD2_UNARY(atan, maths::atan(x), 1 / (1 + x * x))
ADD2_UNARY(sinh, maths::sinh(x), maths::cosh(x))
ADD2_UNARY(cosh, maths::cosh(x), maths::sinh(x))
ADD2_UNARY(tanh, maths::tanh(x), 1 - y * y)
ADD2_UNARY(asinh, maths::asinh(x), 1 / std::sqrt(x * x + 1))
ADD2_UNARY(acosh, maths::acosh(x), 1 / std::sqrt(x * x - 1))
ADD2_UNARY(atanh, maths::atanh(x), 1 / (1 - x * x))
ADD2_UNARY(erf, maths::erf(x), kTwoOverRootPi* exponential(-x* x))
ADD2_UNARY(erfc, maths::erfc(x), -kTwoOverRootPi* exponential(-x* x))
ADD2_UNARY(sigmoid, logistic(x), (1 - y) * y)
ADD2_UNARY(abs, std::fabs(x), Real((x > 0) - (x < 0)))
ADD2_UNARY(fabs, std::fabs(x), Real((x > 0) - (x < 0)))
ADD2_UNARY(floor, std::floor(x), only_if(false))
ADD2_UNARY(ceil, std::ceil(x), only_if(false))
ADD2_UNARY(trunc, std::trunc(x), only_if(false))
ADD2_UNARY(round, std::round(x), only_if(false))
ADD2_UNARY(rint, std::rint(x), only_if(false))
#undef ADD2_UNARY

// z is the result for x and y.
#define ADD2_BINARY(name, result, by_x, by_y)        \
  ADD2_FN Dual name(Dual a, Dual b) {                \
    const Real x = a.value, y = b.value, z = result; \
    return chain(z, a, by_x, b, by_y);               \
  }                                                  \
  ADD2_FN Dual name##f(Dual a, Dual b) { return name(a, b); }

// The exponent is mostly a small literal, and then all but one branch is compiled away.
ADD2_FN Real power(Real x, Real y) {
  return y == 1 ? x : y == 2 ? x * x : y == 3 ? x * x * x : maths::pow(x, y);
}

constexpr bool kIsTangent = kPass == Pass::Tangent;

// From 2.14 on, fmax, fmin and clamp share a gradient out between equal arguments.
constexpr bool kSplitsTies = ADD2_TORCH >= 214;

// By an argument that `wins`, or is one of two that `tie`.
ADD2_FN Derivative by_choice(bool wins, bool tie) {
  return only_if(wins || tie, tie ? Real(0.5) : 1);
}

// atan2's gradient at the origin is 0.
ADD2_FN Real over_norm(Real top, Real x, Real y) {
  const Real norm = x * x + y * y;
  return !kIsTangent && norm == 0 ? 0 : top / norm;
}

ADD2_FN bool fmax_picks_x(Real x, Real y) { return (kIsTangent ? x > y : x >= y) || y != y; }
ADD2_FN bool fmin_picks_x(Real x, Real y) { return x <= y || y != y; }

ADD2_BINARY(pow, power(x, y), only_if(y != 0, y* power(x, y - 1)),
            x == 0 && y >= 0 ? 0 : z * maths::log(x))
ADD2_BINARY(atan2, maths::atan2(x, y), over_norm(y, x, y), over_norm(-x, x, y))
ADD2_BINARY(hypot, maths::hypot(x, y), x / z, y / z)
ADD2_BINARY(fmod, std::fmod(x, y), 1, -std::trunc(x / y))
ADD2_BINARY(copysign, std::copysign(x, y), x == 0 ? 0 : z / x, only_if(false))
ADD2_BINARY(fmax, std::fmax(x, y), by_choice(fmax_picks_x(x, y), kSplitsTies&& x == y),
            by_choice(!fmax_picks_x(x, y), kSplitsTies&& x == y))
ADD2_BINARY(fmin, std::fmin(x, y), by_choice(fmin_picks_x(x, y), kSplitsTies&& x == y),
            by_choice(!fmin_picks_x(x, y), kSplitsTies&& x == y))
// As torch.maximum and torch.minimum, a NaN wins.
ADD2_BINARY(max, x > y || x != x ? x : y, by_choice(kIsTangent ? x > y : !(x < y), x == y),
            by_choice(!(x > y), x == y))
ADD2_BINARY(min, x < y || x != x ? x : y, by_choice(kIsTangent ? x < y : !(x > y), x == y),
            by_choice(!(x < y), x == y))
#undef ADD2_BINARY

ADD2_FN Dual relu(Dual x) { return x <= 0 ? 0 : x; }

// Where the bounds cross, the upper one wins.
ADD2_FN Dual clamp(Dual input, Dual lower, Dual upper) {
  const Real x = input.value, low = lower.value, high = upper.value;
  const bool is_outside = x < low || x > high || (kIsTangent && low > high);
  const bool takes_x = kSplitsTies || kIsTangent ? !is_outside : x >= low && x <= high;
  const bool takes_low = x < low && (kIsTangent    ? !(low > high)
                                     : kSplitsTies ? low <= high
                                                   : low < high);
  const bool takes_high = low > high || (x > high && (kIsTangent || !kSplitsTies || low == low));
  const bool ties_low = kSplitsTies && x == low && low < high;
  const bool ties_high = kSplitsTies && x == high && low < high;

  Dual result = min(max(Dual(x), low), high);
  follow(result, input, by_choice(takes_x, ties_low || ties_high));
  follow(result, lower, by_choice(takes_low, ties_low));
  follow(result, upper, by_choice(takes_high, ties_high));
  return result;
}

ADD2_FN Dual fma(Dual a, Dual b, Dual c) {
  Dual result = a * b + c;
  result.value = std::fma(a.value, b.value, c.value);
  return result;
}

ADD2_FN bool isnan(Dual x) { return x.value != x.value; }
ADD2_FN bool isinf(Dual x) { return std::fabs(x.value) == Real(INFINITY); }
ADD2_FN bool isfinite(Dual x) { return std::fabs(x.value) < Real(INFINITY); }

// An expression is compiled in this namespace, where std::exp is the exp above.
namespace std = functions;

}  // namespace functions
}  // namespace add2::expression
