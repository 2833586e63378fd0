// What the engine asks of an operator: its arithmetic on one element, for both devices.
//
//   struct Hypot : add2::Functor<2> {
//     template <class T>
//     ADD2_FN T operator()(T a, T b) const { return std::sqrt(a * a + b * b); }
//   };
//
// T is the Compute type of the operands' common dtype. A parameter or result of any other type has
// that dtype instead, so `T operator()(bool, T, T)` takes a mask and `bool operator()(T, T)` makes
// one. Several outputs are returned as an Array, or as a Tuple if their types differ.
#pragma once

#include "add2/scalar.h"

// Follows a functor in add2/functors/, and lists the GPU kernels that are built ahead of time. See
// cuda/ahead.h. It means something only in the file that the build writes for that header.
#ifndef ADD2_BUILT_IN
#define ADD2_BUILT_IN(...)
#endif

namespace add2 {

template <int Inputs, int Outputs = 1>
struct Functor {
  static constexpr int kInputs = Inputs, kOutputs = Outputs, kOperands = Inputs + Outputs;

  // The common dtypes that get kernels. Redefine it to ask for others; 16-bit floats need float
  // too.
  template <class T>
  static constexpr bool kSupports = kind_of<T> == Kind::Floating;

  // Whether, on a GPU, an input may be a number in place of memory.
  static constexpr bool kTakesNumbers = Inputs > 1;

  // Whether a functor of two inputs does so little that a CPU only waits for memory. It then gets
  // loops for float32 with 16-bit floats, and 256-bit vectors, which stream 5% faster than wider.
  static constexpr bool kIsCheap = false;

  // Whether its arithmetic keeps a GPU about as busy as its memory does.
  static constexpr bool kIsHeavy = false;

  // False gives it only a baseline loop on the CPU, which is enough to test what is around it.
  static constexpr bool kIsForCpus = true;

  // Whether a functor of two inputs has on_words<T>, which does four one-byte elements at once.
  static constexpr bool kHasWordForm = false;

  // For add2/chain.h: whether it is given elements as they are stored, and passes one on; and
  // whether it changes nothing of a float but its sign.
  static constexpr bool kSelects = false, kSetsSignBit = false;
};

template <class First, class... Rest>
struct Tuple {
  First first;
  Tuple<Rest...> rest;
};

template <class Last>
struct Tuple<Last> {
  Last first;
};

// Output K of what a functor returned.
template <int K, class T>
ADD2_FN T output(T only) {
  return only;
}

template <int K, class T, int N>
ADD2_FN T output(const Array<T, N>& all) {
  return all[K];
}

template <int K, class... T>
ADD2_FN auto output(const Tuple<T...>& all) {
  if constexpr (K == 0) {
    return all.first;
  } else {
    return output<K - 1>(all.rest);
  }
}

namespace detail {

template <class T>
ADD2_FN Tag<T> plain(Tag<const T&>);
template <class T>
ADD2_FN Tag<T> plain(Tag<T>);

template <class Result, class Class, class... Parameter>
ADD2_FN Types<typename decltype(plain(Tag<Parameter>{}))::type...> parameters_of(
    Result (Class::*)(Parameter...) const);

// From the best match down: a template of T, a plain member, and anything else, which is given Ts.
template <class Op, class T>
ADD2_FN decltype(parameters_of(&Op::template operator()<T>)) parameters(int);
template <class Op, class T>
ADD2_FN decltype(parameters_of(&Op::operator())) parameters(long);
template <class Op, class T>
ADD2_FN Types<> parameters(...);

template <int I, class T, class... Parameter>
ADD2_FN auto parameter(Types<Parameter...> all) {
  if constexpr (I < sizeof...(Parameter)) {
    return type_at<I>(all);
  } else {
    return Tag<T>{};
  }
}

}  // namespace detail

// A functor's types for one common dtype. Operands are numbered as in a Plan, outputs first.
template <class Op, class Common>
struct Typed {
  using T = Compute<Common>;

  template <int K>
  using Parameter = typename decltype(detail::parameter<K - Op::kOutputs, T>(
      decltype(detail::parameters<Op, T>(0)){}))::type;

  // Calls the functor, with input(Index<k>) as operand k.
  ADD2_ANY_CALLEE
  template <int K = Op::kOutputs, class Input, class... Values>
  static ADD2_FN auto evaluate(const Op& op, const Input& input, Values... values) {
    if constexpr (K == Op::kOperands) {
      return op(values...);
    } else {
      return evaluate<K + 1>(op, input, values..., input(Index<K>{}));
    }
  }

  struct AnyInput {
    template <int K>
    ADD2_FN Parameter<K> operator()(Index<K>) const {
      return {};
    }
  };

  template <int K>
  static ADD2_FN auto value(const Op* op) {
    if constexpr (K < Op::kOutputs) {
      return Tag<decltype(output<K>(evaluate(*op, AnyInput{})))>{};
    } else {
      return Tag<Parameter<K>>{};
    }
  }

  // Operand K as the functor takes or returns it.
  template <int K>
  using Value = typename decltype(value<K>(nullptr))::type;

  // The dtype that it has for the operator, whichever it is stored in.
  template <int K>
  using Own = std::conditional_t<std::is_same_v<Value<K>, T>, Common, Storable<Value<K>>>;

  template <int K, class Stored>
  static ADD2_FN Value<K> from_stored(Stored x) {
    return cast<Value<K>>(cast<Own<K>>(x));
  }

  template <int K, class Stored>
  static ADD2_FN Stored to_stored(Value<K> x) {
    return cast<Stored>(cast<Own<K>>(x));
  }
};

}  // namespace add2
