// Moves a block of an operand to or from a dense buffer: strides and dtypes are dealt with here,
// once for all functors.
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

// Element (col, row) is at data + (col * col_stride + row * row_stride) * the element's size.
struct View {
  char* data;
  int64_t col_stride, row_stride;
};

template <int Size>
void copy_block(View to, View from, int64_t cols, int64_t rows) {
  using Element = Array<char, Size>;
  for (int64_t row = 0; row < rows; ++row) {
    char* target = to.data + row * to.row_stride * Size;
    const char* source = from.data + row * from.row_stride * Size;
    if (to.col_stride == 1 && from.col_stride == 1) {
      memcpy(target, source, cols * Size);
    } else if (to.col_stride == 1 && from.col_stride == 0) {
      const Element repeated = read<Element>(source);
      for (int64_t col = 0; col < cols; ++col) memcpy(target + col * Size, &repeated, Size);
    } else {
      for (int64_t col = 0; col < cols; ++col) {
        memcpy(target + col * to.col_stride * Size, source + col * from.col_stride * Size, Size);
      }
    }
  }
}

// With `by_column`, the inner loop runs down the columns.
inline void copy_block(View to, View from, int64_t cols, int64_t rows, int size, bool by_column) {
  if (by_column) {
    std::swap(to.col_stride, to.row_stride);
    std::swap(from.col_stride, from.row_stride);
    std::swap(cols, rows);
  }
  switch (size) {
    case 1: return copy_block<1>(to, from, cols, rows);
    case 2: return copy_block<2>(to, from, cols, rows);
    case 4: return copy_block<4>(to, from, cols, rows);
    case 8: return copy_block<8>(to, from, cols, rows);
    default: return copy_block<16>(to, from, cols, rows);
  }
}

}  // namespace add2::cpu
