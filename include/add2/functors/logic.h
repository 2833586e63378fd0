// torch's comparisons, and its logical and bitwise operators.
#pragma once

#include "add2/functor.h"

namespace add2 {

#define ADD2_BINARY(Op, Result, expression)     \
  struct Op : Functor<2> {                      \
    template <class T>                          \
    ADD2_FN Result operator()(T a, T b) const { \
      return Result(expression);                \
    }                                           \
  };
ADD2_BINARY(Equal, bool, a == b)
ADD2_BINARY(NotEqual, bool, a != b)
ADD2_BINARY(Less, bool, a < b)
ADD2_BINARY(LessEqual, bool, a <= b)
ADD2_BINARY(Greater, bool, a > b)
ADD2_BINARY(GreaterEqual, bool, a >= b)
ADD2_BINARY(LogicalAnd, bool, (a && b))
ADD2_BINARY(LogicalOr, bool, a || b)
ADD2_BINARY(LogicalXor, bool, !a != !b)
ADD2_BINARY(BitwiseAnd, T, (a & b))
ADD2_BINARY(BitwiseOr, T, a | b)
ADD2_BINARY(BitwiseXor, T, a ^ b)
#undef ADD2_BINARY

struct IsNan : Functor<1> {
  template <class T>
  ADD2_FN bool operator()(T x) const {
    return x != x;
  }
};

struct LogicalNot : Functor<1> {
  template <class T>
  ADD2_FN bool operator()(T x) const {
    return !x;
  }
};

struct BitwiseNot : Functor<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    if constexpr (kind_of<T> == Kind::Boolean) {
      return !x;
    } else {
      return T(~x);
    }
  }
};

}  // namespace add2
