// The scattered route: element by element, with neighbouring threads on neighbouring elements.
// It takes what packs do not suit: small calls, outputs with gaps, and all that has no typed
// kernel.
#pragma once

#include "add2/cuda/block_order.h"
#include "add2/cuda/signature.h"

namespace add2::cuda {

// In place of a Signature: dtypes are run-time values, so one kernel serves an arithmetic type.
// Integers wrap, so they can be computed in more bits and cut down afterwards. In 32 bits,
// where that is enough, they run up to 1.6x as fast as in 64 (H100).
template <class Value>
struct AnyDTypes {
  using Common = Value;
  template <int K>
  using Stored = Value;
};

template <class Common>
using AnyDTypesFor = AnyDTypes<
    std::conditional_t<can_cast<Common, int32_t> && sizeof(Common) <= 4, int32_t, Compute<Common>>>;

template <class Op, class Sig>
struct Scattered {
  using Value = Compute<typename Sig::Common>;

  static constexpr bool kTyped = !std::is_same_v<Sig, AnyDTypes<Value>>;
  static constexpr int kThreads = tuning::kScatteredThreads;
  static constexpr int kElements = tuning::kScatteredElements / (sizeof(Value) > 4 ? 2 : 1);
  static constexpr bool kUsesSharedMemory = false;

  struct {
    char* data;
    DType dtype;
    Value constant;
    IndexMap<(kTyped ? kTypedRank : kAnyRank) - 1> map;
  } operand[Op::kOperands];
  DType common;
  BlockOrder order;
  uint32_t numel, blocks;
  Op op;

  Scattered(const Plan& plan, const Op& functor)
      : common(plan.dtype),
        order(plan, plan.numel, kThreads * kElements),
        numel(plan.numel),
        blocks(order.blocks),
        op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) {
      const Operand& source = plan.operand[k];
      operand[k].data = source.data;
      operand[k].dtype = source.dtype;
      operand[k].map.assign(plan, k);
      operand[k].constant = source.is_constant() ? source.constant.as<Value>() : Value{};
    }
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    const uint32_t first = order.chunk.offset(block) * uint32_t{kThreads * kElements} + thread;
    if (first >= numel) return;
    // Indices out of range are moved to the last element, so that loads need no guard.
    Indices index;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) index[j] = at_most(first + j * kThreads, numel - 1);

    Array<Pack, kElements> loaded[Op::kOperands] = {};
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) { load<k.value>(index, loaded[k]); });
    Array<Value, Op::kInputs> arguments[kElements];
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      const Values values = unpack<k.value>(loaded[k]);
      ADD2_UNROLL
      for (int j = 0; j < kElements; ++j) arguments[j][k - Op::kOutputs] = values[j];
    });
    Values results[Op::kOutputs];
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) {
      const auto result = evaluate(op, arguments[j]);
      ADD2_UNROLL
      for (int k = 0; k < Op::kOutputs; ++k) results[k][j] = result[k];
    }
    static_for<0, Op::kOutputs>([&](auto k) { store<k.value>(numel - first, index, results[k]); });
  }

 private:
  using Indices = Array<uint32_t, kElements>;
  using Values = Array<Value, kElements>;

  template <int K, class Body>
  ADD2_FN void with_stored_type(Body&& body) const {
    if constexpr (kTyped) {
      body(Tag<typename Sig::template Stored<K>>{});
    } else {
      visit(operand[K].dtype, body);
    }
  }

  // A typed kernel leaves elements as they are stored, so that no load is waited for until all
  // are under way. For the other, a second switch over the dtypes would cost more than the wait.
  template <int K>
  using Held = typename Sig::template Stored<K>;

  template <int K>
  ADD2_FN void load(const Indices& index, Array<Pack, kElements>& held) const {
    if (operand[K].data == nullptr) return;
    const auto offset = operand[K].map.offsets(index);
    with_stored_type<K>([&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (can_cast<T, Held<K>>) {
        ADD2_UNROLL
        for (int j = 0; j < kElements; ++j) {
          held[j].set(0, cast<Held<K>>(load_element<T>(operand[K].data, offset[j])));
        }
      }
    });
  }

  // A value on its way to or from another dtype passes through the common one.
  ADD2_FN void round_to_common(int k, Values& values) const {
    if constexpr (!kTyped) {
      if (operand[k].dtype == common || dtype_of<Value> == common) return;
      ADD2_UNROLL
      for (int j = 0; j < kElements; ++j) values[j] = round_to(common, values[j]);
    }
  }

  template <int K>
  ADD2_FN Values unpack(const Array<Pack, kElements>& loaded) const {
    Values values;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) values[j] = operand[K].constant;
    if (operand[K].data == nullptr) return values;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) {
      values[j] = cast<Value>(cast<typename Sig::Common>(loaded[j].template get<Held<K>>(0)));
    }
    round_to_common(K, values);
    return values;
  }

  template <int K>
  ADD2_FN void store(uint32_t left, const Indices& index, Values values) const {
    round_to_common(K, values);
    const auto offset = operand[K].map.offsets(index);
    char* const data = in_register(operand[K].data);
    with_stored_type<K>([&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (can_cast<Value, T> || can_cast<Value, int64_t> || kTyped) {
        ADD2_UNROLL
        for (int j = 0; j < kElements; ++j) {
          if (uint32_t(j * kThreads) < left) store_element(data, offset[j], cast<T>(values[j]));
        }
      }
    });
  }
};

}  // namespace add2::cuda
