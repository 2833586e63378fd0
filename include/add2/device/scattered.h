// The scattered route: element by element, with neighbouring threads on neighbouring elements.
// It takes what packs do not suit: small calls, operands with wide gaps, any rank, and dtypes that
// have no kernel of their own.
#pragma once

#include "add2/device/element.h"
#include "add2/device/index_map.h"

namespace add2::cuda {

// What an untyped kernel can move between memory and its functor. The router sees to it that a plan
// asks for nothing else. An integer may stand for a narrower one or a bool, and be stored as such.
ADD2_FN constexpr bool untyped_loads(DType stored, DType value) {
  return kind(stored) <= kind(value);
}

ADD2_FN constexpr bool untyped_stores(DType stored, DType value) {
  return kind(stored) >= kind(value) || kind(value) == Kind::Integer;
}

template <int N, int Rank>
struct ScatteredArguments {
  uint32_t numel;
  DType common;
  bool is_tiny;       // A thread then takes one element.
  IndexMap<2> chunk;  // From the number of a block.
  struct {
    char* data;
    DType dtype;
    IndexMap<Rank - 1> map;
  } operand[N];
};

// An `Untyped` kernel reads each operand's dtype at run time, so one serves an arithmetic type.
template <class Sig, int Rank = kUsualRank, bool Untyped = false>
struct Scattered : ScatteredArguments<Sig::kOperands, Rank> {
  using Signature = Sig;
  static constexpr int kThreads = scattered_shape(Sig::operands()).threads;
  static constexpr int kElements = scattered_shape(Sig::operands()).steps;
  static constexpr bool kUsesSharedMemory = false;

  ADD2_FN void run(const Arithmetic<Sig>& arithmetic, uint32_t block, uint32_t thread) const {
    if constexpr (Rank == kUsualRank && !Untyped) {
      if (this->is_tiny) {
        return process_element(arithmetic, this->operand, block * kThreads + thread, this->numel);
      }
    }
    const uint32_t first = this->chunk.offset(block) * uint32_t{kThreads * kElements} + thread;
    if (first >= this->numel) return;
    // Indices out of range are moved to the last element, so that loads need no guard.
    Indices index;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) index[j] = at_most(first + j * kThreads, this->numel - 1);

    Elements held[Sig::kOperands] = {};
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      if (!arithmetic.is_number(k)) load<k.value>(index, held[k]);
    });
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) { round_to_common<k.value>(held[k]); });
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) {
      Array<Pack, Sig::kInputs> inputs;
      static_for<0, Sig::kInputs>([&](auto i) { inputs[i] = held[Sig::kOutputs + i][j]; });
      const auto outputs = arithmetic.template apply<1>(inputs);
      static_for<0, Sig::kOutputs>([&](auto k) { held[k][j] = outputs[k]; });
    }
    static_for<0, Sig::kOutputs>([&](auto k) {
      round_to_common<k.value>(held[k]);
      store<k.value>(this->numel - first, index, held[k]);
    });
  }

 private:
  using Indices = Array<uint32_t, kElements>;
  using Elements = Array<Pack, kElements>;  // One in each pack.

  // A typed kernel leaves elements as they are stored, so that no load is waited for until all are
  // under way. For an untyped one, a second switch over the dtypes would cost more than the wait.
  template <int K>
  using Held = typename Sig::template Stored<K>;

  template <int K>
  static constexpr bool kIsCommon = std::is_same_v<Held<K>, typename Sig::Common>;

  template <int K, class Body>
  ADD2_FN void with_stored_type(Body&& body) const {
    if constexpr (Untyped) {
      visit(this->operand[K].dtype, body);
    } else {
      body(Tag<Held<K>>{});
    }
  }

  template <int K>
  ADD2_FN void load(const Indices& index, Elements& held) const {
    const auto offset = this->operand[K].map.offsets(index);
    with_stored_type<K>([&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (untyped_loads(dtype_of<T>, dtype_of<Held<K>>)) {
        ADD2_UNROLL
        for (int j = 0; j < kElements; ++j) {
          T x = load_element<T>(this->operand[K].data, offset[j]);
          // A double must not be rounded to the nearest float on its way to 16 bits.
          if constexpr (Untyped && kIsCommon<K> && std::is_same_v<T, double>) {
            x = round_to(this->common, x);
          }
          held[j].set(0, cast<Held<K>>(x));
        }
      }
    });
  }

  // A value on its way to or from another dtype passes through the common one.
  template <int K>
  ADD2_FN void round_to_common(Elements& held) const {
    if constexpr (Untyped && kIsCommon<K>) {
      if (this->operand[K].dtype == this->common || dtype_of<Held<K>> == this->common) return;
      ADD2_UNROLL
      for (int j = 0; j < kElements; ++j) {
        held[j] =
            Packed<Held<K>, 1>::splat(round_to(this->common, held[j].template get<Held<K>>(0)));
      }
    }
  }

  template <int K>
  ADD2_FN void store(uint32_t left, const Indices& index, const Elements& held) const {
    const auto offset = this->operand[K].map.offsets(index);
    char* const data = in_register(this->operand[K].data);
    with_stored_type<K>([&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (untyped_stores(dtype_of<T>, dtype_of<Held<K>>)) {
        ADD2_UNROLL
        for (int j = 0; j < kElements; ++j) {
          const T x = cast<T>(held[j].template get<Held<K>>(0));
          if (uint32_t(j * kThreads) < left) store_element(data, offset[j], x);
        }
      }
    });
  }
};

}  // namespace add2::cuda
