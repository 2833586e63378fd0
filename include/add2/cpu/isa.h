// Compiles one loop for several instruction sets, so that the choice is made at run time.
#pragma once

#include "add2/backends.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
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
template <>
struct HalfLanes<Isa::Avx2> {
  static constexpr int kCount = 8;
  ADD2_AVX2 static void widen(float* to, const Half* from) {
    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  ADD2_AVX2 static void narrow(Half* to, const float* from) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct HalfLanes<Isa::Avx512> {
  static constexpr int kCount = 16;
  ADD2_AVX512 static void widen(float* to, const Half* from) {
    _mm512_storeu_ps(to, _mm512_maskz_cvtph_ps(
                             0xFFFF, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
  }
  ADD2_AVX512 static void narrow(Half* to, const float* from) {
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(to),
        _mm512_maskz_cvtps_ph(0xFFFF, _mm512_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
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
