// A functor that is given as source code, and compiled for a device and dtypes when they first
// come.
#pragma once

#include <map>
#include <mutex>

#include "add2/cuda/table.h"
#include "add2/torch/device.h"

namespace add2 {

class Generated {
 public:
  // `source` defines add2::Op, and may use the macro ADD2_COMMON.
  explicit Generated(std::string source) {
    table_.source = std::move(source);
    table_.takes_numbers = true;
  }

  // `op` is the functor's state. Throws NoKernel if the compiler is missing or fails.
  void launch(const Plan& plan, const void* op, at::Device device);

 private:
  using Entry = void (*)(cpu::Loop&, DType common, cpu::Isa);

  Entry cpu_entry(const Plan& plan);

  cuda::Table table_;
  std::map<DType, Entry> cpu_entries_;
};

}  // namespace add2
