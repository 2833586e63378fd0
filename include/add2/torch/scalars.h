// From torch's scalars to the engine's.
#pragma once

#include "add2/scalar.h"
#include "add2/torch/call.h"

namespace add2 {

// A number in the arithmetic type of `dtype`. As in torch, one that does not fit is an error.
inline Scalar checked_scalar(const char* op, const char* name, const at::Scalar& number,
                             at::ScalarType dtype) {
  Scalar result;
  try {
    visit(*engine_dtype(dtype), [&](auto tag) {
      using T = Compute<typename decltype(tag)::type>;
      if constexpr (kind_of<T> == Kind::Complex) {
        const auto value = number.to<c10::complex<decltype(T::re)>>();
        result = Scalar(T{value.real(), value.imag()});
      } else {
        result = Scalar(number.to<T>());
      }
    });
  } catch (const std::runtime_error& overflow) {
    ADD2_CHECK(false, op, "`", name, "`: ", overflow.what());
  }
  return result;
}

inline void check_alpha(const char* op, const at::Scalar& alpha, at::ScalarType dtype) {
  ADD2_CHECK(!alpha.isBoolean() || dtype == at::kBool, op,
             "Boolean alpha only supported for Boolean results.");
  ADD2_CHECK(!c10::isIntegralType(dtype, true) || alpha.isIntegral(true), op,
             "For integral input tensors, argument alpha must not be a floating point number.");
  ADD2_CHECK(c10::isComplexType(dtype) || !alpha.isComplex(), op,
             "For non-complex input tensors, argument alpha must not be a complex number.");
}

}  // namespace add2
