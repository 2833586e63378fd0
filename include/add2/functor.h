// What the engine asks of an operator: its arithmetic on one element, for both devices.
//
//   struct Hypot : add2::Functor<2> {
//     template <class T>
//     ADD2_FN T operator()(T a, T b) const { return std::sqrt(a * a + b * b); }
//   };
//
// T is the Compute type of the operands' common dtype. Several outputs are returned as an Array.
#pragma once

#include <cmath>

#include "add2/scalar.h"

namespace add2 {

template <int Inputs, int Outputs = 1>
struct Functor {
  static constexpr int kInputs = Inputs, kOutputs = Outputs, kOperands = Inputs + Outputs;

  // The common dtypes that get kernels. Redefine it to ask for others; 16-bit floats need float
  // too.
  template <class T>
  static constexpr bool kSupports = kind_of<T> == Kind::Floating;

  // Whether a functor of two inputs does so little that a CPU only waits for memory. It then gets
  // loops for float32 with 16-bit floats, and 256-bit vectors, which stream 5% faster than wider.
  static constexpr bool kIsCheap = false;

  // Whether a functor of two inputs has on_words<T>, which does four one-byte elements at once.
  static constexpr bool kHasWordForm = false;
};

template <class Op, class T, size_t... I>
ADD2_FN Array<T, Op::kOutputs> evaluate(const Op& op, const Array<T, Op::kInputs>& inputs,
                                        std::index_sequence<I...>) {
  return {op(inputs[I]...)};
}

template <class Op, class T>
ADD2_FN Array<T, Op::kOutputs> evaluate(const Op& op, const Array<T, Op::kInputs>& inputs) {
  return evaluate(op, inputs, std::make_index_sequence<Op::kInputs>{});
}

}  // namespace add2
