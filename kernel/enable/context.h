// A call that torch was about to run. Declining it is always safe, and must cost next to nothing.
#pragma once

#include <ATen/record_function.h>

#include "../registry.h"
#include "add2/cpu/launch.h"
#include "add2/cuda/table.h"
#include "trust.h"

#ifdef ADD2_WITH_CUDA
#include "add2/cuda/driver.h"
#endif

namespace add2::enable {

using Taken = std::optional<Tensor>;

// The call needs a kernel that is compiled, and has not been checked. Nothing has been written.
struct Unchecked {
  cuda::Family& family;
  cuda::Route route;
};

// The operands of a check do not suit the route that it is for.
struct OtherRoute {};

struct CallContext {
  Rule& rule;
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
      const bool compiles = probed_route || (mode == Mode::None && (is_worth_it || !minds_speed()));
      return compiles || cuda::table_of<Op>().is_built_for(key);
    }
#endif
    return supported;
  }

  // The last question, since at first it takes some milliseconds to answer.
  bool is_trusted() const { return mode == Mode::Probing || enable::is_trusted(rule, device); }

  template <class Op>
  void launch(const Plan& plan, const Op& op) const {
    std::optional<at::RecordFunction> profiled;
    if (C10_UNLIKELY(at::hasCallbacks()) &&
        profiled.emplace(at::RecordScope::FUNCTION).isActive()) {
      profiled->before(std::string("add2::") + rule.name);
    }
    device.is_cuda() ? launch_on_gpu(plan, op) : cpu::launch(plan, op, cpu_context());
    has_written = true;
  }

 private:
  template <class Op>
  void launch_on_gpu([[maybe_unused]] const Plan& plan, [[maybe_unused]] const Op& op) const {
#ifdef ADD2_WITH_CUDA
    cuda::Table& table = cuda::table_of<Op>();
    const auto limits = probed_route ? cuda::Limits::only(*probed_route) : cuda::Limits();
    if (probed_route) {
      if (cuda::DryRun(table, plan, limits).routes != limits.allowed) throw OtherRoute();
    } else if (plan.numel > cuda::tuning::kCompiledAbove && mode == Mode::None && !has_written) {
      cuda::Family& family = table.family(cuda::key_of(plan));
      const cuda::Routes fresh =
          cuda::DryRun(table, plan).routes & cuda::kTypedRoutes & ~family.built & ~family.checked;
      if (fresh) throw Unchecked{family, cuda::Route(ceil_log2(fresh & -fresh))};
    }
    cuda::Driver(table, plan, &op, CurrentStream(device), limits).run(plan);
#endif
  }
};

}  // namespace add2::enable
