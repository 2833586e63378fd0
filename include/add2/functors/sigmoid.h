#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

struct Sigmoid : Functor<1> {
  template <class T>
  ADD2_FN T operator()(T x) const {
    return logistic(x);
  }
};

struct SigmoidBackward : Functor<2> {
  template <class T>
  ADD2_FN T operator()(T grad, T output) const {
    return grad * (1 - output) * output;
  }
};

ADD2_BUILT_IN(Sigmoid, Complete<BFloat16, Half, float>)
ADD2_BUILT_IN(SigmoidBackward, Complete<BFloat16, Half, float>)

}  // namespace add2
