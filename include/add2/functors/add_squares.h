#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

struct AddSquares : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T a, T b) const {
    return ordered_sum(rounded_product(a, a), rounded_product(b, b));
  }
};

struct AddSquaresBackward : Functor<3, 2> {
  template <class T>
  ADD2_FN Array<T, 2> operator()(T a, T b, T grad) const {
    return {2 * (grad * a), 2 * (grad * b)};
  }
};

ADD2_BUILT_IN(AddSquares, Complete<BFloat16, Half, float>)
ADD2_BUILT_IN(AddSquaresBackward, Uniform<kSlicingRoutes, BFloat16, Half, float>, Untyped<float>)

}  // namespace add2
