#include "fallback.h"

#include <ATen/Functions.h>

#include "invoke.h"
#include "stats.h"

namespace add2::fuse {
namespace {

class Fallback {
 public:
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
      if (step.output == 0) totals.count_fallback(step);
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

  c10::Storage run_own(const Step& step) {
    const Pointwise& formula = std::get<Pointwise>(step.formula);
    const Layout& layout = step.result;
    const at::Device device = step.stream.device();
    const auto input = [&](size_t i) {
      const int* const operand = std::get_if<int>(&formula.inputs[i].source);
      return operand ? tensor_of(step.operands[*operand])
                     : at::arange(layout.numel(), at::dtype(at::kInt).device(device))
                           .as_strided(layout.sizes, layout.strides);
    };
    const Tensor result = run_primitive(formula, input, layout, device);
    return step.target ? (tensor_of(*step.target).copy_(result), c10::Storage()) : result.storage();
  }

  c10::Storage run(const Step& step, bool is_last_time) {
    if (step.invocation->is_primitive()) return run_own(step);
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
  // The last call, whose other results the next steps may be.
  std::shared_ptr<const Invocation> last_;
  torch::jit::Stack results_;
};

}  // namespace

void run_unfused(Storages& storages, const Nodes& roots) { Fallback(storages, roots); }

}  // namespace add2::fuse
