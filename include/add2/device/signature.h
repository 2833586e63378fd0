// What a kernel is compiled for, and its functor applied to packs.
#pragma once

#include "add2/device/shapes.h"
#include "add2/functor.h"

namespace add2::cuda {

template <class... T>
ADD2_FN constexpr int largest_size() {
  int largest = 1;
  ((largest = clamped<int>(sizeof(T), largest, kPackBytes)), ...);
  return largest;
}

// A functor, the common dtype, and how each operand is stored, outputs first.
template <class FunctorType, class CommonType, class... StoredTypes>
struct Signature : Typed<FunctorType, CommonType> {
  using Op = FunctorType;
  using Common = CommonType;
  template <int K>
  using Stored = TypeAt<K, Types<StoredTypes...>>;

  static constexpr int kInputs = Op::kInputs, kOutputs = Op::kOutputs, kOperands = Op::kOperands;
  static_assert(sizeof...(StoredTypes) == kOperands);

  static constexpr int kLargest = largest_size<StoredTypes...>();
  static constexpr int kWidth = kPackBytes / kLargest;

  static constexpr bool kHasNumbers = false;

  static ADD2_FN constexpr Operands operands() { return {kInputs, kLargest, Op::kIsHeavy}; }
};

// For a kernel that asks of each input whether it is a number. On an H200 that slows tiles by up to
// a third, and small dense calls by 3%, so those routes have a second kernel for it.
template <class Sig>
struct WithNumbers : Sig {
  static constexpr bool kHasNumbers = Sig::Op::kTakesNumbers;
};

// The inputs that are numbers and not memory. Like each route's arguments, it ends in an array: the
// host fills in the longest there can be, and a kernel is given as much as it has operands for.
template <int Inputs>
struct Numbers {
  uint32_t operands;  // Bit k: operand k is a number.
  Scalar value[Inputs];
};

// The part of a launch that is the same for every route.
template <class Sig>
struct Arithmetic {
  using Op = typename Sig::Op;
  using Inputs = Array<Pack, Sig::kInputs>;
  using Outputs = Array<Pack, Sig::kOutputs>;
  using OwnNumbers = Numbers<Sig::kHasNumbers ? Sig::kInputs : 1>;

  const Op& op;
  const OwnNumbers& numbers;

  // The pack of such an operand is not to be loaded, and is never looked at.
  ADD2_FN bool is_number(int k) const { return Sig::kHasNumbers && (numbers.operands >> k & 1); }

  template <int K>
  ADD2_FN auto number() const {
    return numbers.value[Sig::kHasNumbers ? K - Sig::kOutputs : 0]
        .template as<typename Sig::template Value<K>>();
  }

  // Applies the functor to the first Width elements of each pack.
  template <int Width>
  ADD2_FN Outputs apply(Inputs inputs) const {
    static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
      using Stored = typename Sig::template Stored<k.value>;
      if constexpr (kPackHoldsNumber<k.value>) {
        const Pack repeated = Packed<Stored, Width>::splat(cast<Stored>(number<k.value>()));
        ADD2_UNROLL
        for (int w = 0; w < Packed<Stored, Width>::kWords; ++w) {
          uint32_t& word = inputs[k - Sig::kOutputs].word[w];
          word = is_number(k) ? repeated.word[w] : word;
        }
      }
    });
    if constexpr (Op::kHasWordForm && Width == kPackBytes) {
      Pack result;
      ADD2_UNROLL
      for (int w = 0; w < kPackBytes / 4; ++w) {
        result.word[w] = op.template on_words<Compute<typename Sig::Common>>(inputs[0].word[w],
                                                                             inputs[1].word[w]);
      }
      return {result};
    } else {
      return apply_by_element<Width>(inputs);
    }
  }

 private:
  // Small integers are chosen between a number and memory a word at a time: at every element, that
  // would be a tenth of a kernel.
  template <int K, class Stored = typename Sig::template Stored<K>>
  static constexpr bool kPackHoldsNumber =
      Sig::kHasNumbers && sizeof(Stored) < 4 && !is_float16<Stored> &&
      std::is_same_v<Stored, typename Sig::template Own<K>>;

  template <int K>
  ADD2_FN auto input(const Pack& pack, int j) const {
    using Stored = typename Sig::template Stored<K>;
    const auto value = Sig::template from_stored<K>(pack.get<Stored>(j));
    return !kPackHoldsNumber<K> && is_number(K) ? number<K>() : value;
  }

  ADD2_FN auto element(const Inputs& inputs, int j) const {
    return Sig::evaluate(op, [&](auto k) { return input<k.value>(inputs[k - Sig::kOutputs], j); });
  }

  template <int Width>
  ADD2_FN Outputs apply_by_element(const Inputs& inputs) const {
    decltype(element(inputs, 0)) results[Width];
    ADD2_UNROLL
    for (int j = 0; j < Width; ++j) results[j] = element(inputs, j);

    Outputs outputs;
    static_for<0, Sig::kOutputs>([&](auto k) {
      using Stored = typename Sig::template Stored<k.value>;
      using Own = typename Sig::template Own<k.value>;
      using Value = typename Sig::template Value<k.value>;
      // Where one rounding will do, it is left to the pack, which narrows two floats at once.
      Array<std::conditional_t<std::is_same_v<Own, Stored>, Value, Own>, Width> values;
      ADD2_UNROLL
      for (int j = 0; j < Width; ++j) {
        if constexpr (std::is_same_v<Own, Stored>) {
          values[j] = output<k.value>(results[j]);
        } else {
          values[j] = cast<Own>(output<k.value>(results[j]));
        }
      }
      outputs[k] = Packed<Stored, Width>::from(values);
    });
    return outputs;
  }
};

}  // namespace add2::cuda
