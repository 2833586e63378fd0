// A number that travels to the kernel by value.
#pragma once

#include "add2/dtype.h"

namespace add2 {

// Holds the number cast ahead of time to each arithmetic type, so that a kernel only picks one.
class Scalar {
 public:
  Scalar() = default;

  template <class T>
  ADD2_FN explicit Scalar(T x) : wide_(cast<Complex<double>>(x)), single_(cast<Complex<float>>(x)) {
    if constexpr (can_cast<T, int64_t>) {
      integer_ = cast<int64_t>(x);
    } else {
      integer_ = wide_.re != 0 || wide_.im != 0;  // Only ever read as a bool.
    }
  }

  // Reads one element of host memory.
  static Scalar at(const void* address, DType dtype) {
    Scalar value;
    visit(dtype, [&](auto tag) { value = Scalar(read<typename decltype(tag)::type>(address)); });
    return value;
  }

  template <class T>
  ADD2_FN T as() const {
    if constexpr (can_cast<T, int64_t>) {
      return cast<T>(integer_);
    } else if constexpr (std::is_same_v<T, Complex<double>>) {
      return wide_;
    } else if constexpr (std::is_same_v<T, Complex<float>>) {
      return single_;
    } else if constexpr (std::is_same_v<T, double>) {
      return wide_.re;
    } else {
      return cast<T>(single_.re);
    }
  }

 private:
  Complex<double> wide_;
  Complex<float> single_;
  int64_t integer_;
};

}  // namespace add2
