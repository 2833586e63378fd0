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

// The gradients of gate and update, before they are summed over broadcast dimensions.
struct GatedAddBackward : Functor<3, 2> {
  template <class T>
  ADD2_FN Array<T, 2> operator()(T grad, T gate, T update) const {
    return {grad * update, grad * gate};
  }
};

// Diffusion transformers keep the residual, the gate or both in float.
ADD2_BUILT_IN(GatedAdd, Complete<BFloat16, Half, float>,
              Mixed<kLayoutRoutes, float, float, float, BFloat16, BFloat16>,
              Mixed<kLayoutRoutes, float, float, float, float, BFloat16>,
              Mixed<kLayoutRoutes, float, float, BFloat16, float, BFloat16>)
ADD2_BUILT_IN(GatedAddBackward, Uniform<kSlicingRoutes, BFloat16, Half, float>, Untyped<float>,
              Mixed<kSlicingRoutes, BFloat16, BFloat16, BFloat16, float, BFloat16, BFloat16>)

}  // namespace add2
