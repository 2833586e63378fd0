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

// The value of a Python number that torch has wrapped, read behind the back of any mode.
inline at::Scalar number_in(const at::Tensor& wrapped) {
  if (wrapped.scalar_type() == at::kDouble) return *wrapped.const_data_ptr<double>();
  if (wrapped.scalar_type() == at::kLong) return *wrapped.const_data_ptr<int64_t>();
  return *wrapped.const_data_ptr<bool>();
}

// Whether it is a real number that every operator of torch's would take as a `dtype`.
inline bool fits(const at::Scalar& number, at::ScalarType dtype) {
  if (number.isSymbolic() || number.isComplex() || c10::isComplexType(dtype)) return false;
  const double value = number.toDouble();
  if (!number.isFloatingPoint() && std::abs(value) >= 0x1p63) return false;
  const auto is_within = [&](auto like) {
    using Limits = std::numeric_limits<decltype(like)>;
    return double(Limits::lowest()) <= value && value <= double(Limits::max());
  };
  switch (dtype) {
    case at::kHalf: return !std::isfinite(value) || is_within(at::Half());
    case at::kBFloat16: return !std::isfinite(value) || is_within(at::BFloat16());
    case at::kFloat: return !std::isfinite(value) || is_within(float());
    case at::kDouble: return true;
    case at::kBool: return !number.isFloatingPoint() && is_within(bool());
    case at::kByte: return !number.isFloatingPoint() && is_within(uint8_t());
    case at::kChar: return !number.isFloatingPoint() && is_within(int8_t());
    case at::kShort: return !number.isFloatingPoint() && is_within(int16_t());
    case at::kInt: return !number.isFloatingPoint() && is_within(int32_t());
    default: return !number.isFloatingPoint();
  }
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
