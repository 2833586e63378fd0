// The maths functions behind an expression. On the CPU they are glibc's vector versions, where GCC
// can call those: up to 4 ulp off, and faster than Sleef's, whose erf takes five times as long.
#pragma once

#include "add2/portable.h"

namespace add2::expression::maths {

#if !defined(__CUDACC__) && !defined(__clang__) && defined(__x86_64__) && __GLIBC_MINOR__ >= 35
// Declared under names of their own, so that the compiler does not merge sin and cos into a call
// that has no vector version.
#define ADD2_VECTOR __attribute__((simd("notinbranch"), const, nothrow))
#define ADD2_UNARY(name)                        \
  ADD2_VECTOR float name(float) asm(#name "f"); \
  ADD2_VECTOR double name(double) asm(#name);
#define ADD2_BINARY(name)                              \
  ADD2_VECTOR float name(float, float) asm(#name "f"); \
  ADD2_VECTOR double name(double, double) asm(#name);
#else
#define ADD2_UNARY(name) using std::name;
#define ADD2_BINARY(name) using std::name;
#endif

// clang-format off
ADD2_UNARY(exp2) ADD2_UNARY(expm1) ADD2_UNARY(log) ADD2_UNARY(log2) ADD2_UNARY(log10)
ADD2_UNARY(log1p) ADD2_UNARY(cbrt) ADD2_UNARY(erf) ADD2_UNARY(erfc)
ADD2_UNARY(sin) ADD2_UNARY(cos) ADD2_UNARY(tan) ADD2_UNARY(asin) ADD2_UNARY(acos) ADD2_UNARY(atan)
ADD2_UNARY(sinh) ADD2_UNARY(cosh) ADD2_UNARY(tanh) ADD2_UNARY(asinh) ADD2_UNARY(acosh) ADD2_UNARY(atanh)
ADD2_BINARY(pow) ADD2_BINARY(atan2) ADD2_BINARY(hypot)
// clang-format on

#undef ADD2_UNARY
#undef ADD2_BINARY

}  // namespace add2::expression::maths
