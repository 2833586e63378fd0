// What the kernels of grid reductions share. A grid reduction adds up more terms than a block can
// hold, so it has a kernel of its own. Its terms come from a Program of fuse's, which computes them
// from its inputs, so the pointwise work before a reduction needs no pass of its own.
//
// Such a kernel's first argument is a struct of 8-byte members, which the host fills word by word.
// Two policies make up most of it. The Source says how terms are added: it has a State with
// push_each() and absorb(), and start(i) gives the empty State of result i. The Sink's store(i,
// state) writes that result.
#pragma once

#include "add2/device/orders.h"
#include "add2/device/pack.h"
#include "add2/device/row_shape.h"
#include "add2/functor.h"

namespace add2::cuda {

// The inputs of `Width` consecutive terms along dimension `Along`, in registers.
template <class Program, int Width, int Along>
class TermPack {
 public:
  using Arguments = TermArguments<Program::kInputs>;

  __device__ __forceinline__ void load(const Arguments& from, uint32_t i0, uint32_t i1,
                                       uint32_t i2) {
    static_for<0, Program::kInputs>([&](auto k) {
      constexpr int K = decltype(k)::value;
      using T = typename SlotAt<K>::Type;
      const int32_t* const stride = from.operand[K].stride;
      const int32_t first = i0 * stride[0] + i1 * stride[1] + i2 * stride[2];
      const char* const data = from.operand[K].data;
      if constexpr (SlotAt<K>::kExtent == Extent::PerRow) {
        held_[K][0] = Packed<T, 1>::load(data, first);
      } else if constexpr (SlotAt<K>::kExtent == Extent::Whole) {
        ADD2_UNROLL
        for (int j = 0; j < Width; j += kPerPack<K>)
          held_[K][j / kPerPack<K>] = Packed<T, kPerPack<K>>::load(data, first + j);
      } else {
        ADD2_UNROLL
        for (int j = 0; j < Width; ++j) {
          Pack& pack = held_[K][j / kPerPack<K>];
          if (j % kPerPack<K> == 0) pack = {};
          pack.set(j % kPerPack<K>, load_element<T>(data, first + j * stride[Along]));
        }
      }
    });
  }

  // Returns the terms at position j, as a Tuple of floats.
  template <int K = 0, class... Values>
  __device__ __forceinline__ auto terms(const Program& program, int j, Values... values) const {
    if constexpr (K == Program::kInputs) {
      return program(values...);
    } else {
      const int i = SlotAt<K>::kExtent == Extent::PerRow ? 0 : j;
      const Pack& pack = held_[K][i / kPerPack<K>];
      return terms<K + 1>(program, j, values...,
                          pack.get<typename SlotAt<K>::Type>(i % kPerPack<K>));
    }
  }

  // How many TermPacks a thread should load before it uses the first, to fill so many registers.
  static constexpr int in_flight(int registers, int most = 8) {
    return clamped<int>(4 * registers / bytes(), 1, most);
  }

 private:
  template <int K>
  using SlotAt = TypeAt<K, typename Program::Slots>;
  template <int K>
  static constexpr int kPerPack =
      clamped<int>(kPackBytes / sizeof(typename SlotAt<K>::Type), 1, Width);

  template <int K = 0>
  static constexpr int bytes() {
    if constexpr (K == Program::kInputs) {
      return 0;
    } else {
      const int count = SlotAt<K>::kExtent == Extent::PerRow ? 1 : Width;
      return clamped<int>(count * sizeof(typename SlotAt<K>::Type), 4, 64) + bytes<K + 1>();
    }
  }

  Pack held_[Program::kInputs][ceil_div(Width * 8, kPackBytes)];
};

// Shared memory for states, which may have constructors.
template <class State, int Count>
__device__ __forceinline__ State* shared_states() {
  __shared__ Words<State> words[Count];
  return reinterpret_cast<State*>(words);
}

// In each of `columns` columns of a table in shared memory, row i absorbs row i + height/2, then
// row i + height/4, and so on. The whole block must call it, and the first row gets the results.
template <class State>
__device__ __forceinline__ void halve_rows(State* table, uint32_t height, uint32_t columns) {
  for (uint32_t half = height / 2 * columns; half >= columns; half /= 2) {
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < half; i += blockDim.x) table[i].absorb(table[i + half]);
  }
  __syncthreads();
}

// ---- The policies of a plain sum

struct PlainSum {
  struct State : Sum {
    ADD2_FN void push(const Tuple<float>& terms) { Sum::push(terms.first, {}); }

    template <int N, class TermsAt>
    static ADD2_FN void push_each(State (&states)[N], const TermsAt& terms_at) {
      ADD2_UNROLL
      for (int j = 0; j < N; ++j) states[j].push(terms_at(j));
    }

    ADD2_FN void skip() {}
    ADD2_FN void fold(State other) { absorb(other); }
  };

  uint64_t unused;

  ADD2_FN State start(uint32_t) const { return {}; }
};

// `factor` is 1 for a sum, and the reciprocal of the count for a mean.
template <class T>
struct ScaledTotals {
  T* totals;
  double factor;

  ADD2_FN void store(uint32_t i, Sum sum) const {
    totals[i] = cast<T>(rounded_product(sum.value, float(factor)));
  }
};

// The sink of a reduction's first kernel, where several blocks share one result.
struct Partials {
  void* states;

  template <class State>
  ADD2_FN void store(uint32_t i, State state) const {
    static_cast<State*>(states)[i] = state;
  }
};

}  // namespace add2::cuda
