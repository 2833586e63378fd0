// A functor that is given as source code, and compiled for a device and dtypes when they first
// come.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <map>
#include <mutex>

#include "add2/cuda/router.h"
#include "add2/torch/device.h"

namespace add2 {

// What a compiler is given for one kernel.
struct Recipe {
  std::string source;
  std::string name = "";  // These two, for a GPU.
  int architecture = 0;

  // Has it compiled on another thread, which then calls `done`. Returns a Future. Needs the GIL.
  py::object start(py::handle done) const;
};

class Generated {
 public:
  // `source` defines add2::Op. An expression is written for any common dtype, the macro
  // ADD2_COMMON, and takes numbers as operands. A program is written for its operands' own dtypes.
  enum class Kind { Expression, Program };

  Generated(std::string source, Kind kind) : kind_(kind) {
    table_.source = std::move(source);
    table_.takes_numbers = kind == Kind::Expression;
    table_.has_two_sizes = table_.is_heavy = kind == Kind::Program;
  }

  // `op` is the functor's state. Throws NoKernel if the compiler is missing or fails.
  void launch(const Plan& plan, const void* op, at::Device device, cuda::Limits limits = {});

  // The kernels that a launch would take. The CPU has one, which counts as the flat route.
  cuda::Routes routes_for(const Plan& plan, at::Device device, cuda::Limits limits = {});

  Recipe recipe(const Plan& plan, at::Device device, cuda::Route route) const;

  const std::string& source() const { return table_.source; }

 private:
  using Entry = void (*)(cpu::Loop&, DType common, cpu::Isa);

  cuda::Key cpu_key(const Plan& plan) const;
  Entry cpu_entry(const Plan& plan);

  Kind kind_;
  cuda::Table table_;
  std::map<cuda::Key, Entry> cpu_entries_;
};

}  // namespace add2
