#include "subgraph.h"

namespace add2::fuse {

Subgraph::Subgraph(const Nodes& roots) {
  constexpr uintptr_t kAlignment = 256;  // No route looks at more of an address.
  const at::Device device = roots[0]->step->stream.device();
  add(roots.size() << 16 | device.is_cuda() << 8 | uint8_t(device.index()));
  for (const NodePointer& root : roots) {
    search_.meets_first(*root), root->mark = nodes.size();
    nodes.push_back(root.get());
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (const Step* const step = nodes[i]->step.get()) {
      add(*step, /*is_root=*/i < roots.size());
    } else {
      const c10::Storage& memory = nodes[i]->storage;
      add(~int64_t(uintptr_t(memory.data()) % kAlignment << 2 | nodes[i]->is_temporary << 1 |
                   (memory.nbytes() >= INT32_MAX)));
    }
  }
}

void Subgraph::add(const Layout& layout) {
  add(layout.offset << 16 | layout.sizes.size() << 8 | uint8_t(layout.dtype));
  for (size_t d = 0; d < layout.sizes.size(); ++d) add(layout.sizes[d]), add(layout.strides[d]);
}

void Subgraph::add(const View& view) {
  Node& node = *view.node;
  if (search_.meets_first(node)) node.mark = nodes.size(), nodes.push_back(&node);
  add(node.mark), add(view.layout);
}

void Subgraph::add(const Number& number) { add(int64_t(number.dtype)), numbers.push_back(&number); }

void Subgraph::add(const Pointwise& formula) {
  add(intptr_t(formula.functor));
  add(formula.inputs.size() << 32 | formula.members.size() << 24 | formula.is_costly << 16 |
      uint8_t(formula.common) << 8 | uint8_t(formula.gives));
  for (const Input& input : formula.inputs) {
    const int* const operand = std::get_if<int>(&input.source);
    add((operand ? *operand : 0) << 8 | input.source.index() << 1 | input.is_uncast);
    if (const auto* const number = std::get_if<Number>(&input.source)) add(*number);
  }
  for (const Number& member : formula.members) add(member);
}

void Subgraph::add(const Step& step, bool is_root) {
  const Invocation& call = *step.invocation;
  add(step.operands.size() << 16 | step.formula.index() << 8 | int(call.kind) << 4 |
      call.is_as_in_float << 3 | step.is_hidden() << 2 | step.follows_write() << 1 |
      step.target.has_value());
  add(step.result);
  if (const auto* const pointwise = std::get_if<Pointwise>(&step.formula)) {
    add(*pointwise);
  } else if (const auto* const concat = std::get_if<Concat>(&step.formula)) {
    add(concat->whole), add(concat->dim), add(concat->parts.size());
    for (const Concat::Part& part : concat->parts)
      add(part.length), add(part.operand), add(part.layout);
  } else if (const auto* const gather = std::get_if<Gather>(&step.formula)) {
    add(gather->source), add(gather->index), add(gather->size), add(gather->stride);
  } else if (const auto* const rows = std::get_if<RowReduction>(&step.formula)) {
    add(intptr_t(rows->order));
  } else {
    if (!is_root) return;  // It will be stored before anything else is planned.
    add(intptr_t(step.grid()->name)), add(step.grid()->terms), add(step.grid()->width);
  }
  for (const Operand& operand : step.operands) add(operand.argument), add(operand);
  if (step.target) add(*step.target);
}

}  // namespace add2::fuse
