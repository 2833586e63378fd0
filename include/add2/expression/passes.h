// The end of the source that add2.elementwise generates: it wraps the expression in a functor. That
// source has defined `formula`, a function of one Dual for each of its kArity inputs.
#pragma once

#include "add2/functor.h"

namespace add2 {
namespace expression {

using functions::kArity;

// How many of the chosen inputs come before input i.
ADD2_FN constexpr int chosen_before(int i) {
  return i == 0 ? 0 : chosen_before(i - 1) + (kChosen >> (i - 1) & 1);
}

// The formula at the inputs, which `arguments` begins with.
template <class... Duals>
ADD2_FN Dual formula_at(const Real* arguments, Duals... done) {
  constexpr int kNext = sizeof...(Duals), kSlot = chosen_before(kNext);
  if constexpr (kNext == kArity) {
    return functions::formula(done...);
  } else {
    Dual x = arguments[kNext];
    if constexpr (kChosen >> kNext & 1) {
      constexpr bool kIsTangent = kPass == Pass::Tangent;
      x.slope[kIsTangent ? 0 : kSlot] = kIsTangent ? arguments[kArity + kSlot] : 1;
      x.varies[kIsTangent ? 0 : kSlot] = true;
    }
    return formula_at(arguments, done..., x);
  }
}

// The inputs give the value. With its gradient, they give the chosen inputs' gradients. With the
// chosen inputs' tangents, they give its tangent.
constexpr int kMoreInputs = kPass == Pass::Gradient ? 1 : chosen_before(kArity);

struct Kernel : Functor<kArity + kMoreInputs, kPass == Pass::Gradient ? kSlopes : 1> {
  static constexpr bool kTakesNumbers = true;

  template <class... Reals>
  ADD2_FN Array<Real, kOutputs> operator()(Reals... all) const {
    const Real arguments[] = {all...};
    const Dual result = formula_at(arguments);
    const Real scale = kPass == Pass::Gradient ? arguments[kInputs - 1] : 1;
    Array<Real, kOutputs> outputs{result.value};
    static_for<0, kSlopes>(
        [&](auto i) { outputs[i] = result.varies[i] ? scale * result.slope[i] : 0; });
    return outputs;
  }
};

}  // namespace expression

using Op = expression::Kernel;

}  // namespace add2
