#include "interpreter.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "invoke.h"

namespace add2::fuse {

Interpreter::Interpreter(const FusionGroup& group)
    : code_(group.code), numbers_(group.number_bits()), calls_(code_.size()) {
  for (size_t place = 0; place < code_.size(); ++place) {
    const Step* const step = group.origins[place];
    if (step && !step->is_hidden()) calls_[place] = call_of(*step, place, group);
  }
}

Interpreter::Call Interpreter::call_of(const Step& step, int place, const FusionGroup& group) {
  const Instruction& it = group.code[place];
  const bool is_rowwise = step.invocation->is_rowwise();
  if (it.kind != Instruction::Kind::Apply && !is_rowwise) return {};
  Call call{step.invocation};
  call.output = step.output, call.dtype = step.result.dtype;
  const Pointwise& formula = std::get<Pointwise>(step.formula);
  if (step.invocation->is_primitive()) return call.primitive = formula, call;
  for (const Operand& operand : step.operands) {
    call.operands.push_back({{}, operand.argument});
    call.arguments.push_back(
        {group.place_of(*step.invocation, operand.argument, place), false, operand.layout.sizes});
  }
  for (size_t i = 0; i < formula.inputs.size() && !is_rowwise; ++i) {
    if (const int* const operand = std::get_if<int>(&formula.inputs[i].source))
      call.arguments[*operand] = {int(it.input[i]), !formula.inputs[i].is_uncast};
  }
  return call;
}

std::string Interpreter::names() const {
  std::vector<std::string> all;
  for (const Call& call : calls_) {
    const std::string name = call.invocation ? name_of(call.invocation->op) : "";
    if (!name.empty() && !std::count(all.begin(), all.end(), name)) all.push_back(name);
  }
  return all.empty() ? "copies" : c10::Join(", ", all);
}

Interpreter::Outcome Interpreter::run(at::IntArrayRef sizes, at::Device device,
                                      c10::function_ref<Tensor(const Instruction&)> loaded) const {
  using Kind = Instruction::Kind;
  constexpr int64_t kIndices = 64;
  Outcome made{{}, at::zeros({sizes[0], 1}, at::kInt), numbers_, {}};
  std::vector<Tensor>& values = made.values;
  const auto value_of = [&](const Instruction& it) -> Tensor {
    const at::ScalarType dtype = torch_dtype(it.dtype);
    const auto input = [&](int i) { return values[it.input[i]]; };
    const auto number = [&](int i) -> uint64_t& { return made.numbers[code_[it.input[i]].slot]; };
    switch (it.kind) {
      case Kind::Load: return loaded(it);
      case Kind::Number:
        return at::from_blob(&made.numbers[it.slot], at::DimVector(sizes.size(), 1),
                             at::dtype(dtype))
            .to(device, dtype, /*non_blocking=*/false, /*copy=*/true);
      case Kind::Bound:
        number(1) = kIndices, number(2) = kIndices - 1;
        return input(0).bitwise_and(kIndices - 1).to(at::kLong);
      case Kind::Gather: {
        const int64_t length = c10::multiply_integers(sizes) + kIndices;
        made.tables.push_back(probe_values({length}, dtype, values.size()).to(device));
        number(2) = uintptr_t(made.tables.back().data_ptr()), number(3) = 1;
        return made.tables.back().take(input(1) + input(0));
      }
      case Kind::Cast:
      case Kind::Store:
      case Kind::Term: return input(0).defined() ? input(0).to(dtype) : Tensor();
      default: return {};
    }
  };
  for (const Instruction& it : code_) {
    const Call& call = calls_[values.size()];
    values.push_back(call.invocation ? result_of(call, it, values, sizes[0]) : value_of(it));
    if (!it.is_checksummed) continue;
    const bool is_wide = values.back().scalar_type() == at::kFloat;
    const Tensor wide =
        is_wide ? values.back() : result_of(call, it, values, sizes[0], /*widens=*/true);
    made.checksums.bitwise_xor_(wide.narrow(1, 0, 1).cpu().view(at::kInt));
  }
  return made;
}

Tensor Interpreter::result_of(const Call& call, const Instruction& it,
                              const std::vector<Tensor>& values, int64_t rows, bool widens) {
  at::DimVector shape;
  const auto widen_to = [&](int place) {
    if (place >= 0) shape = at::infer_size_dimvector(shape, values[place].sizes());
  };
  if (call.primitive) {
    for (const int place : it.sources()) widen_to(place);
    return run_primitive(
        *call.primitive, [&](size_t i) { return values[it.input[i]]; },
        Layout::dense(call.dtype, shape), values[it.input[0]].device());
  }
  for (const Call::Argument& argument : call.arguments) widen_to(argument.place);
  const auto operand = [&](size_t i) {
    const auto& [place, is_cast, sizes] = call.arguments[i];
    if (place < 0) return Tensor();
    // The probes all have dimensions, which the call's own tensors may not have had. So they are
    // promoted here.
    if (!call.invocation->is_rowwise())
      return (is_cast ? values[place].to(torch_dtype(it.common)) : values[place]).expand(shape);
    const Tensor all = values[place].expand({rows, sizes.back()});
    return (sizes.size() == 1 ? all[0] : all)
        .to(widens ? at::kFloat : all.scalar_type())
        .contiguous();
  };
  Tensor target;
  if (call.invocation->target >= 0)
    target = at::empty(shape, operand(0).options().dtype(torch_dtype(it.dtype))).copy_(operand(0));
  Invocation invocation = *call.invocation;
  for (size_t i = 0; widens && i < invocation.arguments.size(); ++i) {
    if (invocation.op.schema().arguments()[i].name() == "input_dtype")
      invocation.arguments[i] = at::kFloat;
  }
  const Tensor result = invoke(invocation, call.operands, operand, target)[call.output].toTensor();
  return call.invocation->is_rowwise() ? result.view({rows, -1}) : result;
}

}  // namespace add2::fuse
