// The `_foreach_` forms of the pointwise operators. They use the functors of the table's rules.
#include <ATen/OpMathType.h>

#include "add2/torch/scalars.h"
#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

// Whether torch takes its kernel for lists. Otherwise it calls the operator for each item.
bool are_alike(c10::ArrayRef<std::pair<int, Arguments>> lists, bool writes) {
  const Arguments models = lists[0].second;
  if (models.empty()) return false;
  const Tensor& first = models[0].toTensor();
  if (!first.is_floating_point() || !(first.is_cuda() || cpu_plays_gpu) || !is_plain(first))
    return false;
  for (const auto& [argument, list] : lists) {
    if (list.size() != models.size()) return false;
    for (size_t row = 0; row < list.size(); ++row) {
      const Tensor &x = list[row].toTensor(), &model = models[row].toTensor();
      if (!x.defined() || x.dtype() != first.dtype() || x.device() != first.device() ||
          x.numel() == 0 || x.sizes() != model.sizes() || x.strides() != model.strides() ||
          !x.is_non_overlapping_and_dense() || needs_grad(x) || has_tangent(x) ||
          (writes && x.is_inference()) || !is_aligned(x, x.element_size()))
        return false;
    }
  }
  return true;
}

// Where the kernels for lists compute otherwise than those for single tensors.
void choose_functor(std::string_view name, Pointwise& formula, bool has_numbers_list) {
  const bool by_number = std::holds_alternative<Number>(formula.inputs.back().source);
  if (name == "maximum" || name == "clamp_min") formula.functor = "ListMaximum";
  if (name == "minimum" || name == "clamp_max") formula.functor = "ListMinimum";
  if (name == "lerp" && formula.members.empty()) formula.functor = "LerpByTensor";
  // A division by one number is a product with its reciprocal, and one by a list of them is not.
  if (name == "div" && by_number && !has_numbers_list) formula.functor = "Mul";
  // With a number for their second operand, these have no alpha.
  if ((name == "add" || name == "sub") && formula.members.empty())
    formula.members.emplace_back(1, at::toOpMathType(formula.common));
}

}  // namespace

bool foreach (Lowering& l) {
  const Rule& rule = *l.overload.rule;
  const std::string_view name = rule.name;
  if (!l.call || !l.arguments[0].isTensorList() || !l.call->may_defer_lists()) return false;
  Tape::check_may_run();
  ListCall call{{rule.functor, at::kFloat, at::kFloat}};
  Arguments numbers;
  bool has_numbers_list = false, number_is_input = false;
  for (size_t i = 0; i < l.arguments.size(); ++i) {
    const c10::IValue& argument = l.arguments[i];
    if (argument.isTensorList()) {
      call.formula.inputs.push_back({int(call.lists.size())});
      call.lists.emplace_back(i, argument.toListRef());
    } else if (argument.isTensor()) {
      return false;
    } else if (rule.functor) {
      has_numbers_list = argument.isList();
      numbers = has_numbers_list ? argument.toListRef() : Arguments(argument);
      number_is_input = i == 1;
    }
  }
  const bool writes = l.overload.target == 0;
  const size_t rows = call.lists[0].second.size();
  if (!are_alike(call.lists, writes) || (has_numbers_list && numbers.size() != rows)) return false;

  Pointwise& formula = call.formula;
  const at::ScalarType dtype = call.lists[0].second[0].toTensor().scalar_type(),
                       wide = at::toOpMathType(dtype);
  formula.common = formula.gives = dtype;
  const bool inverts = name == "div" && !has_numbers_list;
  for (const c10::IValue& number : numbers) {
    if (number.isBool() || number.isComplexDouble() || std::isnan(number.toScalar().toDouble()) ||
        !fits(number.toScalar(), wide))
      return false;
    const double value = number.toScalar().toDouble();
    const Number narrowed(inverts ? 1 / value : value, wide);
    if (call.row_numbers.empty())
      number_is_input ? formula.inputs.push_back({narrowed, /*is_uncast=*/true})
                      : formula.members.push_back(narrowed);
    call.row_numbers.push_back(narrowed.bits);
  }
  const auto& bits = call.row_numbers;
  if (std::adjacent_find(bits.begin(), bits.end(), std::not_equal_to<>()) == bits.end())
    call.row_numbers.clear();
  if (!rule.functor) {  // copy_ and zero_
    formula.inputs = {call.lists.size() == 2 ? Input{1} : Input{Number(0, dtype)}};
  } else {
    choose_functor(name, formula, has_numbers_list);
  }

  call.invocation =
      invocation_of(l.overload.op, Invocation::Kind::List, l.arguments, l.overload.target);
  const Arguments targets = call.lists[0].second;
  auto results =
      Tape::get().lists.record(std::move(call), [](c10::ArrayRef<const Tensor*> tensors) {
        const TensorRefs all(tensors.begin(), tensors.end());
        Tape::get().flush_for(all, all);
      });
  if (!results) return false;
  // An optimizer has a few tables for each group of parameters, and never returns to an earlier
  // group. Keeping them all would make each call's search longer, and hold their memory.
  constexpr size_t kOpenTables = 4;
  Tape::get().run_lists(kOpenTables);
  if (!writes) return l.list_result = std::move(results), true;
  for (const c10::IValue& item : targets) item.toTensor().unsafeGetTensorImpl()->bump_version();
  return true;
}

}  // namespace add2::fuse::lower
