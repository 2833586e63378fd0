// The maths functions that an expression may call. Where a derivative is a matter of convention
// (at a kink, at a tie, at 0^0), it is torch's.
#pragma once

#include "add2/expression/dual.h"

namespace add2::expression {

namespace functions {

constexpr Real kLn2 = Real(0.6931471805599453), kLn10 = Real(2.302585092994046);
constexpr Real kTwoOverRootPi = Real(1.1283791670955126);

// y is the result for x. Each function also goes by its C name for floats, such as expf.
#define ADD2_UNARY(name, result, derivative) \
  ADD2_FN Dual name(Dual a) {                \
    const Real x = a.value, y = result;      \
    return chain(y, a, Real(derivative));    \
  }                                          \
  ADD2_FN Dual name##f(Dual a) { return name(a); }

ADD2_UNARY(exp, exponential(x), y)
ADD2_UNARY(exp2, std::exp2(x), kLn2* y)
ADD2_UNARY(expm1, std::expm1(x), y + 1)
ADD2_UNARY(log, std::log(x), 1 / x)
ADD2_UNARY(log2, std::log2(x), 1 / (kLn2 * x))
ADD2_UNARY(log10, std::log10(x), 1 / (kLn10 * x))
ADD2_UNARY(log1p, std::log1p(x), 1 / (1 + x))
ADD2_UNARY(sqrt, std::sqrt(x), 1 / (2 * y))
ADD2_UNARY(rsqrt, 1 / std::sqrt(x), -y * y * y / 2)
ADD2_UNARY(cbrt, std::cbrt(x), 1 / (3 * y * y))
ADD2_UNARY(sin, std::sin(x), std::cos(x))
ADD2_UNARY(cos, std::cos(x), -std::sin(x))
ADD2_UNARY(tan, std::tan(x), 1 + y * y)
ADD2_UNARY(asin, std::asin(x), 1 / std::sqrt(1 - x * x))
ADD2_UNARY(acos, std::acos(x), -1 / std::sqrt(1 - x * x))
ADD2_UNARY(atan, std::atan(x), 1 / (1 + x * x))
ADD2_UNARY(sinh, std::sinh(x), std::cosh(x))
ADD2_UNARY(cosh, std::cosh(x), std::sinh(x))
ADD2_UNARY(tanh, std::tanh(x), 1 - y * y)
ADD2_UNARY(asinh, std::asinh(x), 1 / std::sqrt(x * x + 1))
ADD2_UNARY(acosh, std::acosh(x), 1 / std::sqrt(x * x - 1))
ADD2_UNARY(atanh, std::atanh(x), 1 / (1 - x * x))
ADD2_UNARY(erf, std::erf(x), kTwoOverRootPi* exponential(-x* x))
ADD2_UNARY(erfc, std::erfc(x), -kTwoOverRootPi* exponential(-x* x))
ADD2_UNARY(sigmoid, logistic(x), (1 - y) * y)
ADD2_UNARY(abs, std::fabs(x), (x > 0) - (x < 0))
ADD2_UNARY(fabs, std::fabs(x), (x > 0) - (x < 0))
ADD2_UNARY(floor, std::floor(x), 0)
ADD2_UNARY(ceil, std::ceil(x), 0)
ADD2_UNARY(trunc, std::trunc(x), 0)
ADD2_UNARY(round, std::round(x), 0)
ADD2_UNARY(rint, std::rint(x), 0)
#undef ADD2_UNARY

// z is the result for x and y.
#define ADD2_BINARY(name, result, by_x, by_y)        \
  ADD2_FN Dual name(Dual a, Dual b) {                \
    const Real x = a.value, y = b.value, z = result; \
    return chain(z, a, Real(by_x), b, Real(by_y));   \
  }                                                  \
  ADD2_FN Dual name##f(Dual a, Dual b) { return name(a, b); }

// The exponent is mostly a small literal, and then all but one branch is compiled away.
ADD2_FN Real power(Real x, Real y) {
  return y == 1 ? x : y == 2 ? x * x : y == 3 ? x * x * x : std::pow(x, y);
}

ADD2_BINARY(pow, power(x, y), y == 0 ? 0 : y * power(x, y - 1),
            x == 0 && y >= 0 ? 0 : z * std::log(x))
ADD2_BINARY(atan2, std::atan2(x, y), y / (x * x + y * y), -x / (x * x + y * y))
ADD2_BINARY(hypot, std::hypot(x, y), x / z, y / z)
ADD2_BINARY(fmod, std::fmod(x, y), 1, -std::trunc(x / y))
ADD2_BINARY(copysign, std::copysign(x, y), x == 0 ? 0 : z == x ? 1 : -1, 0)
ADD2_BINARY(fmax, std::fmax(x, y), z == x, z != x)
ADD2_BINARY(fmin, std::fmin(x, y), z == x, z != x)
// As torch.maximum and torch.minimum: a NaN wins, and a tie splits the gradient.
ADD2_BINARY(max, x > y || x != x ? x : y, x == y ? 0.5 : !(x < y), x == y ? 0.5 : !(x > y))
ADD2_BINARY(min, x < y || x != x ? x : y, x == y ? 0.5 : !(x > y), x == y ? 0.5 : !(x < y))
#undef ADD2_BINARY

ADD2_FN Dual relu(Dual x) { return x <= 0 ? 0 : x; }
ADD2_FN Dual clamp(Dual x, Dual low, Dual high) { return x > high ? high : x < low ? low : x; }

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
