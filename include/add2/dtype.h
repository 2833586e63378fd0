// Element types: as run-time tags, as C++ types, and the casts between them.
#pragma once

#include "add2/float16.h"

namespace add2 {

// Any byte but 0 is true; reading such a byte as a C++ bool would be undefined.
struct Bool {
  uint8_t byte;
};

ADD2_FN bool widen(Bool x) { return x.byte != 0; }

template <class Real>
struct Complex {
  Real re, im;
};

#define ADD2_FOR_EACH_DTYPE(_) \
  _(Bool, Bool)                \
  _(UInt8, uint8_t)            \
  _(Int8, int8_t)              \
  _(Int16, int16_t)            \
  _(Int32, int32_t)            \
  _(Int64, int64_t)            \
  _(Float16, Half)             \
  _(BFloat16, BFloat16)        \
  _(Float32, float)            \
  _(Float64, double)           \
  _(Complex64, Complex<float>) \
  _(Complex128, Complex<double>)

enum class DType : uint8_t {
#define ADD2_CASE(name, T) name,
  ADD2_FOR_EACH_DTYPE(ADD2_CASE)
#undef ADD2_CASE
};

template <class T>
inline constexpr DType dtype_of = DType::Bool;
#define ADD2_CASE(name, T) \
  template <>              \
  inline constexpr DType dtype_of<T> = DType::name;
ADD2_FOR_EACH_DTYPE(ADD2_CASE)
#undef ADD2_CASE

// Calls body(Tag<T>) with the type that `dtype` stands for.
ADD2_ANY_CALLEE
template <class Body>
ADD2_FN void visit(DType dtype, Body&& body) {
  switch (dtype) {
#define ADD2_CASE(name, T) \
  case DType::name: return body(Tag<T>{});
    ADD2_FOR_EACH_DTYPE(ADD2_CASE)
#undef ADD2_CASE
  }
}

inline int size_of(DType dtype) {
#define ADD2_CASE(name, T) sizeof(T),
  static constexpr uint8_t kSizes[] = {ADD2_FOR_EACH_DTYPE(ADD2_CASE)};
#undef ADD2_CASE
  return kSizes[int(dtype)];
}

// The C++ type, as source code spells it.
inline const char* name_of(DType dtype) {
#define ADD2_CASE(name, T) #T,
  static constexpr const char* kNames[] = {ADD2_FOR_EACH_DTYPE(ADD2_CASE)};
#undef ADD2_CASE
  return kNames[int(dtype)];
}

enum class Kind { Boolean, Integer, Floating, Complex };

ADD2_FN constexpr Kind kind(DType dtype) {
  return dtype == DType::Bool      ? Kind::Boolean
         : dtype <= DType::Int64   ? Kind::Integer
         : dtype <= DType::Float64 ? Kind::Floating
                                   : Kind::Complex;
}

template <class T>
inline constexpr Kind kind_of = kind(dtype_of<T>);

// torch's rule for implicit casts: never to an earlier kind.
template <class From, class To>
inline constexpr bool can_cast = kind_of<From> <= kind_of<To>;

template <class T>
inline constexpr bool is_float16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// The type that arithmetic on a T is done in.
template <class T>
using Compute =
    std::conditional_t<is_float16<T>, float, std::conditional_t<std::is_same_v<T, Bool>, bool, T>>;

template <class T>
using Storable = std::conditional_t<std::is_same_v<T, bool>, Bool, T>;

// torch narrows to 16 bits through float. From 2.16 on, a double is rounded to odd on the way,
// which gives the result of a single rounding.
template <class From>
ADD2_FN float before_narrowing(From x) {
  const float nearest = float(x);
  if constexpr (std::is_same_v<From, double> && ADD2_TORCH >= 216) {
    const uint32_t towards_zero = bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(x));
    return bit_cast<float>(towards_zero | (nearest < x || nearest > x));
  } else {
    return nearest;
  }
}

// torch's cast, between any two dtypes.
template <class To, class From>
ADD2_FN To cast(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (!std::is_same_v<From, Compute<From>>) {
    return cast<To>(widen(x));
  } else if constexpr (kind_of<To> == Kind::Complex) {
    using Real = decltype(To::re);
    if constexpr (kind_of<From> == Kind::Complex) {
      return {Real(x.re), Real(x.im)};
    } else {
      return {Real(x), Real(0)};
    }
  } else if constexpr (kind_of<From> == Kind::Complex) {
    return kind_of<To> == Kind::Boolean ? cast<To>(x.re != 0 || x.im != 0) : cast<To>(x.re);
  } else if constexpr (is_float16<To>) {
    return narrow<To>(before_narrowing(x));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {uint8_t(x != From(0))};
  } else if constexpr (std::is_same_v<To, uint8_t> && kind_of<From> == Kind::Floating) {
    return To(int64_t(x));
  } else {
    return To(x);
  }
}

// The value that `x` has after being stored as `dtype`.
template <class T>
ADD2_FN T round_to(DType dtype, T x) {
  if constexpr (kind_of<T> == Kind::Floating) {
    if (dtype == DType::Float16) return rounded<Half>(before_narrowing(x));
    if (dtype == DType::BFloat16) return rounded<BFloat16>(before_narrowing(x));
    if (dtype == DType::Float32) return float(x);
  } else if constexpr (kind_of<T> == Kind::Integer) {
    if (dtype == DType::Bool) return x != 0;
    if (dtype == DType::UInt8) return uint8_t(x);
    if (dtype == DType::Int8) return int8_t(x);
    if (dtype == DType::Int16) return int16_t(x);
    if (dtype == DType::Int32) return int32_t(x);
  }
  return x;
}

}  // namespace add2
