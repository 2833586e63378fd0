// Stores that bypass the cache. An ordinary store first reads the line that it is about to replace,
// which is a quarter of an add's traffic once its operands have outgrown the cache.
#pragma once

#include "add2/cpu/isa.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace add2::cpu {

constexpr int kLineBytes = 64;

// Whole cache lines.
inline void stream(void* to, const void* from, size_t bytes) {
#ifdef ADD2_X86
  for (size_t i = 0; i < bytes / sizeof(__m128i); ++i) {
    _mm_stream_si128(static_cast<__m128i*>(to) + i, static_cast<const __m128i*>(from)[i]);
  }
#else
  memcpy(to, from, bytes);
#endif
}

// Until this, other threads may not see what was streamed.
inline void finish_streaming() {
#ifdef ADD2_X86
  _mm_sfence();
#endif
}

// The system clears a new page at its first store, through the cache; streaming then costs 10%.
inline bool is_mapped([[maybe_unused]] const char* address) {
#if defined(__linux__) && defined(ADD2_X86)
  constexpr uintptr_t kPageBytes = 4096;
  const uintptr_t page = reinterpret_cast<uintptr_t>(address) / kPageBytes * kPageBytes;
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(page), 1, &state) == 0 && (state & 1);
#else
  return false;
#endif
}

// An output that is also an input has been read already, and gains nothing.
inline bool should_stream(const Plan& plan, int64_t cached_bytes) {
  if (plan.dim[0].size < cached_bytes / tuning::kStreamedRowDivisor) return false;
  int64_t bytes = 0;
  for (int k = 0; k < plan.operands; ++k) {
    if (k > 0 && plan.operand[k].data == plan.operand[0].data) return false;
    int64_t own = size_of(plan.operand[k].dtype);
    for (int d = 0; d < plan.rank; ++d) own *= plan.dim[d].stride[k] ? plan.dim[d].size : 1;
    bytes += own;
  }
  if (bytes <= cached_bytes) return false;
  const Dim& outer = plan.dim[plan.rank - 1];
  const int64_t middle = outer.size / 2 * outer.stride[0] * size_of(plan.operand[0].dtype);
  return is_mapped(plan.operand[0].data + middle);
}

}  // namespace add2::cpu
