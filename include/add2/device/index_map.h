// From a linear index to an operand's offset, without dividing.
#pragma once

#include "add2/portable.h"

namespace add2::cuda {

ADD2_FN uint32_t at_most(uint32_t n, uint32_t limit) { return n < limit ? n : limit; }

// Divides by a d >= 2 that is known ahead of time; exact for numerators below 2^31.
struct Divisor {
  uint32_t multiplier, shift;

  static Divisor of(int64_t d) {
    const int bits = ceil_log2(d);
    return {uint32_t(ceil_div(int64_t{1} << (31 + bits), d)), uint32_t(bits - 1)};
  }

  ADD2_FN uint32_t quotient(uint32_t n) const {
#ifdef __CUDA_ARCH__
    return __umulhi(n, multiplier) >> shift;
#else
    return uint32_t(uint64_t{n} * multiplier >> 32) >> shift;
#endif
  }
};

// offset(i) = i * stride + the sum over terms of (i / period) * jump, in wrapping arithmetic.
//
// A term is the correction owed each time a dimension rolls over. Where that is zero the term is
// left out, so each operand pays only for its own shape: a dense one has no term, a row bias one.
template <int MaxTerms>
struct IndexMap {
  struct Term {
    Divisor period;
    uint32_t jump;
  };

  uint32_t stride;
  int terms;
  Term term[MaxTerms];

  // Dimension d, fastest first, has size_of(d) steps of stride_of(d). At most MaxTerms + 1 of them.
  template <class SizeOf, class StrideOf>
  void assign(int rank, SizeOf&& size_of, StrideOf&& stride_of) {
    stride = terms = 0;
    int64_t period = 1, reached = 0;
    for (int d = 0; d < rank; ++d) {
      const int64_t size = size_of(d), step = stride_of(d);
      if (size == 1) continue;
      if (period == 1) {
        stride = uint32_t(step);
      } else if (step != reached) {
        term[terms++] = {Divisor::of(period), uint32_t(step - reached)};
      }
      period *= size;
      reached = size * step;
    }
  }

  // Maps N indices at once, so that each term is fetched once.
  template <int N>
  ADD2_FN Array<int32_t, N> offsets(const Array<uint32_t, N>& index) const {
    Array<int32_t, N> offset;
    ADD2_UNROLL
    for (int j = 0; j < N; ++j) offset[j] = index[j] * stride;
    ADD2_NO_UNROLL
    for (int t = 0; t < terms; ++t) {
      const Term next = term[t];
      ADD2_UNROLL
      for (int j = 0; j < N; ++j)
        offset[j] = uint32_t(offset[j]) + next.period.quotient(index[j]) * next.jump;
    }
    return offset;
  }

  ADD2_FN int32_t offset(uint32_t index) const { return offsets<1>({index})[0]; }
};

// Most routes keep their arguments small. One takes any 31-bit index space.
constexpr int kUsualRank = 6;
constexpr int kAnyRank = 31;

}  // namespace add2::cuda
