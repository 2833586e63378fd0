// Casts dense arrays from one dtype to another.
#pragma once

#include "add2/cpu/isa.h"

namespace add2::cpu {

using Converter = void (*)(char* to, const char* from, int64_t n);

template <class To, class From>
struct Convert {
  template <Isa isa>
  static ADD2_FN void run(char* to_bytes, const char* from_bytes, int64_t n) {
    using Lanes = HalfLanes<isa>;
    To* to = reinterpret_cast<To*>(to_bytes);
    const From* from = reinterpret_cast<const From*>(from_bytes);
    int64_t done = 0;
    if constexpr (Lanes::kCount > 0 && std::is_same_v<Convert, Convert<float, Half>>) {
      for (; done + Lanes::kCount <= n; done += Lanes::kCount) Lanes::widen(to + done, from + done);
    } else if constexpr (Lanes::kCount > 0 && std::is_same_v<Convert, Convert<Half, float>>) {
      for (; done + Lanes::kCount <= n; done += Lanes::kCount)
        Lanes::narrow(to + done, from + done);
    }
    ADD2_INDEPENDENT
    for (int64_t i = done; i < n; ++i) to[i] = cast<To>(from[i]);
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
      if constexpr (can_cast<From, To> && !std::is_same_v<From, To>) {
        // Compile time is spent on the casts that mixed precision needs.
        constexpr Isa kWidest = kind_of<To> == Kind::Floating ? Isa::Avx2 : Isa::Baseline;
        found = version<Converter, Convert<To, From>, kWidest>(isa);
      }
    });
  });
  return found;
}

}  // namespace add2::cpu
