// The only code that the CPU back end compiles for each functor: a loop over dense arrays.
#pragma once

#include <stdexcept>

#include "add2/cpu/isa.h"
#include "add2/functor.h"

namespace add2::cpu {

template <class Op, class T>
struct DenseLoop {
  template <Isa isa>
  static ADD2_FN void run(const void* functor, char* const* data, int64_t n) {
    // Local copies, which the compiler knows that no store can change.
    const Op op = *static_cast<const Op*>(functor);
    Array<T*, Op::kOperands> operand;
    static_for<0, Op::kOperands>([&](auto k) { operand[k] = reinterpret_cast<T*>(data[k]); });

    int64_t done = 0;
    if constexpr (std::is_same_v<T, Half> && HalfLanes<isa>::kCount > 0) {
      using Lanes = HalfLanes<isa>;
      for (; done + Lanes::kCount <= n; done += Lanes::kCount) {
        float lanes[Op::kOperands][Lanes::kCount];
        Array<float*, Op::kOperands> wide;
        static_for<0, Op::kOperands>([&](auto k) { wide[k] = lanes[k]; });
        static_for<Op::kOutputs, Op::kOperands>(
            [&](auto k) { Lanes::widen(wide[k], operand[k] + done); });
        apply(op, wide, 0, Lanes::kCount);
        static_for<0, Op::kOutputs>([&](auto k) { Lanes::narrow(operand[k] + done, wide[k]); });
      }
    }
    apply(op, operand, done, n);
  }

 private:
  template <class Stored>
  static ADD2_FN void apply(const Op& op, const Array<Stored*, Op::kOperands>& operand,
                            int64_t begin, int64_t end) {
    ADD2_INDEPENDENT
    for (int64_t i = begin; i < end; ++i) {
      Array<Compute<T>, Op::kInputs> arguments;
      static_for<Op::kOutputs, Op::kOperands>(
          [&](auto k) { arguments[k - Op::kOutputs] = cast<Compute<T>>(operand[k][i]); });
      const auto results = evaluate(op, arguments);
      static_for<0, Op::kOutputs>([&](auto k) { operand[k][i] = cast<Stored>(results[k]); });
    }
  }
};

template <class Op>
Loop loop_for(DType dtype, Isa isa) {
  Loop loop = nullptr;
  visit(dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if constexpr (Op::template kSupports<T>) loop = version<Loop, DenseLoop<Op, T>>(isa);
  });
  if (!loop) throw std::invalid_argument("add2: this operator has no kernel for that dtype");
  return loop;
}

}  // namespace add2::cpu
