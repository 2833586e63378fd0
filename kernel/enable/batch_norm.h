// Batch norm with running statistics, which is an elementwise operator of five tensors.
#pragma once

#include <ATen/OpMathType.h>

#include "arithmetic.h"

namespace add2::enable {

using Optional = const std::optional<Tensor>&;

inline std::optional<std::tuple<Tensor, Tensor, Tensor>> batch_norm(
    const CallContext& context, const Tensor& input, Optional weight, Optional bias, Optional mean,
    Optional variance, bool training, double /*momentum*/, double epsilon) {
  if (training || !weight || !bias || !mean || !variance || input.dim() < 3 ||
      !may_round_as_cuda(input))
    return std::nullopt;
  // torch has another formula for other layouts.
  if (!input.is_contiguous(input.suggest_memory_format()) ||
      !has_plain_nans(context, input.scalar_type()) || input.numel() >= INT32_MAX ||
      (minds_speed() && !gains_by_detour(input))) {
    return std::nullopt;
  }
  at::DimVector column(input.dim() - 1, 1);
  column[0] = input.size(1);
  c10::SmallVector<Tensor, 4> columns;
  for (const Tensor* given : {&*mean, &*variance, &*weight, &*bias}) {
    if (!given->defined() || given->sizes() != at::IntArrayRef(column[0]) ||
        !given->is_contiguous())
      return std::nullopt;
    columns.push_back(given->view(column));
  }
  const Argument inputs[] = {{"input", input},
                             {"mean", columns[0]},
                             {"variance", columns[1]},
                             {"weight", columns[2]},
                             {"bias", columns[3]}};
  if (!are_alike(context, inputs)) return std::nullopt;

  const Tensor result =
      allocate(input.sizes(), input.strides(), input.scalar_type(), input.device());
  if (!Mapping({context.rule, context.device, &result, false}, inputs, input.scalar_type())
           .run(BatchNorm{{}, Scalar(epsilon)})) {
    return std::nullopt;
  }
  const Argument running[] = {{"mean", *mean}, {"variance", *variance}};
  const Call call(context.rule.name, running, at::toOpMathType(input.scalar_type()));
  const Tensor statistics[] = {call.new_output(call.dtype()), call.new_output(call.dtype())};
  context.launch(call.plan(statistics), BatchNormStatistics{{}, Scalar(epsilon)});
  return std::tuple(result, statistics[0], statistics[1]);
}

}  // namespace add2::enable
