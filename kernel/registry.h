// How the files beside add2.cpp join the module, which knows none of them by name.
#pragma once

#include "add2/cpu/walk.h"
#include "add2/torch/operator.h"

namespace pybind11 {
class module_;
}

namespace add2 {

// Compiled once, in add2.cpp: with its casts it takes a quarter of a minute.
extern template void cpu::walk(const Plan&, const Loop&, const void*, const Context&);

struct Registry {
  std::vector<const Operation*> operations;  // Each gets a Python function.
  std::vector<void (*)(torch::Library&)> definitions;
  std::vector<void (*)(pybind11::module_&)> bindings;
};

inline Registry& registry() {
  static Registry all;
  return all;
}

// `const Registered<HypotOperator> hypot;` makes add2.hypot and torch.ops.add2.hypot.
template <class Def>
struct Registered {
  Registered() {
    registry().operations.push_back(&Operator<Def>::get());
    registry().definitions.push_back(Operator<Def>::define_in);
  }
};

// Runs a function when the module is imported, to define or bind anything else.
struct OnImport {
  explicit OnImport(void (*define)(torch::Library&)) { registry().definitions.push_back(define); }
  explicit OnImport(void (*bind)(pybind11::module_&)) { registry().bindings.push_back(bind); }
};

}  // namespace add2
