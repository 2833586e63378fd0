// The operator's arithmetic, for both devices and every layout.
#pragma once

#include "add2/functor.h"

struct Distance : add2::Functor<2> {
  template <class T>
  ADD2_FN T operator()(T x, T y) const {
    return std::sqrt(x * x + y * y);
  }
};
