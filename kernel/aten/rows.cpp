#include "rows.h"

#include "add2/device/row_shape.h"

namespace add2::fuse {

bool ShortRows::are_short() const {
  const bool plays_gpu = cpu_plays_gpu && is_recordable(x_) && dtype() == at::kFloat;
  return (is_gpu_float(x_) || plays_gpu) && x_.dim() >= 2 && x_.stride(-1) == 1 &&
         cuda::kShortestRow <= length() && length() <= cuda::kLongestRow &&
         span_of(x_) * x_.element_size() < INT32_MAX && x_.numel() < INT32_MAX;
}

const char* ShortRows::order(const char* kind, int width, int height, int vector,
                             int accumulators) {
  return spelled("cuda::Order<cuda::{}, {}, {}, {}, {}>",
                 {kind, width, height, vector, accumulators});
}

bool ShortRows::is_like_rows(int i) const {
  return l_.tensor(i).sizes() == x_.sizes() && l_.tensor(i).scalar_type() == dtype() &&
         l_.tensor(i).stride(-1) == 1;
}

bool ShortRows::is_statistic(int i) const {
  const Tensor& x = l_.tensor(i);
  return x.scalar_type() == at::kFloat && x.is_contiguous() && x.dim() == x_.dim() &&
         x.sizes().slice(0, x.dim() - 1) == x_.sizes().slice(0, x.dim() - 1) && x.size(-1) == 1;
}

bool ShortRows::is_aligned(int i, int64_t elements, bool even_if_copied) const {
  const Tensor& x = l_.tensor(i);
  if (!is_recordable(x) || length() % elements) return false;
  if (!x.is_contiguous() && !even_if_copied) return true;
  for (int64_t d = 0; d < x.dim() - 1; ++d) {
    if (x.size(d) > 1 && x.stride(d) % elements) return false;
  }
  return fuse::is_aligned(x, elements * x.element_size());
}

bool ShortRows::begin(std::initializer_list<int> tensors, int changed, c10::IValue value) {
  Tape::Tensors operands;
  for (const int i : tensors) {
    if (!l_.has(i)) continue;
    if (!is_recordable(l_.tensor(i)) || l_.tensor(i).device() != x_.device()) return false;
    operands.emplace_back(i, &l_.tensor(i));
  }
  invocation = invocation_of(l_.overload.op, Invocation::Kind::Rowwise, l_.arguments);
  invocation->gains_alone = invocation->is_as_in_float = true;
  if (changed >= 0) invocation->arguments[changed] = std::move(value);
  Tape::get().prepare(operands, current_stream(x_.device()));
  for (const auto& [i, operand] : operands) given[i] = Tape::get().read(*operand, i);
  return true;
}

// A step that is one of the operator's results has every
// argument, since torch may have to make it.
Operand ShortRows::add(decltype(Step::formula) formula, c10::ArrayRef<Operand> operands,
                       Shape shape, at::ScalarType gives, int output) {
  at::DimVector sizes(x_.sizes());
  if (shape == Shape::PerRow) sizes.back() = 1;
  if (shape == Shape::WithoutRow) sizes.pop_back();
  Layout result = Layout::dense(gives, sizes);
  std::unique_ptr<Step> step(
      new Step{std::move(formula), result, current_stream(x_.device()), invocation});
  step->output = output, step->caller = l_.call;
  for (const Operand& operand : operands) {
    if (operand.node) step->operands.push_back(operand);
  }
  for (const Operand& argument : given) {
    const auto is_it = [&](const Operand& x) { return x.node && x.argument == argument.argument; };
    if (output != kHidden && argument.node && std::none_of(operands.begin(), operands.end(), is_it))
      step->operands.push_back(argument);
  }
  return {{Tape::get().add(std::move(step)), std::move(result)}, /*argument=*/-1};
}

Operand ShortRows::apply(const char* functor, c10::ArrayRef<Operand> operands, Shape shape,
                         at::ScalarType gives, int output, std::initializer_list<double> members) {
  Pointwise formula{functor, at::kFloat, at::kFloat};
  for (const Operand& operand : operands) {
    if (operand.node)
      formula.inputs.push_back({int(formula.inputs.size()), operand.layout.dtype == at::kLong});
  }
  for (const double member : members) formula.members.emplace_back(member, at::kFloat);
  return add(std::move(formula), operands, shape, gives, output);
}

Operand ShortRows::reduce(const char* order, c10::ArrayRef<Operand> operands,
                          at::ScalarType gives) {
  return add(RowReduction{order}, operands, Shape::PerRow, gives);
}

}  // namespace add2::fuse
