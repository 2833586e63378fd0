#include "trust.h"

#include <c10/util/ScopeExit.h>

#include "../verify/probes.h"

namespace add2::enable {

std::string examine(const Rule& rule, at::Device device, c10::function_ref<void()> calls) {
  const auto done = c10::make_scope_exit([] { probed = nullptr; });
  probed = &rule;
  try {
    return calls(), "";
  } catch (const Difference& found) {
    return c10::str(found.what(), ". add2.enable() leaves `", rule.name, "` to torch on ", device,
                    ".");
  }
}

bool is_trusted(Rule& rule, at::Device device) {
  const auto calls = [&] {
    const Probe square{{96, 96}, {1, 96}, {96, 1}};
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}) {
      const Tensor a = probe_operand(square, true, dtype, device, 0),
                   b = probe_operand(square, false, dtype, device, 1);
      const InMode probing(Mode::Probing);
      rule.probe(a, b);
    }
  };
  return rule.on(device).settle(device, [&] { return examine(rule, device, calls); });
}

}  // namespace add2::enable
