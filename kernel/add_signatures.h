// The mixed dtypes for which add has typed GPU kernels.
#pragma once

#include "add2/cuda/signature.h"
#include "add2/functors/add.h"

namespace add2::cuda {

// Mixed precision on every route, in-place updates of 16-bit tensors included.
template <class Low>
using WithFloat =
    std::tuple<Signature<float, float, float, Low>, Signature<float, float, Low, float>,
               Signature<float, Low, Low, float>>;

// A tensor plus one that is promoted to it, in either order, when both are dense.
template <class Wide, class... Narrow>
using Promoted = std::tuple<FlatSignature<Wide, Wide, Wide, Narrow>...,
                            FlatSignature<Wide, Wide, Narrow, Wide>...>;

template <>
struct MixedSignatures<Add> {
  using type = decltype(std::tuple_cat(
      WithFloat<BFloat16>{}, WithFloat<Half>{},
      std::tuple<Signature<float, float, Half, BFloat16>,
                 Signature<float, float, BFloat16, Half>>{},
      Promoted<float, Bool, uint8_t, int8_t, int32_t, int64_t>{},
      Promoted<double, float, int64_t>{}, Promoted<BFloat16, Bool, int8_t>{},
      Promoted<Half, Bool, int8_t>{}, Promoted<int64_t, Bool, int32_t>{}));
};

}  // namespace add2::cuda
