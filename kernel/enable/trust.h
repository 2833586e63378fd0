// Compares enable()'s kernels with torch's: at an operator's first use on a device, and with
// verify=True on every call.
#pragma once

#include "rule.h"

namespace add2::enable {

struct Difference : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `calls` are to be made by both add2 and torch. Returns a complaint if they differ.
std::string examine(const Rule& rule, at::Device device, c10::function_ref<void()> calls);

// At first it runs the rule's probe. Other threads leave their calls to torch meanwhile.
bool is_trusted(Rule& rule, at::Device device);

}  // namespace add2::enable
