// Up to 16 bytes of consecutive elements in registers: the unit that kernels load and store.
#pragma once

#include "add2/dtype.h"

namespace add2::cuda {

constexpr int kPackBytes = 16;

// Words rather than typed elements, so that a load is not unpacked, and waited for, before its use.
struct Pack {
  uint32_t word[kPackBytes / 4];

  template <class T>
  ADD2_FN T get(int j) const {
    if constexpr (sizeof(T) >= 4) {
      return read<T>(word + j * sizeof(T) / 4);
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      const uint32_t bits = word[j / kPerWord] >> (j % kPerWord * 8 * sizeof(T));
      return read<T>(&bits);
    }
  }

  // Element j must still be zero.
  template <class T>
  ADD2_FN void set(int j, T value) {
    if constexpr (sizeof(T) >= 4) {
      memcpy(word + j * sizeof(T) / 4, &value, sizeof(T));
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
      word[j / kPerWord] |= uint32_t{bit_cast<Bits>(value)} << (j % kPerWord * 8 * sizeof(T));
    }
  }
};

// Stops the compiler from working a pointer out afresh for each guarded access to it.
ADD2_FN char* in_register(char* global) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
#endif
  return global;
}

// With dependent launch a grid may start while the one before it still runs. No global memory may
// be touched before this, which is why no pointer is __restrict__: the compiler is free to hoist
// such loads over it. The next grid is not released early: that gained nothing, and cost some calls
// of about one wave a fifth.
ADD2_FN void wait_for_kernel_before() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Brings the line at an address into L2.
ADD2_FN void prefetch([[maybe_unused]] const char* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// N elements of type T that move in one instruction, and so must be aligned to their total size.
template <class T, int N>
struct Packed {
  static constexpr int kBytes = sizeof(T) * N, kWords = (kBytes + 3) / 4;
  static_assert(kBytes <= kPackBytes);

  static ADD2_FN Pack load(const char* base, int32_t offset) {
    const Memory memory = *reinterpret_cast<const Memory*>(base + int64_t{offset} * kStep);
    Pack pack{};
    ADD2_UNROLL
    for (int w = 0; w < kWords; ++w) pack.word[w] = memory.word[w];
    return pack;
  }

  // Lets what it reads be the first to leave the cache. A hint, so only full packs bother.
  static ADD2_FN Pack load_evicting(const char* base, int32_t offset) {
#ifdef __CUDA_ARCH__
    if constexpr (kBytes == sizeof(uint4)) {
      return bit_cast<Pack>(__ldcs(reinterpret_cast<const uint4*>(base + int64_t{offset} * kStep)));
    }
#endif
    return load(base, offset);
  }

  static ADD2_FN void store(char* base, int32_t offset, const Pack& pack) {
    Memory memory;
    ADD2_UNROLL
    for (int w = 0; w < kWords; ++w) memory.word[w] = Word(pack.word[w]);
    *reinterpret_cast<Memory*>(base + int64_t{offset} * kStep) = memory;
  }

  // For any alignment: loads the two aligned packs that the elements lie in, and shifts.
  static ADD2_FN Pack load_shifted(const char* base, int32_t offset) {
    const char* address = base + int64_t{offset} * kStep;
    const uint32_t excess = reinterpret_cast<uintptr_t>(address) % kBytes;
    const Pack low = load(address - excess, 0), high = load(address - excess, N);
    if constexpr (kBytes < 4) return {{(low.word[0] | high.word[0] << 8 * kBytes) >> 8 * excess}};
    uint32_t both[2 * kWords];
    ADD2_UNROLL
    for (int w = 0; w < kWords; ++w) both[w] = low.word[w], both[kWords + w] = high.word[w];
    // Selects, since indexing registers by a run-time value would spill them.
    ADD2_UNROLL
    for (int by = kWords / 2; by > 0; by /= 2) {
      ADD2_UNROLL
      for (int w = 0; w < kWords + by; ++w) both[w] = excess & (4 * by) ? both[w + by] : both[w];
    }
    Pack pack{};
    ADD2_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const uint64_t pair = uint64_t{both[w + 1]} << 32 | both[w];
      pack.word[w] = sizeof(T) >= 4 ? both[w] : uint32_t(pair >> (excess % 4 * 8));
    }
    return pack;
  }

  // Element by element, `step` apart. Those outside [0, last] are moved to that range's edge.
  static ADD2_FN Pack load_within(const char* base, int32_t offset, int step, int32_t last) {
    Pack pack{};
    ADD2_UNROLL
    for (int j = 0; j < N; ++j) {
      pack.set(j, Packed<T, 1>::load(base, clamped(offset + j * step, 0, last)).template get<T>(0));
    }
    return pack;
  }

  // Of an aligned pack that starts at `column`, the part that lies in a row of that length.
  static ADD2_FN void store_in_row(char* base, int32_t offset, const Pack& pack, int32_t column,
                                   int32_t length) {
    if (column >= 0 && column + N <= length) return store(base, offset, pack);
    char* const start = in_register(base + offset * kStep);
    ADD2_UNROLL
    for (int j = 0; j < N; ++j) {
      if (uint32_t(column + j) >= uint32_t(length)) continue;
      Packed<T, 1>::store(start, j, Packed<T, 1>::splat(pack.get<T>(j)));
    }
  }

  // The first `count` elements of one pack, and the rest of another.
  static ADD2_FN Pack joined(const Pack& front, int count, const Pack& back) {
    Pack pack{};
    ADD2_UNROLL
    for (int w = 0; w < kWords; ++w) {
      const int bits = clamped<int>(8 * sizeof(T) * count - 32 * w, 0, 32);
      const uint32_t of_back = uint32_t(uint64_t{0xFFFFFFFF} << bits);
      pack.word[w] = (front.word[w] & ~of_back) | (back.word[w] & of_back);
    }
    return pack;
  }

  static ADD2_FN Pack splat(T value) {
    Pack pack{};
    ADD2_UNROLL
    for (int j = 0; j < N; ++j) pack.set(j, value);
    return pack;
  }

  template <class Value>
  static ADD2_FN Pack from(const Array<Value, N>& values) {
    Pack pack{};
    if constexpr (is_float16<T> && N > 1 && std::is_same_v<Value, float>) {
      ADD2_UNROLL
      for (int w = 0; w < kWords; ++w)
        pack.word[w] = narrow_pair<T>(values[2 * w], values[2 * w + 1]);
    } else {
      ADD2_UNROLL
      for (int j = 0; j < N; ++j) pack.set(j, cast<T>(values[j]));
    }
    return pack;
  }

 private:
  static constexpr int64_t kStep = sizeof(T);
  using Word =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  struct alignas(kBytes) Memory {
    Word word[kWords];
  };
};

template <class T>
ADD2_FN T load_element(const char* base, int32_t offset) {
  return Packed<T, 1>::load(base, offset).template get<T>(0);
}

template <class T>
ADD2_FN void store_element(char* base, int32_t offset, T value) {
  Packed<T, 1>::store(base, offset, Packed<T, 1>::splat(value));
}

}  // namespace add2::cuda
