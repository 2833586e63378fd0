// Has torch run steps, one by one and in order. That is what happens to a step that stands alone,
// and to any whose kernel is not ready: the bits are the same, so nobody can tell.
#pragma once

#include "memory.h"

namespace add2::fuse {

// `tensor_for(i)` gives operand i. `target` is defined if the operator writes.
template <class TensorFor>
Tensor invoke(const Invocation& invocation, c10::ArrayRef<Operand> operands,
              const TensorFor& tensor_for, const Tensor& target) {
  torch::jit::Stack stack = invocation.arguments;
  c10::List<Tensor> parts;
  for (size_t i = 0; i < operands.size(); ++i) {
    const int argument = operands[i].argument;
    if (argument == invocation.target) continue;
    if (!stack[argument].isTensorList()) {
      stack[argument] = tensor_for(i);
    } else {
      parts.push_back(tensor_for(i));
      stack[argument] = parts;
    }
  }
  if (invocation.target >= 0) stack[invocation.target] = target;
  invocation.op.callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

class Replay {
 public:
  // The roots include every write among their steps, and everything that reads what those replace.
  Replay(Memories& memories, const Nodes& roots) {
    for (NodePointer& node : steps_behind(roots)) {
      const bool is_root = std::count(roots.begin(), roots.end(), node);
      entries_.push_back({node->order, std::move(node), is_root});
      for (const Operand& operand : entries_.back().node->step->operands) {
        if (operand.node->step) ++entry_of(*operand.node).uses;
      }
    }
    for (Entry& entry : entries_) {
      const NodePointer node = std::move(entry.node);
      const Step& step = *node->step;
      entry.storage = run(step);
      for (const Operand& operand : step.operands) {
        if (operand.node->step && --entry_of(*operand.node).uses == 0)
          entry_of(*operand.node).storage = {};
      }
      if (entry.is_root && !step.target)
        memories.settle(node, std::exchange(entry.storage, {}).set_data_ptr({}));
    }
  }

 private:
  struct Entry {
    int64_t order;
    NodePointer node;
    bool is_root;
    int uses = 0;
    c10::Storage storage = {};
  };

  Entry& entry_of(const Node& node) {
    return *std::partition_point(entries_.begin(), entries_.end(),
                                 [&](const Entry& entry) { return entry.order < node.order; });
  }

  Tensor tensor_of(const View& view) {
    const Node& node = *view.node;
    if (!node.step) return view.layout.on(node.storage);
    if (!node.step->target) return view.layout.on(entry_of(node).storage);
    // The write has been made. Of a target with gaps, only the whole is ever read.
    const View& target = *node.step->target;
    Layout layout = target.layout.is_dense() ? view.layout : target.layout;
    layout.offset = target.layout.offset + view.layout.offset;
    return layout.on(target.node->storage);
  }

  static Tensor allocated(const Step& step) {
    const Layout& result = step.result;
    return allocate(result.sizes, result.strides, result.dtype, step.stream.device());
  }

  // What an operator writes that overwrites a promise.
  Tensor stand_in(const Step& step) {
    for (const Operand& before : step.operands) {
      if (before.argument != step.invocation->target) continue;
      const Node& node = *before.node;
      const bool is_spare = node.step && !node.step->target && entry_of(node).uses == 1;
      return is_spare ? tensor_of(before) : allocated(step).copy_(tensor_of(before));
    }
    return allocated(step);
  }

  c10::Storage run(const Step& step) {
    const Tensor target = step.target                    ? tensor_of(*step.target)
                          : step.invocation->target >= 0 ? stand_in(step)
                                                         : Tensor();
    const auto operand = [&](size_t i) { return tensor_of(step.operands[i]); };
    const Tensor result = invoke(*step.invocation, step.operands, operand, target);
    if (step.target) return {};
    TORCH_INTERNAL_ASSERT(result.scalar_type() == step.result.dtype &&
                          result.sizes() == at::IntArrayRef(step.result.sizes));
    const bool fits = step.result.is_same(Layout::of(result)) &&
                      (target.defined() || result.storage().use_count() == 1);
    return (fits ? result : allocated(step).copy_(result)).storage();
  }

  c10::SmallVector<Entry, 4> entries_;
};

}  // namespace add2::fuse
