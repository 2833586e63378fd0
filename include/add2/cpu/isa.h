// Compiles one loop for several instruction sets, so that the choice is made at run time.
#pragma once

#include "add2/backends.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <emmintrin.h>
#define ADD2_X86
#define ADD2_AVX2 __attribute__((target("avx2,fma,f16c"), flatten))
#define ADD2_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"), flatten))
#endif

// Promises that the steps of a loop are independent: an output is an input, or far from it.
#if defined(__clang__)
#define ADD2_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(_MSC_VER)
#define ADD2_INDEPENDENT __pragma(loop(ivdep))
#else
#define ADD2_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace add2::cpu {

// Compilers do not vectorise conversions of halves, so those are done kCount at a time by hand.
template <Isa isa>
struct HalfLanes {
  static constexpr int kCount = 0;
};

#ifdef ADD2_X86
// The instructions are spelled out, because reading <immintrin.h> would take two fifths of the time
// that a kernel needs to compile. `$0` rounds to the nearest.
template <>
struct HalfLanes<Isa::Avx2> {
  static constexpr int kCount = 8;
  using Floats = float __attribute__((vector_size(4 * kCount)));
  using Halves = short __attribute__((vector_size(2 * kCount)));

  ADD2_AVX2 static void widen(float* to, const Half* from) {
    Floats wide;
    asm("vcvtph2ps %1, %0" : "=x"(wide) : "m"(*reinterpret_cast<const Half(*)[kCount]>(from)));
    memcpy(to, &wide, sizeof wide);
  }
  ADD2_AVX2 static void narrow(Half* to, const float* from) {
    Floats wide;
    memcpy(&wide, from, sizeof wide);
    Halves narrowed;
    asm("vcvtps2ph $0, %1, %0" : "=x"(narrowed) : "x"(wide));
    memcpy(to, &narrowed, sizeof narrowed);
  }
};

template <>
struct HalfLanes<Isa::Avx512> {
  static constexpr int kCount = 16;
  using Floats = float __attribute__((vector_size(4 * kCount)));
  using Halves = short __attribute__((vector_size(2 * kCount)));

  ADD2_AVX512 static void widen(float* to, const Half* from) {
    Floats wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const Half(*)[kCount]>(from)));
    memcpy(to, &wide, sizeof wide);
  }
  ADD2_AVX512 static void narrow(Half* to, const float* from) {
    Floats wide;
    memcpy(&wide, from, sizeof wide);
    Halves narrowed;
    asm("vcvtps2ph $0, %1, %0" : "=v"(narrowed) : "v"(wide));
    memcpy(to, &narrowed, sizeof narrowed);
  }
};

template <class Body, class... Args>
ADD2_AVX2 void run_avx2(Args... args) {
  Body::template run<Isa::Avx2>(args...);
}

template <class Body, class... Args>
ADD2_AVX512 void run_avx512(Args... args) {
  Body::template run<Isa::Avx512>(args...);
}
#endif

template <class Lanes>
ADD2_FN void widen_step(float* to, const Half* from) {
  for (int i = 0; i < kLoopStep; i += Lanes::kCount) Lanes::widen(to + i, from + i);
}

template <class Lanes>
ADD2_FN void narrow_step(Half* to, const float* from) {
  for (int i = 0; i < kLoopStep; i += Lanes::kCount) Lanes::narrow(to + i, from + i);
}

// Body::run<isa> as a Function pointer, compiled for the best set up to `isa` and `Widest`.
template <class Function, class Body, Isa Widest = Isa::Avx512>
Function version([[maybe_unused]] Isa isa) {
#ifdef ADD2_X86
  if constexpr (Widest == Isa::Avx512) {
    if (isa == Isa::Avx512) return run_avx512<Body>;
  }
  if constexpr (Widest != Isa::Baseline) {
    if (isa != Isa::Baseline) return run_avx2<Body>;
  }
#endif
  return Body::template run<Isa::Baseline>;
}

}  // namespace add2::cpu
