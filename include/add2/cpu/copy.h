// Copies a block of elements from one layout to another.
#pragma once

#include "add2/cpu/isa.h"
#include "add2/cpu/tuning.h"

namespace add2::cpu {

// Element (col, row) is at data + (col * col_stride + row * row_stride) * the element's size.
struct View {
  char* data;
  int64_t col_stride, row_stride;

  View transposed() const { return {data, row_stride, col_stride}; }

  template <int Size>
  char* at(int64_t col, int64_t row) const {
    return data + (col * col_stride + row * row_stride) * Size;
  }
};

template <class Bits>
void copy_rows(View to, View from, int64_t cols, int64_t rows) {
  constexpr int kSize = sizeof(Bits);
  for (int64_t row = 0; row < rows; ++row) {
    char* target = to.at<kSize>(0, row);
    const char* source = from.at<kSize>(0, row);
    if (to.col_stride == 1 && from.col_stride == 1) {
      memcpy(target, source, cols * kSize);
    } else if (to.col_stride == 1 && from.col_stride == 0) {
      const Bits repeated = read<Bits>(source);
      for (int64_t col = 0; col < cols; ++col) memcpy(target + col * kSize, &repeated, kSize);
    } else {
      for (int64_t col = 0; col < cols; ++col) {
        memcpy(to.at<kSize>(col, row), from.at<kSize>(col, row), kSize);
      }
    }
  }
}

#ifdef ADD2_X86
// Turns a square of 16-byte lines. Interleaving line i with line i + n/2, log2(n) times, does it.
template <int Size>
ADD2_FN void transpose_square(char* to, int64_t to_pitch, const char* from, int64_t from_pitch) {
  constexpr int kLines = 16 / Size;
  __m128i line[kLines], next[kLines];
  static_for<0, kLines>([&](auto i) { line[i] = read<__m128i>(from + i * from_pitch); });
  static_for<0, ceil_log2(kLines)>([&](auto) {
    static_for<0, kLines / 2>([&](auto i) {
      const __m128i a = line[i], b = line[i + kLines / 2];
      __m128i &low = next[2 * i], &high = next[2 * i + 1];
      if constexpr (Size == 1) low = _mm_unpacklo_epi8(a, b), high = _mm_unpackhi_epi8(a, b);
      if constexpr (Size == 2) low = _mm_unpacklo_epi16(a, b), high = _mm_unpackhi_epi16(a, b);
      if constexpr (Size == 4) low = _mm_unpacklo_epi32(a, b), high = _mm_unpackhi_epi32(a, b);
      if constexpr (Size == 8) low = _mm_unpacklo_epi64(a, b), high = _mm_unpackhi_epi64(a, b);
    });
    static_for<0, kLines>([&](auto i) { line[i] = next[i]; });
  });
  static_for<0, kLines>([&](auto i) { memcpy(to + i * to_pitch, &line[i], 16); });
}

// `from` is dense along its columns and `to` along its rows; both sides are at least a square's.
template <int Size>
__attribute__((flatten)) void transpose(View to, View from, int64_t cols, int64_t rows) {
  constexpr int kLines = 16 / Size;
  for (int64_t col = 0; col < cols; col += kLines) {
    // Each column is too short for the hardware to start fetching ahead on its own.
    const int64_t ahead = col + tuning::kPrefetchColumns;
    for (int64_t next = ahead; next < std::min(ahead + kLines, cols); ++next) {
      for (int64_t row = 0; row < rows; row += 64 / Size) {
        __builtin_prefetch(from.at<Size>(next, row), 0, 2);
      }
      __builtin_prefetch(from.at<Size>(next, rows - 1), 0, 2);
    }
    // The last square of each side overlaps the one before it.
    const int64_t x = std::min(col, cols - kLines);
    for (int64_t row = 0; row < rows; row += kLines) {
      const int64_t y = std::min(row, rows - kLines);
      transpose_square<Size>(to.at<Size>(x, y), to.row_stride * Size, from.at<Size>(x, y),
                             from.col_stride * Size);
    }
  }
}
#endif

template <class Bits>
void copy_block(View to, View from, int64_t cols, int64_t rows) {
#ifdef ADD2_X86
  if (to.col_stride == 1 && from.row_stride == 1 && std::abs(from.col_stride) > 1 &&
      std::min(cols, rows) >= int64_t{16 / sizeof(Bits)}) {
    return transpose<sizeof(Bits)>(to, from, cols, rows);
  }
#endif
  // Follow the source's own order, unless that would make the inner loop very short.
  constexpr int64_t kShortLoop = 8;
  const bool by_column =
      std::min(cols, rows) < kShortLoop
          ? rows > cols
          : from.row_stride != 0 && std::abs(from.row_stride) < std::abs(from.col_stride);
  by_column ? copy_rows<Bits>(to.transposed(), from.transposed(), rows, cols)
            : copy_rows<Bits>(to, from, cols, rows);
}

inline void copy_block(View to, View from, int64_t cols, int64_t rows, int size) {
  switch (size) {
    case 1: return copy_block<uint8_t>(to, from, cols, rows);
    case 2: return copy_block<uint16_t>(to, from, cols, rows);
    case 4: return copy_block<uint32_t>(to, from, cols, rows);
    case 8: return copy_block<uint64_t>(to, from, cols, rows);
    default: return copy_block<Array<uint64_t, 2>>(to, from, cols, rows);
  }
}

}  // namespace add2::cpu
