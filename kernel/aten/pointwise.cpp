// The pointwise operators, by torch's rules for dtypes, shapes and strides.
#include <ATen/OpMathType.h>
#include <ATen/ScalarOps.h>

#include "add2/torch/scalars.h"
#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

// A result whose dtype is the default one is declined, since that may change before it is due.
bool takes(uint32_t traits, c10::ArrayRef<Argument> inputs, at::ScalarType common) {
  bool has_float = false;
  for (const Argument& input : inputs) {
    const at::ScalarType dtype = input.tensor.scalar_type();
    if (dtype == at::kBool && !(traits & kBools)) return false;
    if (dtype != common && !(traits & kPromotes)) return false;
    has_float |= c10::isFloatingType(dtype) && !is_number(input.tensor);
  }
  if (c10::isComplexType(common)) return false;
  return c10::isFloatingType(common) ? has_float && !(traits & kBits) : traits & kIntegers;
}

bool add_number(const Lowering& l, Pointwise& formula, const at::Scalar& value) {
  const std::string_view name = l.overload.rule->name;
  const bool is_wide = l.overload.rule->traits & kKeepsPrecision &&
                       c10::isFloatingType(formula.common) &&
                       (!l.is_on_cpu() || name == "mul" || name == "div");
  if (!is_wide && !fits(value, formula.common)) return false;
  formula.inputs.push_back(
      {Number(value, is_wide ? at::toOpMathType(formula.common) : formula.common), is_wide});
  return true;
}

// On the CPU, torch has rules of its own for one element beside a 16-bit tensor.
bool rounds_as_cuda(c10::ArrayRef<Argument> inputs, at::ScalarType common) {
  const Tensor& other = inputs[1].tensor;
  const bool is_uncast = !is_number(other) && span_of(other) == 1 && other.scalar_type() != common;
  return !c10::isReducedFloatingType(common) || !(is_uncast || is_number(inputs[0].tensor));
}

// A flag is for the rule to look at. A bool that stands for a number is declined.
bool is_flag(const Lowering& l, int argument) {
  return l.overload.op.schema().arguments()[argument].type()->kind() == c10::TypeKind::BoolType;
}

}  // namespace

bool pointwise(Lowering& l) {
  const Rule& rule = *l.overload.rule;
  c10::SmallVector<Argument, 4> inputs, promoted;
  c10::SmallVector<Tensor, 4> numbers;
  c10::SmallVector<at::Scalar, 3> members;
  for (int i = 0; i < int(l.arguments.size()); ++i) {
    const c10::IValue& argument = l.arguments[i];
    if (argument.isTensor() && (i == 0 || i != l.overload.target)) {
      inputs.push_back({"", argument.toTensor(), false, bool(l.overload.masks >> i & 1)});
      if (!is_number(argument.toTensor()) && !l.add_operand(i, argument.toTensor())) return false;
    } else if (argument.isScalar() && i < rule.operands) {
      if (argument.toScalar().isSymbolic() || argument.toScalar().isComplex()) return false;
      inputs.push_back(
          {"", numbers.emplace_back(at::native::wrapped_scalar_tensor(argument.toScalar()))});
    } else if (argument.isScalar() && !argument.isBool()) {
      members.push_back(argument.toScalar());
    } else if (argument.isBool() && !is_flag(l, i)) {
      return false;
    }
  }
  if (l.operands.empty() || (l.is_on_cpu() && !(rule.traits & kExactOnCpus))) return false;

  // Unless the operator promotes, its numbers have no say in the dtype.
  for (const Argument& input : inputs) {
    if (input.is_mask && input.tensor.scalar_type() != at::kBool) return false;
    if (!input.is_mask && (rule.traits & kPromotes || !is_number(input.tensor)))
      promoted.push_back(input);
  }
  const at::ScalarType common = common_dtype(promoted);
  if (!takes(rule.traits, promoted, common)) return false;

  Pointwise formula{rule.functor, common, rule.traits & kGivesBool ? at::kBool : common};
  formula.is_costly = rule.traits & kCostly;
  int operand = 0;
  for (const Argument& input : inputs) {
    if (!is_number(input.tensor)) {
      formula.inputs.push_back({operand++, input.is_mask});
    } else if (!add_number(l, formula, number_in(input.tensor))) {
      return false;
    }
  }
  for (const at::Scalar& member : members) {
    if (!fits(member, common)) return false;
    formula.members.emplace_back(member, at::toOpMathType(common));
  }
  Choice choice{l.arguments, l.is_on_cpu(), formula};
  if (rule.choose && !rule.choose(choice)) return false;
  if (l.is_on_cpu() && rule.traits & kKeepsPrecision && !rounds_as_cuda(inputs, common))
    return false;

  at::DimVector shape;
  for (const Argument& input : inputs) {
    if (!l.broadcast(shape, input.tensor.sizes())) return false;
  }
  if (l.target) {
    const bool is_cast = formula.gives != l.target->scalar_type() || common != formula.gives;
    TORCH_CHECK(!l.raises() || c10::canCast(formula.gives, l.target->scalar_type()), "result type ",
                formula.gives, " can't be cast to the desired output type ",
                l.target->scalar_type());
    // Not every out= overload casts.
    const bool may_cast = l.overload.target == 0 && rule.traits & kKeepsPrecision &&
                          c10::isFloatingType(common) && l.target->is_floating_point();
    return (!is_cast || may_cast) && l.write(std::move(formula), shape);
  }
  const at::ScalarType gives = formula.gives;
  if (choice.is_contiguous) return l.make(std::move(formula), Layout::dense(gives, shape));
  if (rule.traits & kFollowsFirstAlone)
    return l.make(std::move(formula),
                  Layout::dense(gives, shape, preserved_strides(inputs[0].tensor)));
  // torch gives a threshold to its kernel, not to its iterator.
  if (!(rule.traits & kPromotes) && is_number(inputs.back().tensor)) inputs.pop_back();
  c10::SmallVector<Argument, 4> reversed;
  if (rule.traits & kFollowsLastFirst) reversed.append(inputs.rbegin(), inputs.rend());
  return l.make(std::move(formula),
                Layout::dense(gives, shape,
                              output_strides(reversed.empty() ? inputs : reversed, shape, common,
                                             *l.device)));
}

}  // namespace add2::fuse::lower
