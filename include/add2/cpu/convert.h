// Casts dense arrays from one dtype to another.
#pragma once

#include "add2/cpu/isa.h"

namespace add2::cpu {

using Converter = void (*)(char* to, const char* from, int64_t n);

template <class To, class From>
ADD2_FN void cast_each(To* to, const From* from, int64_t n) {
  ADD2_INDEPENDENT
  for (int64_t i = 0; i < n; ++i) {
    if constexpr (std::is_same_v<From, Bool>) {
      // As a byte, since GCC does not vectorise the cast of a bool.
      to[i] = cast<To>(std::min<uint8_t>(from[i].byte, 1));
    } else {
      to[i] = cast<To>(from[i]);
    }
  }
}

template <class To, class From>
struct Convert {
  template <Isa isa>
  static ADD2_FN void run(char* to_bytes, const char* from_bytes, int64_t n) {
    using Lanes = HalfLanes<isa>;
    To* to = reinterpret_cast<To*>(to_bytes);
    const From* from = reinterpret_cast<const From*>(from_bytes);
    int64_t done = 0;
    constexpr bool kHasHalves = std::is_same_v<From, Half> || std::is_same_v<To, Half>;
    if constexpr (Lanes::kCount > 0 && kHasHalves && can_cast<From, To>) {
      for (; done + kLoopStep <= n; done += kLoopStep) {
        float wide[kLoopStep];
        if constexpr (std::is_same_v<From, Half>) {
          widen_step<Lanes>(wide, from + done);
          cast_each(to + done, wide, kLoopStep);
        } else {
          if constexpr (std::is_same_v<From, double>) {
            for (int i = 0; i < kLoopStep; ++i) wide[i] = before_narrowing(from[done + i]);
          } else {
            cast_each(wide, from + done, kLoopStep);
          }
          narrow_step<Lanes>(to + done, wide);
        }
      }
    }
    cast_each(to + done, from + done, n - done);
  }
};

// Null if there is nothing to convert.
inline Converter converter(DType to, DType from, Isa isa) {
  Converter found = nullptr;
  if (to == from) return found;
  visit(to, [&](auto to_tag) {
    visit(from, [&](auto from_tag) {
      using To = typename decltype(to_tag)::type;
      using From = typename decltype(from_tag)::type;
      if constexpr (!std::is_same_v<From, To>) {
        // Compile time is spent on the casts that mixed precision needs.
        constexpr bool kIsUsual = kind_of<To> == Kind::Floating && can_cast<From, To>;
        constexpr Isa kWidest = kIsUsual ? Isa::Avx2 : Isa::Baseline;
        found = version<Converter, Convert<To, From>, kWidest>(isa);
      }
    });
  });
  return found;
}

}  // namespace add2::cpu
