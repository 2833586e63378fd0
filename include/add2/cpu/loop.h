// The only code that the CPU back end compiles for each functor: a loop over dense arrays.
#pragma once

#include "add2/cpu/isa.h"
#include "add2/cpu/streaming.h"
#include "add2/functor.h"

namespace add2::cpu {

// The arithmetic is in Compute<T>. `Stored` has each operand's type, or is empty if none is cast.
template <class Op, class T, class... Stored>
struct DenseLoop {
  using Sig = Typed<Op, T>;

  template <int K>
  using Type = TypeAt<sizeof...(Stored) ? K : 0, Types<Stored..., typename Sig::template Own<K>>>;

  // `common` is the plan's dtype, which T may be wider than.
  template <Isa Widest = Isa::Avx512>
  static Loop make(DType common, Isa isa) {
    Loop loop;
    loop.run = version<decltype(loop.run), DenseLoop, Widest>(isa);
    static_for<0, Op::kOperands>([&](auto k) {
      const bool is_common = std::is_same_v<typename Sig::template Own<k.value>, T>;
      loop.dtype[k] = dtype_of<Type<k.value>>;
      loop.through[k] = is_common && sizeof...(Stored) == 0 ? common : loop.dtype[k];
    });
    return loop;
  }

  template <Isa isa>
  static ADD2_FN void run(const void* functor, char* const* data, int64_t n, LoopMode mode) {
    // Local copies, which the compiler knows that no store can change.
    const Op op = *static_cast<const Op*>(functor);
    Array<char*, Op::kOperands> operand;
    static_for<0, Op::kOperands>([&](auto k) { operand[k] = data[k]; });
    const auto from = [&](int64_t first) {
      return [&, first](auto k) {
        return reinterpret_cast<Type<k.value>*>(operand[k]) + (mode.repeated >> k & 1 ? 0 : first);
      };
    };

    // Whole steps cover [head, tail). Streamed ones must start on a cache line.
    const uintptr_t to_line = -reinterpret_cast<uintptr_t>(data[0]) % kLineBytes;
    const bool streams = mode.streams && to_line % sizeof(Type<0>) == 0;
    const int64_t head = streams ? std::min<int64_t>(to_line / sizeof(Type<0>), n) : 0;
    const int64_t tail = n - (n - head) % kLoopStep;
    for (int64_t done = head; done < tail; done += kLoopStep) {
      step<HalfLanes<isa>>(op, streams, from(done));
    }
    // The head, then the tail, through one copy of the code.
    for (int64_t begin = 0, end = head; begin < n; begin = end < n ? tail : n, end = n) {
      apply(op, end - begin, from(begin));
    }
  }

 private:
  template <class Lanes, int K>
  static constexpr bool kThroughLanes = std::is_same_v<Type<K>, Half> && Lanes::kCount > 0;

  template <class Lanes, class Arrays>
  static ADD2_FN void step(const Op& op, bool streams, const Arrays& in_memory) {
    alignas(kLineBytes) Type<0> to_stream[kLoopStep];
    const auto array = [&](auto k) {
      if constexpr (k.value == 0) {
        return streams ? to_stream : in_memory(k);
      } else {
        return in_memory(k);
      }
    };
    alignas(kLineBytes) float lanes[Op::kOperands][kLoopStep];
    static_for<Op::kOutputs, Op::kOperands>([&](auto k) {
      if constexpr (kThroughLanes<Lanes, k.value>) widen_step<Lanes>(lanes[k], array(k));
    });
    apply(op, kLoopStep, [&](auto k) {
      if constexpr (kThroughLanes<Lanes, k.value>) {
        return +lanes[k];
      } else {
        return array(k);
      }
    });
    static_for<0, Op::kOutputs>([&](auto k) {
      if constexpr (kThroughLanes<Lanes, k.value>) narrow_step<Lanes>(array(k), lanes[k]);
    });
    if (streams) stream(in_memory(Index<0>{}), to_stream, sizeof to_stream);
  }

  // `array(k)` points to operand k.
  template <class Arrays>
  static ADD2_FN void apply(const Op& op, int64_t n, const Arrays& array) {
    // Chosen before the loop: with the choice inside, GCC does not vectorise a functor that
    // branches.
    Array<void*, Op::kOperands> start;
    static_for<0, Op::kOperands>([&](auto k) { start[k] = array(k); });
    const auto element = [&](auto k, int64_t i) -> auto& {
      return static_cast<decltype(array(k))>(start[k])[i];
    };
    ADD2_INDEPENDENT
    for (int64_t i = 0; i < n; ++i) {
      const auto results = Sig::evaluate(
          op, [&](auto k) { return cast<typename Sig::template Value<k.value>>(element(k, i)); });
      static_for<0, Op::kOutputs>([&](auto k) {
        element(k, i) = cast<std::decay_t<decltype(element(k, i))>>(output<k.value>(results));
      });
    }
  }
};

// A loop that reads float32 and 16-bit operands as they are stored, if the plan has such. Casting
// through a buffer would leave memory idle in between, and takes half as long again.
template <class Op>
void prefer_mixed_precision(Loop& loop, const Plan& plan, Isa isa) {
  const auto offer = [&](auto... stored) {
    int k = 0;
    if (((plan.operand[k++].dtype == dtype_of<decltype(stored)>) && ...)) {
      loop = DenseLoop<Op, float, decltype(stored)...>::template make<Isa::Avx2>(plan.dtype, isa);
    }
  };
  const auto offer_with = [&](auto low, auto other_low) {
    offer(0.f, 0.f, low), offer(0.f, low, 0.f), offer(low, low, 0.f), offer(0.f, low, other_low);
  };
  if (plan.dtype == DType::Float32 && !plan.has_constant()) {
    offer_with(Half{}, BFloat16{}), offer_with(BFloat16{}, Half{});
  }
}

template <class Op>
Loop loop_for(const Plan& plan, Isa isa) {
  Loop loop;
  visit(loop_dtype(plan), [&](auto tag) {
    using T = typename decltype(tag)::type;
    constexpr Isa kWidest = !Op::kIsForCpus                  ? Isa::Baseline
                            : Op::kIsCheap && sizeof(T) >= 4 ? Isa::Avx2
                                                             : Isa::Avx512;
    if constexpr (Op::template kSupports<T>) {
      loop = DenseLoop<Op, T>::template make<kWidest>(plan.dtype, isa);
    } else {
      throw NoKernel("add2: this operator has no kernel for that dtype");
    }
  });
  if constexpr (Op::kIsCheap) prefer_mixed_precision<Op>(loop, plan, isa);
  return loop;
}

}  // namespace add2::cpu
