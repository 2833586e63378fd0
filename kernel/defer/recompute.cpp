#include "recompute.h"

#include <ATen/SavedTensorHooks.h>

#include "../memory/streams.h"

namespace add2::fuse {
namespace {

// A loop that reads a sum of its state in each step would otherwise recompute its whole history,
// with a new kernel each time. The two passes of a training step stay well below this.
constexpr int kMaxEvaluations = 8;

// Counts one more evaluation of a step, after those of its operands.
int count_evaluation(Step& step, const NodeSet& stored) {
  ++step.evaluations;
  for (const Operand& operand : step.operands) {
    if (operand.node->step && !stored.contains(*operand.node))
      step.evaluations = std::max(step.evaluations, operand.node->step->evaluations);
  }
  return step.evaluations;
}

// Calls `body` once for each memory that a node is computed from. Returns false if one of the steps
// on the way is too slow to be repeated.
template <class Body>
bool for_each_input(const NodePointer& root, const NodeSet& stored, const Body& body) {
  const Search search;
  c10::SmallVector<const Node*, 16> pending{root.get()};
  bool may_repeat = true;
  while (!pending.empty()) {
    const Step& step = *pending.pop_back_val()->step;
    const auto* const pointwise = std::get_if<Pointwise>(&step.formula);
    may_repeat &= !pointwise || !pointwise->is_never_recomputed;
    for (const Operand& operand : step.operands) {
      if (!search.meets_first(*operand.node)) continue;
      const bool is_input = !operand.node->step || stored.contains(*operand.node);
      is_input ? body(operand) : pending.push_back(operand.node.get());
    }
  }
  return may_repeat;
}

}  // namespace

Policy policy_for(const NodePointer& lazy, const NodeSet& stored, bool is_at_hand) {
  int64_t read = 0, held = 0, kept_alive = 0;
  const bool may_repeat = for_each_input(lazy, stored, [&](const Operand& input) {
    const Node& node = *input.node;
    const int64_t bytes = node.step ? node.step->result.bytes() : node.storage.nbytes();
    read += input.layout.bytes(), held += bytes;
    if (!node.step && is_ours_alone(node)) kept_alive += bytes;
  });
  const int64_t own = lazy->step->result.bytes(), allowed = own + own / 8;
  if (!may_repeat) read = INT64_MAX;
  if (read <= allowed && held <= allowed) return Policy::Recompute;
  if (kept_alive > allowed) return Policy::Store;
  if (read <= allowed && held <= 4 * own) return Policy::RecomputeForNow;
  return is_at_hand ? Policy::Store : Policy::Defer;
}

Nodes with_those_worth_storing(const Nodes& roots) {
  NodeSet stored;
  for (const NodePointer& root : roots) stored.add(root);
  const auto is_awaited = [&](const NodePointer& node) {
    return node && node->step && !node->lazy_storage.expired() && !stored.contains(*node);
  };
  for (const NodePointer& node : steps_behind(roots)) {
    if (node->step->is_late) LateReads::add(node->step->stream);
    // A hook keeps what autograd saves, so dropout's mask would be drawn again when the call ends.
    const bool is_kept_mask = node->step->result.dtype == at::kBool &&
                              at::SavedTensorDefaultHooks::get_hooks().has_value();
    const bool is_overused = count_evaluation(*node->step, stored) > kMaxEvaluations;
    if (is_awaited(node) && (is_kept_mask || is_overused ||
                             policy_for(node, stored, /*is_at_hand=*/true) == Policy::Store))
      stored.add(node);
    // A norm's statistics cost nothing now, and a pass of their own later.
    for (const auto& weak : node->step->invocation->statistics) {
      if (const NodePointer statistic = weak.lock(); is_awaited(statistic)) stored.add(statistic);
    }
  }
  return std::move(stored.nodes);
}

// Nothing is recomputed from a result of the call. The caller is likely to overwrite that, which
// would force the work anyway.
bool is_worth_recomputing(const NodePointer& node) {
  NodeSet results;
  for (const NodePointer& step : steps_behind(node)) {
    const auto lazy_storage = step->lazy_storage.lock();
    if (step->step->follows_write() || (lazy_storage && is_held_by_python(*lazy_storage)))
      return false;
    if (lazy_storage && step != node && policy_for(step, results, true) == Policy::Store)
      results.add(step);
  }
  const bool is_ordered = node->step->stream.device().is_cpu() || LateReads::can_be_ordered();
  bool can = policy_for(node, results, true) != Policy::Store;
  for_each_input(node, results, [&](const Operand& input) {
    const auto lazy_storage = input.node->lazy_storage.lock();
    can &= is_ordered || input.node->step || is_ours_alone(*input.node);
    can &= input.node->writes.empty() && !(lazy_storage && is_held_by_python(*lazy_storage));
  });
  return can;
}

}  // namespace add2::fuse
