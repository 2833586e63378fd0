// The rest of torch's pointwise maths, as its CUDA kernels round it. Only add2.fuse calls these, so
// none is built ahead of time.
#pragma once

#include "add2/functors/add.h"
#include "add2/functors/arithmetic.h"
#include "add2/functors/clamps.h"
#include "add2/functors/lerp.h"

namespace add2 {

#define ADD2_UNARY(Op, expression)    \
  struct Op : Functor<1> {            \
    template <class T>                \
    ADD2_FN T operator()(T x) const { \
      return T(expression);           \
    }                                 \
  };
ADD2_UNARY(Exp, std::exp(x))
ADD2_UNARY(Exp2, std::exp2(x))
ADD2_UNARY(Expm1, std::expm1(x))
ADD2_UNARY(Log, std::log(x))
ADD2_UNARY(Log2, std::log2(x))
ADD2_UNARY(Log10, std::log10(x))
ADD2_UNARY(Log1p, std::log1p(x))
ADD2_UNARY(Sqrt, std::sqrt(x))
ADD2_UNARY(Rsqrt, inverse_root(x))
ADD2_UNARY(Reciprocal, 1 / x)
ADD2_UNARY(Sin, std::sin(x))
ADD2_UNARY(Cos, std::cos(x))
ADD2_UNARY(Tan, std::tan(x))
ADD2_UNARY(Asin, std::asin(x))
ADD2_UNARY(Acos, std::acos(x))
ADD2_UNARY(Atan, std::atan(x))
ADD2_UNARY(Sinh, std::sinh(x))
ADD2_UNARY(Cosh, std::cosh(x))
ADD2_UNARY(Asinh, std::asinh(x))
ADD2_UNARY(Acosh, std::acosh(x))
ADD2_UNARY(Atanh, std::atanh(x))
ADD2_UNARY(Erf, std::erf(x))
ADD2_UNARY(Erfc, std::erfc(x))
ADD2_UNARY(Floor, std::floor(x))
ADD2_UNARY(Ceil, std::ceil(x))
ADD2_UNARY(Trunc, std::trunc(x))
ADD2_UNARY(Round, std::rint(x))
ADD2_UNARY(Sign, (0 < x) - (x < 0))
ADD2_UNARY(Mish, rounded_product(x, std::tanh(std::log1p(std::exp(x)))))
#undef ADD2_UNARY

struct Abs : Functor<1> {
  static constexpr bool kSetsSignBit = true;

  template <class T>
  ADD2_FN T operator()(T x) const {
    if constexpr (kind_of<T> == Kind::Floating) {
      return std::fabs(x);
    } else {
      return x < 0 ? Neg{}(x) : x;
    }
  }
};

struct Sub : Functor<2> {
  Scalar alpha;

  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return Add{{}, Scalar(Neg{}(alpha.as<T>()))}(a, b);
  }
};

struct Rsub : Functor<2> {
  Scalar alpha;

  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return Sub{{}, alpha}(b, a);
  }
};

struct Addcdiv : Functor<3> {
  Scalar value;

  template <class T>
  ADD2_FN T operator()(T input, T a, T b) const {
    return std::fma(value.as<T>(), a / b, input);
  }
};

struct LerpByTensor : Functor<3> {
  template <class T>
  ADD2_FN T operator()(T start, T end, T weight) const {
    return Lerp{{}, Scalar(weight), nullptr}(start, end);
  }
};

struct Atan2 : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return std::atan2(a, b);
  }
};

struct Pow : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T base, T exponent) const {
    return std::pow(base, exponent);
  }
};

// Powers by a number are taken in the tensor's own dtype, to which the exponent is rounded too.
struct PowByNumber : Functor<1> {
  DType dtype;
  Scalar exponent;

  template <class T>
  ADD2_FN T operator()(T x) const {
    return Pow{}(x, round_to(dtype, exponent.as<T>()));
  }
};

template <int Exponent>
struct Power : Functor<1> {
  DType dtype;

  template <class T>
  ADD2_FN T operator()(T x) const {
    static_assert(Exponent == 2 || Exponent == 3 || Exponent == -2);
    const T square = round_to(dtype, rounded_product(x, x));
    return Exponent == 2 ? square : Exponent == 3 ? rounded_product(square, x) : 1 / square;
  }
};

struct LeakyRelu : Functor<1> {
  Scalar slope;

  template <class T>
  ADD2_FN T operator()(T x) const {
    return x > 0 ? x : rounded_product(x, slope.as<T>());
  }
};

struct LeakyReluBackward : Functor<2> {
  Scalar slope;

  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    return x > 0 ? grad : rounded_product(grad, slope.as<T>());
  }
};

struct Softplus : Functor<1> {
  Scalar beta, threshold;

  template <class T>
  ADD2_FN T operator()(T x) const {
    const T scaled = x * beta.as<T>();
    return scaled > threshold.as<T>() ? x : std::log1p(std::exp(scaled)) / beta.as<T>();
  }
};

struct Elu : Functor<1> {
  Scalar alpha, scale, input_scale;

  template <class T>
  ADD2_FN T operator()(T x) const {
    if (x > 0) return rounded_product(x, scale.as<T>());
    return rounded_product(std::expm1(x * input_scale.as<T>()), alpha.as<T>() * scale.as<T>());
  }
};

template <class T>
ADD2_FN T hard_ramp(T x) {
  return at_most(at_least(rounded_sum(x, T(3)), T(0)), T(6));
}

struct Hardsigmoid : Functor<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return rounded_product(hard_ramp(x), T(1.f / 6));
  }
};

struct Hardswish : Functor<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return rounded_product(x * hard_ramp(x), T(1.f / 6));
  }
};

struct HardsigmoidBackward : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    return x > -3 && x < 3 ? rounded_product(grad, T(1.f / 6)) : 0;
  }
};

struct HardswishBackward : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    return x <= -3 ? 0 : x < 3 ? rounded_product(grad, x / 3 + T(0.5)) : grad;
  }
};

// `x` is the forward pass's result, where that has overwritten its input.
template <bool IsResult>
struct EluBackward : Functor<2> {
  Scalar alpha, scale, input_scale;

  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    if (!(x <= 0)) return rounded_product(grad, scale.as<T>());
    const T height = rounded_product(alpha.as<T>(), scale.as<T>());
    const T scaled = grad * input_scale.as<T>();
    return IsResult ? rounded_product(scaled, rounded_sum(x, height))
                    : rounded_product(scaled * height, std::exp(x * input_scale.as<T>()));
  }
};

struct SoftplusBackward : Functor<2> {
  Scalar beta, threshold;

  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    const T scaled = x * beta.as<T>(), power = std::exp(scaled);
    return scaled > threshold.as<T>() ? grad : grad * power / (power + 1);
  }
};

struct MishBackward : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    const T gate = 1 / (1 + std::exp(-x)), ramp = std::tanh(std::log1p(std::exp(x)));
    return rounded_product(grad, ramp + x * gate * (1 - ramp * ramp));
  }
};

}  // namespace add2
