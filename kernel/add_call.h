// A checked call of add on plain tensors, below autograd.
#pragma once

#include "add2/functors/add.h"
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

class AddCall {
 public:
  // False for complex32, which a complex scalar makes of a float16 tensor.
  static bool has_kernel(const at::Tensor& input, const at::Tensor& other) {
    const bool real = !input.is_complex() && !other.is_complex();
    return real || engine_dtype(common_dtype({{"input", input}, {"other", other}}));
  }

  AddCall(const char* op, const at::Tensor& input, const at::Tensor& other, const at::Scalar& alpha,
          const Argument* out = nullptr)
      : inputs_{{"input", input}, {"other", other}},
        call_(op, inputs_, common_dtype(inputs_), out) {
    // On CUDA, torch judges alpha by the dtype of `out`.
    const bool by_out = out && call_.device().is_cuda();
    check_alpha(op, alpha, by_out ? out->tensor.scalar_type() : call_.dtype());
    functor_.alpha = checked_scalar(op, "alpha", alpha, call_.dtype());
  }

  AddCall(const AddCall&) = delete;

  at::Tensor run() const { return call_.run(functor_); }
  void write() const { call_.write(functor_); }

 private:
  Argument inputs_[2];
  Call call_;
  Add functor_;
};

}  // namespace add2
