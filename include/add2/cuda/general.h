// The general route: any dtypes and any rank, element by element. Dtypes are run-time values, so
// one kernel for each arithmetic type stands behind all the typed ones.
#pragma once

#include "add2/cuda/index_map.h"
#include "add2/cuda/pack.h"
#include "add2/cuda/tuning.h"
#include "add2/functor.h"

namespace add2::cuda {

// Integers wrap, so all of them can be computed in 64 bits and cut down afterwards.
template <class Common>
using GeneralCompute = std::conditional_t<can_cast<Common, int64_t>, int64_t, Compute<Common>>;

template <class Op, class Value>
struct General {
  static constexpr int kThreads = tuning::kGeneralThreads;
  static constexpr int kElements = tuning::kGeneralElements / (sizeof(Value) > 4 ? 2 : 1);
  static constexpr bool kUsesSharedMemory = false;

  struct {
    char* data;
    DType dtype;
    Value constant;
    IndexMap<kGeneralRank - 1> map;
  } operand[Op::kOperands];
  DType common;
  uint32_t numel, blocks;
  Op op;

  General(const Plan& plan, const Op& functor)
      : common(plan.dtype),
        numel(plan.numel),
        blocks(ceil_div(plan.numel, kThreads * kElements)),
        op(functor) {
    for (int k = 0; k < Op::kOperands; ++k) {
      const Operand& source = plan.operand[k];
      operand[k].data = source.data;
      operand[k].dtype = source.dtype;
      operand[k].map.assign(plan, k);
      if (source.is_constant()) operand[k].constant = source.constant.as<Value>();
    }
  }

  ADD2_FN void run(uint32_t block, uint32_t thread) const {
    const uint32_t first = block * kThreads * kElements + thread;
    // Indices out of range are moved to the last element, so that loads need no guard.
    Array<uint32_t, kElements> index;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) {
      index[j] = first + j * kThreads < numel ? first + j * kThreads : numel - 1;
    }

    Array<Value, Op::kInputs> arguments[kElements];
    ADD2_UNROLL
    for (int i = 0; i < Op::kInputs; ++i) {
      const Values values = load(Op::kOutputs + i, index);
      ADD2_UNROLL
      for (int j = 0; j < kElements; ++j) arguments[j][i] = values[j];
    }
    Values results[Op::kOutputs];
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) {
      const auto result = evaluate(op, arguments[j]);
      ADD2_UNROLL
      for (int k = 0; k < Op::kOutputs; ++k) results[k][j] = result[k];
    }
    ADD2_UNROLL
    for (int k = 0; k < Op::kOutputs; ++k) store(k, first, index, results[k]);
  }

 private:
  using Values = Array<Value, kElements>;

  // A value on its way to or from another dtype passes through the common one.
  ADD2_FN void round_to_common(int k, Values& values) const {
    if (operand[k].dtype == common || dtype_of<Value> == common) return;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) values[j] = round_to(common, values[j]);
  }

  ADD2_FN Values load(int k, const Array<uint32_t, kElements>& index) const {
    Values values;
    ADD2_UNROLL
    for (int j = 0; j < kElements; ++j) values[j] = operand[k].constant;
    if (operand[k].data == nullptr) return values;

    const auto offset = operand[k].map.offsets(index);
    visit(operand[k].dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (can_cast<T, Value>) {
        ADD2_UNROLL
        for (int j = 0; j < kElements; ++j) {
          values[j] = cast<Value>(load_element<T>(operand[k].data, offset[j]));
        }
      }
    });
    round_to_common(k, values);
    return values;
  }

  ADD2_FN void store(int k, uint32_t first, const Array<uint32_t, kElements>& index,
                     Values values) const {
    round_to_common(k, values);
    const auto offset = operand[k].map.offsets(index);
    visit(operand[k].dtype, [&](auto tag) {
      using T = typename decltype(tag)::type;
      if constexpr (can_cast<Value, T> || std::is_same_v<Value, int64_t>) {
        ADD2_UNROLL
        for (int j = 0; j < kElements; ++j) {
          if (first + j * kThreads < numel)
            store_element(operand[k].data, offset[j], cast<T>(values[j]));
        }
      }
    });
  }
};

}  // namespace add2::cuda
