#pragma once

#include "add2/functor.h"

namespace add2 {

// torch.lerp's formula, which is exact at both ends.
struct Lerp : Functor<2> {
  static constexpr bool kIsCheap = true;

  Scalar weight;
  const double* stored_weight;  // Used instead if not null: a CUDA graph reads it at each replay.

  template <class T>
  ADD2_FN T operator()(T start, T end) const {
#ifdef __CUDA_ARCH__
    const T w = stored_weight ? T(*stored_weight) : weight.as<T>();
#else
    const T w = weight.as<T>();
#endif
    const bool near_start = std::abs(w) < T(0.5);
    return std::fma(near_start ? w : -(1 - w), end - start, near_start ? start : end);
  }
};

// A lerp is launched on its own only for an odd pair, so it does without typed kernels for that.
ADD2_BUILT_IN(Lerp, Lists<BFloat16, Half, float, double>, Untyped<float, double>)

}  // namespace add2
