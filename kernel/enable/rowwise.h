// The rules that reduce. Their kernels are fuse's, with no step before or after.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "context.h"
#include "gains.h"

namespace add2::fuse {

// Replaces the call's arguments with its results, unless it declines. It is in kernel/capture/.
bool run_alone(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace add2::fuse

namespace add2::enable {

template <class Overload, class Signature = typename Overload::schema>
struct Rowwise;

template <class Overload, class Result, class... Parameters>
struct Rowwise<Overload, Result(const Tensor&, Parameters...)> {
  static std::optional<Result> run(const CallContext& context, const Tensor& first,
                                   Parameters... rest) {
    if (!context.device.is_cuda() || (minds_speed() && !gains_by_detour(first)))
      return std::nullopt;
    static const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Overload::name, Overload::overload_name);
    torch::jit::Stack stack;
    // A norm would copy its input too.
    constexpr bool kIsNorm = std::is_same_v<Overload, at::_ops::native_layer_norm> ||
                             std::is_same_v<Overload, at::_ops::_fused_rms_norm>;
    const bool is_copied = kIsNorm && first.dim() > 1 && first.stride(-1) != 1;
    torch::jit::push(stack, is_copied ? first.contiguous() : first, rest...);
    if (!fuse::run_alone(op, stack)) return std::nullopt;
    return c10::impl::PopResult<Result>::call(stack);
  }
};

}  // namespace add2::enable
