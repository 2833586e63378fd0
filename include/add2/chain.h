// What the programs of add2.fuse are written in. It applies one functor after another, with the
// casts and roundings that would lie between two of torch's kernels.
#pragma once

#include "add2/functors/activations.h"
#include "add2/functors/logic.h"
#include "add2/functors/maths.h"
#include "add2/functors/norms.h"
#include "add2/functors/random.h"

namespace add2::chain {

// An element that has only been moved, and so has its bits still.
template <class T>
struct Moved {
  using Type = T;
  T bits;

  ADD2_FN T stored() const { return bits; }
  ADD2_FN Compute<T> wide() const { return cast<Compute<T>>(bits); }
  ADD2_FN T for_output() const { return bits; }
};

// The result of arithmetic, before it is rounded to a T.
template <class T>
struct Computed {
  using Type = T;
  Compute<T> unrounded;

  ADD2_FN T stored() const { return cast<T>(unrounded); }

  ADD2_FN Compute<T> wide() const {
    if constexpr (is_float16<T>) {
      return rounded<T>(unrounded);
    } else {
      return unrounded;
    }
  }

  // Two floats are narrowed in one instruction, if that is left until they are stored.
  ADD2_FN std::conditional_t<is_float16<T>, float, T> for_output() const {
    return cast<std::conditional_t<is_float16<T>, float, T>>(unrounded);
  }
};

template <class To, class Value>
ADD2_FN auto as(Value x) {
  if constexpr (std::is_same_v<To, typename Value::Type>) {
    return x;
  } else if constexpr (is_float16<To>) {
    return Computed<To>{before_narrowing(x.wide())};
  } else {
    return Computed<To>{cast<Compute<To>>(x.wide())};
  }
}

// A mask, or a number that keeps the arithmetic's precision: the functor gets it as it is.
template <class T>
struct Uncast {
  T value;
};

template <class Value>
ADD2_FN auto uncast(Value x) {
  return Uncast<decltype(x.wide())>{x.wide()};
}

template <class Op, class Common, class T>
ADD2_FN T argument(Uncast<T> x) {
  return x.value;
}

template <class Op, class Common, class Value>
ADD2_FN auto argument(Value x) {
  if constexpr (Op::kSelects) {
    return as<Common>(x).stored();
  } else {
    return as<Common>(x).wide();
  }
}

// A functor that rounds between its own steps is told to what.
template <class Op, class Common, class = decltype(&Op::dtype), class... State>
ADD2_FN Op functor(int, State... state) {
  return {{}, dtype_of<Common>, Scalar(state.wide())...};
}

template <class Op, class Common, class... State>
ADD2_FN Op functor(long, State... state) {
  return {{}, Scalar(state.wide())...};
}

// On its own, a GPU changes a float's sign by an addition, which gives every NaN one payload. In a
// chain it might only flip the bit.
ADD2_FN float with_plain_nan(float x) {
#ifdef __CUDA_ARCH__
  return x != x ? bit_cast<float>(0x7FFFFFFF) : x;
#else
  return x;
#endif
}

template <class Common, class Result, class Op, class... Input>
ADD2_FN auto apply(const Op& op, Input... input) {
  const auto result = op(argument<Op, Common>(input)...);
  if constexpr (Op::kSelects) {
    return Moved<Result>{result};
  } else if constexpr (Op::kSetsSignBit && std::is_same_v<Common, float>) {
    return Computed<Result>{with_plain_nan(result)};
  } else {
    return Computed<Result>{result};
  }
}

// The host has cast it, so that a NaN is the one that torch's host code would make.
template <class T>
ADD2_FN Moved<T> number(uint64_t bits) {
  return {read<T>(&bits)};
}

// An index into a dimension of that size. As in torch, one out of range is a device-side assertion.
// The mask has all its bits set, except in a self-check, whose indices are arbitrary.
template <class Value>
ADD2_FN Moved<int32_t> bounded(Value index, Moved<int64_t> size, Moved<int64_t> mask) {
  const int64_t masked = index.wide() & mask.bits;
  assert(uint64_t(masked) < uint64_t(size.bits) && "index out of bounds");
  return {int32_t(masked)};
}

// The element of a table at `offset + index * stride`.
template <class T>
ADD2_FN Moved<T> gathered(Moved<int32_t> offset, Moved<int32_t> index, Moved<int64_t> table,
                          Moved<int64_t> stride) {
  const T* const elements = reinterpret_cast<const T*>(table.bits);
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(elements));
#endif
  return {elements[offset.bits + index.bits * int32_t(stride.bits)]};
}

// Of two neighbours in memory that were loaded as one integer.
template <class T, class Both>
ADD2_FN Moved<T> half_of(Both both, int which) {
  return {bit_cast<Array<T, 2>>(both)[which]};
}

template <class Both, class First, class Second>
ADD2_FN Both paired(First first, Second second) {
  using T = typename First::Type;
  if constexpr (is_float16<T> && std::is_same_v<First, Computed<T>> &&
                std::is_same_v<Second, Computed<T>>) {
    return Both(narrow_pair<T>(first.unrounded, second.unrounded));
  } else {
    return bit_cast<Both>(Array<T, 2>{first.stored(), second.stored()});
  }
}

template <class... T>
ADD2_FN Tuple<T...> outputs(T... values) {
  return {values...};
}

}  // namespace add2::chain
