// Compares our kernels with torch's: at an operator's first use on a device, and with verify=True
// on every call.
#pragma once

#include <c10/util/ScopeExit.h>

#include "../runtime/selfcheck.h"
#include "row.h"

namespace add2::takeover {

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
Trust examine(const Row& row, at::Device device, const Calls& calls) {
  const Unnoticed unnoticed(device);
  const OnErrand preparing(Errand::Comparing);
  const auto done = c10::make_scope_exit([] { probed = nullptr; });
  probed = &row;
  try {
    calls();
    return Trust::Agrees;
  } catch (const Difference& found) {
    TORCH_WARN(found.what(), ". add2.enable() leaves `", row.name, "` to torch on ", device, ".");
    return Trust::Differs;
  }
}

inline Trust examine(const Row& row, at::Device device) {
  return examine(row, device, [&] {
    const Probe square{{96, 96}, {1, 96}, {96, 1}};
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}) {
      const Tensor a = probe_operand(square, true, dtype, device, 0),
                   b = probe_operand(square, false, dtype, device, 1);
      const OnErrand probing(Errand::Probing);
      row.probe(a, b);
    }
  });
}

inline bool is_trusted(Row& row, at::Device device) {
  std::atomic<Trust>& trust = row.trust[device.is_cuda() ? 1 + device.index() : 0];
  if (trust == Trust::Unchecked && !is_capturing(device)) {
    // Other threads leave their calls to torch meanwhile.
    if (Trust unchecked = Trust::Unchecked;
        !trust.compare_exchange_strong(unchecked, Trust::Differs))
      return false;
    Trust found = Trust::Unchecked;
    const auto record = c10::make_scope_exit([&] { trust = found; });
    found = examine(row, device);
  }
  return trust == Trust::Agrees;
}

}  // namespace add2::takeover
