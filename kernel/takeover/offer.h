// A call that torch was about to run. Declining it is always safe, and must cost next to nothing.
#pragma once

#include <ATen/record_function.h>

#include "../registry.h"
#include "add2/cpu/launch.h"
#include "add2/cuda/table.h"
#include "trust.h"

namespace add2::takeover {

using Taken = std::optional<Tensor>;

struct Offer {
  Row& row;
  at::Device device;
  const Tensor* out;  // Null if the result is a new tensor.
  bool in_place;
  mutable bool has_written = false;

  // Whether a kernel is built for these dtypes, or else the call is worth a compilation.
  template <class Op>
  bool has_kernel([[maybe_unused]] const cuda::Key& key, [[maybe_unused]] bool is_worth_it) const {
    bool supported = false;
    visit(key.common,
          [&](auto tag) { supported = Op::template kSupports<typename decltype(tag)::type>; });
#ifdef ADD2_WITH_CUDA
    if (supported && device.is_cuda()) {
      const bool compiles = errand == Errand::None && (is_worth_it || !minds_speed());
      return compiles || cuda::table_of<Op>().is_built_for(key);
    }
#endif
    return supported;
  }

  // The last question, since at first it takes some milliseconds to answer.
  bool is_trusted() const { return errand == Errand::Probing || takeover::is_trusted(row, device); }

  template <class Op>
  void launch(const Plan& plan, const Op& op) const {
    std::optional<at::RecordFunction> profiled;
    if (C10_UNLIKELY(at::hasCallbacks()) &&
        profiled.emplace(at::RecordScope::FUNCTION).isActive()) {
      profiled->before(std::string("add2::") + row.name);
    }
    add2::launch(plan, op, device);
    has_written = true;
  }
};

}  // namespace add2::takeover
