// The two 16-bit floating formats. Narrowing rounds to nearest, ties to even.
#pragma once

#include "add2/portable.h"

namespace add2 {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

ADD2_FN float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

ADD2_FN float widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16, magnitude = x.bits & 0x7FFF;
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
#endif
}

template <class T>
ADD2_FN T narrow(float x);

template <>
ADD2_FN BFloat16 narrow<BFloat16>(float x) {
#if __CUDA_ARCH__ >= 800
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return {uint16_t((x != x ? 0x7FC00000 : rounded) >> 16)};
#endif
}

template <>
ADD2_FN Half narrow<Half>(float x) {
#ifdef __CUDA_ARCH__
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7FFFFFFF;
  uint32_t result = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are: the addition does the rounding.
  if (magnitude < 0x38800000)
    result = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7FF;
  if (magnitude >= 0x47800000) result = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  return {uint16_t(result | ((bits >> 16) & 0x8000))};
#endif
}

// Two narrowed values in one word, which is one instruction from Ampere on.
template <class T>
ADD2_FN uint32_t narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

// widen(narrow<T>(x)). A bfloat16 above a zero is that float already.
template <class T>
ADD2_FN float rounded(float x) {
#if __CUDA_ARCH__ >= 800
  const uint32_t pair = narrow_pair<T>(0, x);
  return std::is_same_v<T, Half> ? widen(Half{uint16_t(pair >> 16)}) : bit_cast<float>(pair);
#else
  return widen(narrow<T>(x));
#endif
}

}  // namespace add2
