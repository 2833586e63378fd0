// One element for one thread: the ends of a strided walk, and all of a tiny call.
#pragma once

#include "add2/device/signature.h"

namespace add2::cuda {

// Each operand has `data`, and a `map` from `index` to an offset.
template <class Sig, class Operand>
ADD2_FN void process_element(const Arithmetic<Sig>& arithmetic, const Operand* operand,
                             uint32_t index, uint32_t numel) {
  if (index >= numel) return;
  // Offsets take loops. With one between two loads, the first would be waited for.
  int32_t offset[Sig::kOperands];
  ADD2_UNROLL
  for (int k = 0; k < Sig::kOperands; ++k) offset[k] = operand[k].map.offset(index);

  Array<Pack, Sig::kInputs> inputs{};
  static_for<Sig::kOutputs, Sig::kOperands>([&](auto k) {
    using Memory = Packed<typename Sig::template Stored<k.value>, 1>;
    if (arithmetic.is_number(k)) return;
    inputs[k - Sig::kOutputs] = Memory::load(operand[k].data, offset[k]);
  });
  const auto outputs = arithmetic.template apply<1>(inputs);
  static_for<0, Sig::kOutputs>([&](auto k) {
    using Memory = Packed<typename Sig::template Stored<k.value>, 1>;
    Memory::store(operand[k].data, offset[k], outputs[k]);
  });
}

}  // namespace add2::cuda
