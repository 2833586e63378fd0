// Builds a functor's kernels. One line in a .cu file does it:
//
//   template void add2::cuda::launch(const Plan&, const Hypot&, Stream);
#pragma once

#include "add2/cuda/ahead.h"
#include "add2/cuda/driver.h"
#include "add2/device/kernel.cuh"

namespace add2::cuda {

template <class Body>
struct DeviceEntry {
  static const void* address() { return reinterpret_cast<const void*>(kernel<Body>); }
};

template <class Op>
Table& table_of() {
  // Never destroyed: another thread may still be launching at exit.
  static Table& table = *[] {
    Table* made = new Table;
    made->source = BuiltFor<Op>::kSource;
    made->takes_numbers = Op::kTakesNumbers;
    made->is_heavy = Op::kIsHeavy;
    for (const int architecture : {__CUDA_ARCH_LIST__})
      made->architectures.push_back(architecture / 10);
    BuiltFor<Op>::template add_to<DeviceEntry, Op>(*made);
    return made;
  }();
  return table;
}

template <class Op>
void launch(const Plan& plan, const Op& op, Stream stream) {
  Driver(table_of<Op>(), plan, &op, stream).run(plan);
}

}  // namespace add2::cuda

// What ADD2_BUILT_IN stands for in the file that builds the kernels of header ADD2_HEADER.
#define ADD2_BUILD(Op, ...)                                                     \
  namespace cuda {                                                              \
  template <>                                                                   \
  struct BuiltFor<Op> : Ahead<__VA_ARGS__> {                                    \
    static constexpr const char* kSource =                                      \
        "#include \"" ADD2_HEADER "\"\nnamespace add2 { using Op = " #Op "; }"; \
  };                                                                            \
  template Table& table_of<Op>();                                               \
  template void launch(const Plan&, const Op&, Stream);                         \
  }
