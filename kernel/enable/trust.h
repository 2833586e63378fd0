// Compares our kernels with torch's: at an operator's first use on a device, and with verify=True
// on every call.
#pragma once

#include <c10/util/ScopeExit.h>

#include "../runtime/selfcheck.h"
#include "rule.h"

namespace add2::enable {

struct Difference : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline std::string describe(const Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " of shape ", tensor.sizes(), " and strides ",
                  tensor.strides(), " on ", tensor.device());
}

// Empty if there is none.
inline std::string difference(const Tensor& ours, const Tensor& torchs) {
  if (!ours.defined() || !torchs.defined())
    return ours.defined() == torchs.defined() ? "" : "gave other results than torch";
  if (describe(ours) != describe(torchs))
    return "gave " + describe(ours) + " where torch gives " + describe(torchs);
  return have_same_bits(ours, torchs, probed) ? "" : "gave other bits than torch";
}

template <class... Tensors>
std::string difference(const std::tuple<Tensors...>& ours, const std::tuple<Tensors...>& torchs) {
  std::string first;
  static_for<0, sizeof...(Tensors)>([&](auto k) {
    if (first.empty()) first = difference(std::get<k.value>(ours), std::get<k.value>(torchs));
  });
  return first;
}

// `calls` are to be made by both add2 and torch.
template <class Calls>
Verdict examine(const Rule& rule, at::Device device, const Calls& calls) {
  const Unnoticed unnoticed(device);
  const InMode preparing(Mode::Comparing);
  const auto done = c10::make_scope_exit([] { probed = nullptr; });
  probed = &rule;
  try {
    calls();
    return Verdict::Agrees;
  } catch (const Difference& found) {
    TORCH_WARN(found.what(), ". add2.enable() leaves `", rule.name, "` to torch on ", device, ".");
    return Verdict::Differs;
  }
}

inline Verdict examine(const Rule& rule, at::Device device) {
  return examine(rule, device, [&] {
    const Probe square{{96, 96}, {1, 96}, {96, 1}};
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}) {
      const Tensor a = probe_operand(square, true, dtype, device, 0),
                   b = probe_operand(square, false, dtype, device, 1);
      const InMode probing(Mode::Probing);
      rule.probe(a, b);
    }
  });
}

inline bool is_trusted(Rule& rule, at::Device device) {
  std::atomic<Verdict>& trust = rule.trust[device.is_cuda() ? 1 + device.index() : 0];
  if (trust == Verdict::Unchecked && !is_capturing(device)) {
    // Other threads leave their calls to torch meanwhile.
    if (Verdict unchecked = Verdict::Unchecked;
        !trust.compare_exchange_strong(unchecked, Verdict::Differs))
      return false;
    Verdict found = Verdict::Unchecked;
    const auto record = c10::make_scope_exit([&] { trust = found; });
    found = examine(rule, device);
  }
  return trust == Verdict::Agrees;
}

}  // namespace add2::enable
