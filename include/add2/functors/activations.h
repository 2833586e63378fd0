// torch's activations and their gradients, with the bits of its CUDA kernels. Those depend on which
// products the compiler fuses into additions, so each keeps the order of operations that torch has.
#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

template <int Inputs>
struct Activation : Functor<Inputs> {
  static constexpr bool kTakesNumbers = false, kIsForCpus = false;
};

// add2::Sigmoid divides faster, and inexactly.
struct ExactSigmoid : Activation<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return 1 / (1 + exponential(-x));
  }
};

struct Tanh : Activation<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return std::tanh(x);
  }
};

struct Silu : Activation<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return x / (1 + exponential(-x));
  }
};

struct Gelu : Activation<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return rounded_product(x * T(0.5), 1 + std::erf(x * T(0.70710678118654752440)));
  }
};

// gelu(x) is about x/2 * (1 + tanh(kGeluScale * (x + kGeluCubic * x^3))).
constexpr double kGeluScale = 0.79788456080286535588, kGeluCubic = 0.044715;

struct GeluTanh : Activation<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    const T inner = T(kGeluScale) * (x + T(kGeluCubic) * (x * x * x));
    return rounded_product(T(0.5) * x, 1 + std::tanh(inner));
  }
};

// torch computes the next two in the tensor's own dtype, and so rounds after every step.
struct ExactSigmoidBackward : Activation<2> {
  DType dtype;

  template <class T>
  ADD2_FN T operator()(T grad, T output) const {
    return rounded_product(round_to(dtype, grad * round_to(dtype, 1 - output)), output);
  }
};

struct TanhBackward : Activation<2> {
  DType dtype;

  template <class T>
  ADD2_FN T operator()(T grad, T output) const {
    const T slope = dtype == dtype_of<T> ? std::fma(-output, output, T(1))
                                         : round_to(dtype, 1 - round_to(dtype, output * output));
    return rounded_product(grad, slope);
  }
};

struct SiluBackward : Activation<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    const T gate = ExactSigmoid{}(x);
    return rounded_product(grad * gate, std::fma(x, 1 - gate, T(1)));
  }
};

struct GeluBackward : Activation<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    const T cumulative = T(0.5) * (1 + std::erf(x * T(0.70710678118654752440)));
    const T density = exponential(T(-0.5) * x * x) * T(kGeluScale / 2);
    return rounded_product(grad, cumulative + x * density);
  }
};

struct GeluTanhBackward : Activation<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T x) const {
    const T square = x * x;
    const T gate = std::tanh(T(kGeluScale) * (x + T(kGeluCubic) * (square * x)));
    const T inner_slope = T(kGeluScale) * (1 + 3 * T(kGeluCubic) * square);
    const T through_x = T(0.5) * (1 + gate);
    const T through_gate = T(0.5) * x * (1 - gate * gate) * inner_slope;
    return rounded_product(grad, through_x + through_gate);
  }
};

// Dense calls are left to torch, and so need no kernel.
#define ADD2_ACTIVATION(Op, ...) \
  ADD2_BUILT_IN(Op, Uniform<routes(Route::Broadcast, Route::Scattered), __VA_ARGS__>)
ADD2_ACTIVATION(ExactSigmoid, BFloat16, Half, float)
ADD2_ACTIVATION(Tanh, BFloat16, Half, float)
ADD2_ACTIVATION(Silu, BFloat16, Half, float)
ADD2_ACTIVATION(Gelu, BFloat16, Half, float)
ADD2_ACTIVATION(GeluTanh, BFloat16, Half, float)
ADD2_ACTIVATION(ExactSigmoidBackward, BFloat16)
ADD2_ACTIVATION(TanhBackward, BFloat16)
ADD2_ACTIVATION(SiluBackward, BFloat16)
ADD2_ACTIVATION(GeluBackward, BFloat16)
ADD2_ACTIVATION(GeluTanhBackward, BFloat16)
#undef ADD2_ACTIVATION

}  // namespace add2
