#include "invoke.h"

#include "../memory/streams.h"
#include "kernel_cache.h"
#include "launch.h"

namespace add2::fuse {

std::shared_ptr<Invocation> invocation_of(const c10::OperatorHandle& op, Invocation::Kind kind,
                                          Arguments arguments, int target) {
  auto made = std::make_shared<Invocation>(Invocation{op, kind, {}, target});
  for (const c10::IValue& argument : arguments) {
    const bool is_operand = argument.isTensor() && !is_number(argument.toTensor());
    made->arguments.push_back(is_operand                ? c10::IValue()
                              : argument.isTensorList() ? c10::List<Tensor>()
                                                        : argument);
  }
  return made;
}

torch::jit::Stack invoke(const Invocation& invocation, c10::ArrayRef<Operand> operands,
                         c10::function_ref<Tensor(size_t)> tensor_for, const Tensor& target) {
  torch::jit::Stack stack(invocation.arguments.begin(), invocation.arguments.end());
  for (c10::IValue& argument : stack) {
    if (argument.isTensorList()) {
      argument = c10::List<Tensor>();  // Copies of a list share their items.
    } else if (invocation.kind == Invocation::Kind::List && argument.isList()) {
      argument = c10::List<at::Scalar>({argument.toListRef()[0].toScalar()});
    }
  }
  const auto put = [&](int argument, const Tensor& tensor) {
    c10::IValue& place = stack[argument];
    place.isTensorList() ? place.toTensorList().push_back(tensor) : void(place = tensor);
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    const int argument = operands[i].argument;
    if (argument >= 0 && argument != invocation.target) put(argument, tensor_for(i));
  }
  if (invocation.target >= 0) put(invocation.target, target);
  invocation.op.callBoxed(stack);
  if (invocation.kind != Invocation::Kind::List) return stack;
  return {target.defined() ? target : stack[0].toTensorVector()[0]};
}

Tensor run_primitive(Pointwise formula, c10::function_ref<Tensor(size_t)> tensor_for,
                     const Layout& result, at::Device device) {
  static const auto& kAnyCall = *new std::shared_ptr<const Invocation>(
      invocation_of(c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", ""),
                    Invocation::Kind::Primitive, {}));
  c10::SmallVector<Operand, 2> operands;
  for (size_t i = 0; i < formula.inputs.size(); ++i) {
    if (std::holds_alternative<Number>(formula.inputs[i].source)) continue;
    const Tensor input = tensor_for(i);
    formula.inputs[i].source = int(operands.size());
    operands.push_back({{std::make_shared<Node>(), Layout::of(input)}, int(i)});
    operands.back().node->storage = input.storage();
  }
  formula.is_costly = false;
  const NodePointer root = std::make_shared<Node>();
  root->step.reset(
      new Step{std::move(formula), result, current_stream(device), kAnyCall, std::move(operands)});

  const Tensor made = allocate(result.sizes, result.strides, result.dtype, device);
  const Subgraph graph({root});
  const auto data_of = [&](int node) {
    const c10::Storage& storage = node == 0 ? made.storage() : graph.nodes[node]->storage;
    return static_cast<char*>(const_cast<void*>(storage.data()));
  };
  const Launch launch(FusionGroup(Domain::of(root), FusionGroup::Style::Plain), graph);
  const Plan& plan = launch.bind_plan(data_of);
  const auto limits = cuda::Limits::only(plan.rank > cuda::kUsualRank ? cuda::Route::AnyRank
                                                                      : cuda::Route::Scattered);
  if (KernelCache::get().must_launch(launch.program(), plan, device, limits))
    launch.program().launch(plan, launch.bind_numbers(graph, data_of), device, limits);
  return made;
}

}  // namespace add2::fuse
