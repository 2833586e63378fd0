// Functors that move elements and compute nothing. Where no cast is wanted they are given opaque
// bits, so one kernel serves every dtype of a size, and a NaN keeps its payload.
#pragma once

#include "add2/functor.h"

namespace add2 {

template <class T>
inline constexpr bool is_bits = can_cast<T, int64_t> && !std::is_same_v<T, uint8_t>;

template <int Inputs>
struct Selection : Functor<Inputs> {
  static constexpr bool kSelects = true;
};

// Also a cast, and with a number for its input, a fill.
struct Copy : Functor<1> {
  template <class T>
  static constexpr bool kSupports = kind_of<T> != Kind::Complex;
  static constexpr bool kTakesNumbers = true, kIsForCpus = false;

  template <class T>
  ADD2_FN T operator()(T x) const {
    return x;
  }
};

// Two copies of one shape. Where their outputs take turns in memory, one pass writes whole lines.
struct CopyPair : Functor<2, 2> {
  template <class T>
  static constexpr bool kSupports = is_bits<T>;
  static constexpr bool kTakesNumbers = false, kIsForCpus = false;

  template <class T>
  ADD2_FN Array<T, 2> operator()(T a, T b) const {
    return {a, b};
  }
};

// Two copies whose outputs are neighbours, which makes them one output of twice the size.
struct Interleave : Functor<2> {
  template <class T>
  static constexpr bool kSupports = is_bits<T> && kind_of<T> == Kind::Integer && sizeof(T) <= 4;
  static constexpr bool kTakesNumbers = false, kIsForCpus = false;

  template <class T>
  using Double = std::conditional_t<sizeof(T) == 1, int16_t,
                                    std::conditional_t<sizeof(T) == 2, int32_t, int64_t>>;

  template <class T>
  ADD2_FN Double<T> operator()(T first, T second) const {
    constexpr int kBits = 8 * sizeof(T);
    return Double<T>(uint64_t(second) << kBits | (uint64_t(first) & ((uint64_t{1} << kBits) - 1)));
  }
};

struct Where : Selection<3> {
  template <class T>
  static constexpr bool kSupports = is_bits<T>;

  template <class T>
  ADD2_FN T operator()(bool condition, T a, T b) const {
    return condition ? a : b;
  }
};

ADD2_BUILT_IN(Copy, Uniform<kLayoutRoutes | routes(Route::Gapped), int16_t, int32_t>,
              Uniform<kBasicRoutes, Bool, int8_t, int64_t>,
              Mixed<kBasicRoutes | routes(Route::Tiled), float, float, BFloat16>,
              Mixed<kBasicRoutes | routes(Route::Tiled), float, BFloat16, float>,
              Mixed<kBasicRoutes, float, float, Half>, Mixed<kBasicRoutes, float, Half, float>,
              Mixed<kBasicRoutes, float, float, uint8_t>)
ADD2_BUILT_IN(CopyPair, Uniform<kBasicRoutes, int16_t, int32_t>)
ADD2_BUILT_IN(Interleave, Uniform<kSlicingRoutes, int16_t, int32_t>)
ADD2_BUILT_IN(Where, Uniform<kBasicRoutes, int16_t, int32_t>)

}  // namespace add2
