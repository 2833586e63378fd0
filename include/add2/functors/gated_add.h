#pragma once

#include "add2/arithmetic.h"
#include "add2/functor.h"

namespace add2 {

// residual + gate * update, with the product rounded as if it had been stored in between.
struct GatedAdd : Functor<3> {
  DType product;

  template <class T>
  ADD2_FN T operator()(T residual, T gate, T update) const {
    return ordered_sum(residual, round_to(product, rounded_product(gate, update)));
  }
};

}  // namespace add2
