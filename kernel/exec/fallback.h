// Has torch run steps, one by one and in order. That is what happens to a step that stands alone,
// and to any whose kernel is not ready: the bits are the same, so nobody can tell.
#pragma once

#include "../ir/storages.h"

namespace add2::fuse {

inline bool is_number(const Tensor& tensor) {
  return is_wrapped_number(tensor) && tensor.is_cpu() && engine_dtype(tensor.scalar_type());
}

inline std::shared_ptr<Invocation> invocation_of(const c10::OperatorHandle& op,
                                                 c10::ArrayRef<c10::IValue> arguments, int target) {
  auto made = std::make_shared<Invocation>(Invocation{op, {}, target});
  made->arguments.reserve(arguments.size());
  for (const c10::IValue& argument : arguments) {
    const bool is_operand = argument.isTensor() && !is_number(argument.toTensor());
    made->arguments.push_back(is_operand                ? c10::IValue()
                              : argument.isTensorList() ? c10::List<Tensor>()
                                                        : argument);
  }
  return made;
}

// Returns the results. `tensor_for(i)` gives operand i. `target` is defined if the operator writes.
template <class TensorFor>
torch::jit::Stack invoke(const Invocation& invocation, c10::ArrayRef<Operand> operands,
                         const TensorFor& tensor_for, const Tensor& target) {
  torch::jit::Stack stack = invocation.arguments;
  std::vector<Tensor> parts;
  for (size_t i = 0; i < operands.size(); ++i) {
    const int argument = operands[i].argument;
    if (argument < 0 || argument == invocation.target) continue;
    stack[argument].isTensorList() ? parts.push_back(tensor_for(i))
                                   : void(stack[argument] = tensor_for(i));
  }
  if (!parts.empty()) stack[0] = std::move(parts);
  if (invocation.target >= 0) stack[invocation.target] = target;
  invocation.op.callBoxed(stack);
  return stack;
}

class Fallback {
 public:
  // The roots include every write among their steps, and everything that reads what those replace.
  Fallback(Storages& storages, const Nodes& roots) {
    NodeSet set;
    for (const NodePointer& root : roots) set.add(root);
    for (NodePointer& node : steps_behind(roots)) {
      const bool is_root = set.contains(*node);
      entries_.push_back({node->order, std::move(node), is_root});
    }
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      if (entry->is_root || entry->uses > 0)
        for_each_read(*entry->node->step, [](Entry& read) { ++read.uses; });
    }
    for (Entry& entry : entries_) {
      const NodePointer node = std::move(entry.node);
      if (!entry.is_root && entry.uses == 0) continue;
      const Step& step = *node->step;
      entry.storage = run(step, /*is_last_time=*/entry.is_root);
      for_each_read(step, [](Entry& read) {
        if (--read.uses == 0) read.storage = {};
      });
      if (entry.is_root && !step.target)
        storages.settle(node, std::exchange(entry.storage, {}).set_data_ptr({}));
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

  template <class Body>
  void for_each_read(const Step& step, const Body& body) {
    for (const Operand& operand : step.operands) {
      if (operand.argument >= 0 && operand.node->step) body(entry_of(*operand.node));
    }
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

  // The tensor that an in-place operator is given, where the program gave it a lazy one.
  Tensor stand_in(const Step& step, bool is_last_time) {
    for (const Operand& before : step.operands) {
      if (before.argument != step.invocation->target) continue;
      const Node& node = *before.node;
      const bool is_spare = node.step
                                ? !node.step->target && entry_of(node).uses == 1
                                : is_last_time && node.is_temporary && before.node.use_count() == 1;
      return is_spare ? tensor_of(before) : allocated(step).copy_(tensor_of(before));
    }
    return allocated(step);
  }

  c10::Storage run(const Step& step, bool is_last_time) {
    const Tensor target = step.target                    ? tensor_of(*step.target)
                          : step.invocation->target >= 0 ? stand_in(step, is_last_time)
                                                         : Tensor();
    const auto operand = [&](size_t i) { return tensor_of(step.operands[i]); };
    if (std::exchange(last_, step.invocation) != step.invocation) {
      results_.clear();
      results_ = invoke(*step.invocation, step.operands, operand, target);
    }
    const Tensor result = std::move(results_[step.output]).toTensor();
    if (step.target) return {};
    TORCH_INTERNAL_ASSERT(result.scalar_type() == step.result.dtype &&
                          result.sizes() == at::IntArrayRef(step.result.sizes));
    const bool fits = step.result.is_same(Layout::of(result)) &&
                      (target.defined() || result.storage().use_count() == 1);
    return (fits ? result : allocated(step).copy_(result)).storage();
  }

  c10::SmallVector<Entry, 4> entries_;
  std::shared_ptr<const Invocation>
      last_;  // The last call, whose other results the next steps may be.
  torch::jit::Stack results_;
};

}  // namespace add2::fuse
