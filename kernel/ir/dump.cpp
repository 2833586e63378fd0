#include "dump.h"

namespace add2::fuse {
namespace {

std::string shape_text(const Layout& layout) {
  Layout contiguous = Layout::dense(layout.dtype, layout.sizes);
  contiguous.offset = layout.offset;
  return c10::str("[", c10::Join(", ", layout.sizes),
                  layout.is_same(contiguous) ? "" : " : " + c10::Join(", ", layout.strides), "]",
                  layout.offset ? c10::str(" + ", layout.offset) : "");
}

}  // namespace

GraphDump::GraphDump(c10::ArrayRef<NodePointer> roots) {
  const auto add_memory = [&](const View& view) {
    if (std::count(nodes_.begin(), nodes_.end(), view.node.get())) return;
    nodes_.push_back(view.node.get());
    text_ += name(view.node.get()) + " = memory\n";
  };
  for (const NodePointer& node : steps_behind(roots)) {
    const Step& step = *node->step;
    for (const Operand& operand : step.operands) add_memory(operand);
    if (step.target) add_memory(*step.target);
    nodes_.push_back(node.get());
    text_ += c10::str(name(node.get()), " = ", formula(step), " -> ", step.result.dtype,
                      shape_text(step.result));
    if (step.target) text_ += " into " + view(step.target->node.get(), step.target->layout);
    text_ += "\n";
  }
}

std::string GraphDump::name(const Node* node) const {
  if (!node) return "iota";
  return c10::str("n", std::find(nodes_.begin(), nodes_.end(), node) - nodes_.begin());
}

std::string GraphDump::view(const Node* node, const Layout& layout) const {
  return name(node) + shape_text(layout);
}

std::string GraphDump::formula(const Step& step) const {
  std::vector<std::string> arguments;
  const auto add = [&](const View& x) { arguments.push_back(view(x.node.get(), x.layout)); };
  const auto call = [&](const std::string& name) {
    return name + "(" + c10::Join(", ", arguments) + ")";
  };
  if (const auto* const pointwise = std::get_if<Pointwise>(&step.formula)) {
    for (const Input& input : pointwise->inputs) {
      if (const int* const operand = std::get_if<int>(&input.source)) {
        add(step.operands[*operand]);
      } else {
        arguments.push_back(std::holds_alternative<Number>(input.source) ? "number" : "position");
      }
    }
    return call(pointwise->functor ? pointwise->functor : "copy");
  }
  for (const Operand& operand : step.operands) add(operand);
  if (const auto* const rows = std::get_if<RowReduction>(&step.formula)) return call(rows->order);
  if (step.grid()) return c10::str(call(step.grid()->name), ".", step.output);
  return call(std::holds_alternative<Gather>(step.formula) ? "gather" : "concat");
}

}  // namespace add2::fuse
