// What lets one function serve the host and the device.
#pragma once

#include "add2/device/standard.h"

#if defined(__CUDACC__)
#define ADD2_FN __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define ADD2_FN __forceinline
#else
#define ADD2_FN inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define ADD2_UNROLL _Pragma("unroll")
#define ADD2_NO_UNROLL _Pragma("unroll 1")
#else
#define ADD2_UNROLL
#define ADD2_NO_UNROLL
#endif

// Lets the template that follows call back into a host-only lambda.
#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)
#define ADD2_ANY_CALLEE _Pragma("nv_exec_check_disable")
#else
#define ADD2_ANY_CALLEE
#endif

// The torch whose arithmetic is followed, such as 216 for 2.16. Without one, the newest.
#ifndef ADD2_TORCH
#if __has_include(<torch/headeronly/version.h>)
#include <torch/headeronly/version.h>
#define ADD2_TORCH (100 * TORCH_VERSION_MAJOR + TORCH_VERSION_MINOR)
#else
#define ADD2_TORCH 216
#endif
#endif

namespace add2 {

// std::array's members are host-only.
template <class T, int N>
struct Array {
  T item[N];
  ADD2_FN T& operator[](int i) { return item[i]; }
  ADD2_FN const T& operator[](int i) const { return item[i]; }
};

template <class T>
struct Tag {
  using type = T;
};

template <class... T>
struct Types {};

template <int K, class First, class... Rest>
ADD2_FN auto type_at(Types<First, Rest...>) {
  if constexpr (K == 0) {
    return Tag<First>{};
  } else {
    return type_at<K - 1>(Types<Rest...>{});
  }
}

template <int K, class List>
using TypeAt = typename decltype(type_at<K>(List{}))::type;

// Reads a T at any alignment.
template <class T>
ADD2_FN T read(const void* address) {
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

template <class To, class From>
ADD2_FN To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

template <int I>
struct Index {
  static constexpr int value = I;
  ADD2_FN constexpr operator int() const { return I; }
};

// Calls body(Index<i>) for i in [Begin, End), so that each step may use another type.
ADD2_ANY_CALLEE
template <int Begin, int End, class Body>
ADD2_FN void static_for(Body&& body) {
  if constexpr (Begin < End) {
    body(Index<Begin>{});
    static_for<Begin + 1, End>(body);
  }
}

template <class T>
ADD2_FN constexpr T clamped(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

ADD2_FN constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }

ADD2_FN constexpr int ceil_log2(int64_t n) {
  int bits = 0;
  while ((int64_t{1} << bits) < n) ++bits;
  return bits;
}

}  // namespace add2
