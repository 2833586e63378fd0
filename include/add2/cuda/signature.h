// The dtypes that a typed kernel is compiled for, and the functor applied to packs of them.
#pragma once

#include <tuple>

#include "add2/cuda/pack.h"
#include "add2/functor.h"
#include "add2/plan.h"

namespace add2::cuda {

// The common dtype, then how each operand is stored, outputs first.
template <class CommonType, class... StoredTypes>
struct Signature {
  using Common = CommonType;
  template <int K>
  using Stored = std::tuple_element_t<K, std::tuple<StoredTypes...>>;

  static constexpr int kLargestSize = int(std::max({sizeof(StoredTypes)...}));
  static constexpr int kWidth = kPackBytes / kLargestSize;  // Elements in a pack.
  static constexpr bool kFlatOnly = false;

  static bool matches(const Plan& plan) {
    constexpr DType kStored[] = {dtype_of<StoredTypes>...};
    for (int k = 0; k < int{sizeof...(StoredTypes)}; ++k) {
      if (plan.operand[k].dtype != kStored[k]) return false;
    }
    return plan.dtype == dtype_of<Common>;
  }
};

// A signature that gets the flat kernel alone, which takes a tenth of the time to compile.
template <class... Types>
struct FlatSignature : Signature<Types...> {
  static constexpr bool kFlatOnly = true;
};

template <class T, int Operands, class... Stored>
struct Uniform : Uniform<T, Operands - 1, T, Stored...> {};

template <class T, class... Stored>
struct Uniform<T, 0, Stored...> : Signature<T, Stored...> {};

// Specialise this to give mixed dtypes typed kernels. Those not listed are scattered.
template <class Op>
struct MixedSignatures {
  using type = std::tuple<>;
};

// Whether operand k is at a pack boundary `head` elements after its first.
inline bool is_aligned(const Plan& plan, int k, int width, int head = 0) {
  const int size = size_of(plan.operand[k].dtype);
  return (reinterpret_cast<uintptr_t>(plan.operand[k].data) + head * size) % (width * size) == 0;
}

// Applies `op` to the first Width elements of each input pack.
// `amend(k, value)` may replace a value of operand k once it has been unpacked.
template <class Sig, int Width, class Op, class Amend>
ADD2_FN Array<Pack, Op::kOutputs> apply_by_element(const Op& op,
                                                   const Array<Pack, Op::kInputs>& inputs,
                                                   Amend&& amend) {
  using Value = Compute<typename Sig::Common>;
  Array<Array<Value, Width>, Op::kOutputs> results;
  ADD2_UNROLL
  for (int j = 0; j < Width; ++j) {
    Array<Value, Op::kInputs> arguments;
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      const auto stored =
          inputs[k - Op::kOutputs].template get<typename Sig::template Stored<k.value>>(j);
      arguments[k - Op::kOutputs] = amend(k, cast<Value>(cast<typename Sig::Common>(stored)));
    });
    const auto result = evaluate(op, arguments);
    ADD2_UNROLL
    for (int k = 0; k < Op::kOutputs; ++k) results[k][j] = result[k];
  }
  Array<Pack, Op::kOutputs> outputs;
  static_for<0, Op::kOutputs>([&](auto k) {
    using Out = typename Sig::template Stored<k.value>;
    static_assert(std::is_same_v<Out, typename Sig::Common> || !is_float16<typename Sig::Common>,
                  "a 16-bit result stored in another dtype would skip its rounding");
    outputs[k] = Packed<Out, Width>::from(results[k]);
  });
  return outputs;
}

template <class Sig, int Width, class Op, class Amend>
ADD2_FN Array<Pack, Op::kOutputs> apply(const Op& op, const Array<Pack, Op::kInputs>& inputs,
                                        Amend&& amend) {
  if constexpr (Op::kHasWordForm && Sig::kLargestSize == 1) {
    using Value = Compute<typename Sig::Common>;
    Pack result;
    ADD2_UNROLL
    for (int w = 0; w < kPackBytes / 4; ++w) {
      result.word[w] = op.template on_words<Value>(inputs[0].word[w], inputs[1].word[w]);
    }
    return {result};
  } else {
    return apply_by_element<Sig, Width>(op, inputs, amend);
  }
}

template <class Sig, int Width, class Op>
ADD2_FN Array<Pack, Op::kOutputs> apply(const Op& op, const Array<Pack, Op::kInputs>& inputs) {
  return apply<Sig, Width>(op, inputs, [](int, auto value) { return value; });
}

}  // namespace add2::cuda
