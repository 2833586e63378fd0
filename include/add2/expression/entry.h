// The end of the source that add2.elementwise generates: it wraps the expression in a functor and
// exports its kernels. That source has defined, in add2::expression::functions,
//   formula     the expression, as a function of one Dual for each of its kArity inputs;
//   Common      the common dtype, and for CUDA also Stored, a tuple of each operand's dtype.
#pragma once

#ifdef __CUDACC__
#include "add2/cuda/launch.cuh"
#else
#include "add2/cpu/loop.h"
#endif

#ifdef _WIN32
#define ADD2_EXPORT extern "C" __declspec(dllexport)
#else
#define ADD2_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace add2::expression {

using functions::Common;
using functions::kArity;

template <size_t... I>
ADD2_FN Dual formula_at(const Real* inputs, std::index_sequence<I...>) {
  return functions::formula(Dual::input(I, inputs[I])...);
}

// Forward, the inputs give the value. Backward, they and its gradient give the inputs' gradients.
struct Kernel : std::conditional_t<kSlopes == 0, Functor<kArity>, Functor<kArity + 1, kArity>> {
  template <class T>
  static constexpr bool kSupports = std::is_same_v<T, Common> || std::is_same_v<T, Real>;

  template <class... Reals>
  ADD2_FN Array<Real, kOutputs> operator()(Reals... arguments) const {
    const Real inputs[] = {arguments...};
    const Dual result = formula_at(inputs, std::make_index_sequence<kArity>{});
    Array<Real, kOutputs> outputs{result.value};
    static_for<0, kSlopes>([&](auto i) { outputs[i] = inputs[kInputs - 1] * result.slope[i]; });
    return outputs;
  }
};

#ifdef __CUDACC__
template <class... Stored>
std::tuple<cuda::Signature<Common, Stored...>> signatures(std::tuple<Stored...>);

ADD2_EXPORT void add2_entry(const Plan& plan, cuda::Stream stream) {
  cuda::route_as<Common, decltype(signatures(functions::Stored{}))>(plan, Kernel{},
                                                                    cuda::launcher(plan, stream));
}
#else
ADD2_EXPORT cpu::Loop add2_entry(DType dtype, cpu::Isa isa) {
  return cpu::loop_for<Kernel>(dtype, isa);
}
#endif

}  // namespace add2::expression
