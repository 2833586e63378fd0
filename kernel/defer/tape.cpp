#include "tape.h"

namespace add2::fuse {

Tensor Tape::record(std::unique_ptr<Step> step, const Tensors& operands, const Tensor* target,
                    bool holds_writes) {
  // A concatenation or a gather has its operands' strides in its formula. It cannot read a pending
  // write to a view with gaps, whose values are dense.
  prepare(
      operands, step->stream,
      /*makes_writes=*/!std::holds_alternative<Pointwise>(step->formula) && has_write_with_gaps_);
  if (!writes_.empty() && !holds_writes && broadcasts_write(operands, *step)) run({});
  if (target && lists.holds(*target)) run_lists();
  if (target) prepare_target(*target, *step);
  if (target && !holds_writes && has_many_writes(*target)) run({});
  for (const auto& [argument, tensor] : operands) step->operands.push_back(read(*tensor, argument));
  const NodePointer node = add(std::move(step));
  return target ? (overwrite(*target, node), *target) : make_lazy(node);
}

bool Tape::must_run_at_once(c10::function_ref<bool()> runs_only_operators) {
  const bool is_unguarded = std::exchange(has_unguarded_access_, false),
             is_visible = std::exchange(has_visible_write_, false);
  return !is_rehearsing && (is_unguarded || (is_visible && !runs_only_operators()));
}

void Tape::prepare(const Tensors& operands, c10::Stream stream, bool makes_writes) {
  Nodes wanted;
  bool needs_writes = makes_writes && !writes_.empty();
  for (const auto& [argument, tensor] : operands) {
    if (lists.holds(*tensor)) run_lists();
    if (const auto* lazy = LazyTensor::of(*tensor)) {
      const NodePointer node = to_compute(*lazy);
      if (has_too_many_steps(node) || node->step->stream != stream) wanted.push_back(node);
    } else if (!writes_.empty()) {
      needs_writes |= !can_follow(*tensor, stream, /*replaces=*/false);
    }
  }
  if (needs_writes || !wanted.empty()) run(std::move(wanted));
}

Operand Tape::read(const Tensor& tensor, int argument) {
  Operand operand{{nullptr, Layout::of(tensor)}, argument};
  const auto* lazy = LazyTensor::of(tensor);
  operand.node = lazy ? lazy->lazy_storage()->node : memory_of(tensor);
  for (Node* write : operand.node->writes) {
    const Layout& target = write->step->target->layout;
    if (!target.may_overlap(operand.layout)) continue;
    operand.layout.offset -= target.offset;
    if (!target.is_dense()) operand.layout = write->step->result;
    operand.node = write->shared_from_this();
    break;
  }
  return operand;
}

NodePointer Tape::add(std::unique_ptr<Step> step) {
  const NodePointer node = std::make_shared<Node>();
  node->order = ++recorded_;
  for (const Operand& operand : step->operands) {
    add_weakly(operand.node->readers, node);
    if (const Step* before = operand.node->step.get()) {
      if (operand.argument >= 0) before->note_gain();
      step->depth = std::max(step->depth, before->depth + 1);
      step->size = std::min(step->size + before->size, kMaxSize);
      if (before->follows_write()) step->set_follows_write(true);
    }
  }
  note_recorded(*step);
  node->step = std::move(step);
  return node;
}

Tensor Tape::make_lazy(const NodePointer& node) {
  const Step& step = *node->step;
  const auto made = std::make_shared<LazyStorage>(LazyStorage::State::Waiting);
  made->node = node;
  c10::Storage storage = storage_around({nullptr, step.stream.device()}, step.result.bytes());
  made->storage = storage.getWeakStorageImpl();
  node->lazy_storage = made;
  add_weakly(waiting_, made);
  return LazyTensor::make(made, std::move(storage), step.result);
}

NodePointer Tape::to_compute(const LazyTensor& tensor) {
  const LazyStorage& lazy_storage = *tensor.lazy_storage();
  const char* const failure = failure_of(lazy_storage);
  TORCH_CHECK(!failure, "add2.fuse cannot compute this tensor: ", failure);
  return lazy_storage.node;
}

void Tape::run(Nodes roots) {
  if (roots.empty() && writes_.empty()) return;
  check_may_run();
  forgo_unseen_writes();
  const Nodes last = last_writes();
  const bool has_writes = !writes_.empty();
  const auto forget_writes = c10::make_scope_exit([&] {
    for (const NodePointer& write : last) write->step->target->node->writes.clear();
    Step::current_write_round += has_writes;
  });
  for (const NodePointer& write : std::exchange(writes_, {})) add_readers(*write, roots);
  for (const NodePointer& write : last) {
    Node& memory = *write->step->target->node;
    if (memory.writes[0] == write.get()) add_readers(memory, roots);
    roots.push_back(write);
  }
  roots = with_those_worth_storing(roots);
  launching([&] { executor.compute(std::move(roots)); });
}

void Tape::compute(c10::ArrayRef<Tensor> tensors, Nodes roots) {
  for (const Tensor& tensor : tensors) {
    if (const auto* lazy = LazyTensor::of(tensor)) roots.push_back(to_compute(*lazy));
  }
  run(std::move(roots));
}

void Tape::flush_for(const TensorRefs& read, const TensorRefs& written) {
  Nodes wanted;
  for (const Tensor* tensor : written) {
    if (lists.holds(*tensor)) run_lists();
  }
  for (const Tensor* tensor : read) {
    if (lists.holds(*tensor)) run_lists();
    if (const auto* lazy = LazyTensor::of(*tensor)) wanted.push_back(to_compute(*lazy));
  }
  for (const Tensor* tensor : written) {
    if (const auto* lazy = LazyTensor::of(*tensor)) {
      add_readers(*lazy->lazy_storage()->node, wanted);
    } else if (const c10::Storage& storage = storage_of(*tensor)) {
      add_readers(*storage.unsafeGetStorageImpl(), wanted);
    }
  }
  run(std::move(wanted));
  for (const Tensor* tensor : written) {
    if (const c10::Storage& storage = storage_of(*tensor))
      executor.storages.forget(*storage.unsafeGetStorageImpl());
  }
  if (mode == Mode::None) run(review());
}

void Tape::flush_for_write(Node& memory, c10::StorageImpl& storage) {
  Nodes wanted;
  add_readers(memory, wanted);
  run(std::move(wanted));
  executor.storages.forget(storage);
}

void Tape::update(const LazyTensor& lazy) {
  run_lists();
  run(lazy.is_waiting() ? Nodes{to_compute(lazy)} : Nodes());
  auto stale = LazyStorage::State::Stale;
  lazy.lazy_storage()->state.compare_exchange_strong(stale, LazyStorage::State::Private);
}

void Tape::flush_for_graph() {
  materialize_where(may_launch_now);
  compute_saved();
}

void Tape::compute_saved() {
  Nodes roots;
  for (const auto& weak : saved_) {
    const auto lazy_storage = if_pending(weak);
    if (lazy_storage && may_launch_now(*lazy_storage)) roots.push_back(lazy_storage->node);
  }
  run(std::move(roots));
}

void Tape::finish(const void* caller, bool has_made_graph) {
  materialize_where([&](LazyStorage& lazy_storage) {
    if (lazy_storage.node->step->caller != caller) return false;
    if (has_made_graph && !is_held_by_python(lazy_storage) &&
        is_worth_recomputing(lazy_storage.node)) {
      save(lazy_storage.node);
      provisional_.push_back(lazy_storage.node->lazy_storage);
    }
    return !lazy_storage.is_saved;
  });
  NodeSet costly;
  review_provisional(costly);
  run(std::move(costly.nodes));
}

Nodes Tape::last_writes() const {
  Nodes last;
  for (const NodePointer& write : writes_) {
    const auto& pending = write->step->target->node->writes;
    if (std::count(pending.begin(), pending.end(), write.get())) last.push_back(write);
  }
  return last;
}

void Tape::drop_writes(const void* caller) {
  Nodes orphans;
  const auto drop = [&](const NodePointer& write) {
    if (write->step->caller != caller) return false;
    auto& pending = write->step->target->node->writes;
    pending.erase(std::remove(pending.begin(), pending.end(), write.get()), pending.end());
    add_readers(*write, orphans);
    return true;
  };
  writes_.erase(std::remove_if(writes_.begin(), writes_.end(), drop), writes_.end());
  for (const NodePointer& orphan : orphans)
    orphan->step->fail("it follows a write that was never made");
}

NodePointer Tape::memory_of(const Tensor& tensor) {
  NodePointer node = executor.storages.node_of(storage_of(tensor));
  has_unguarded_access_ |= !node->guard;
  return node;
}

bool Tape::has_too_many_steps(const NodePointer& node) {
  Step& step = *node->step;
  if (step.depth >= kMaxDepth) return true;
  if (step.size < kMaxSize) return false;
  // The bound counts a step once for each way to it, and also those that have since been computed.
  step.size = steps_behind(node).size();
  return step.size > kMaxSize / 2;
}

bool Tape::broadcasts_write(const Tensors& operands, const Step& step) {
  return std::any_of(operands.begin(), operands.end(), [&](const auto& operand) {
    if (operand.second->numel() >= step.result.numel()) return false;
    const NodePointer node = read(*operand.second, operand.first).node;
    return node->step && node->step->follows_write();
  });
}

bool Tape::has_many_writes(const Tensor& target) {
  if (writes_.size() < kMaxWrites) return false;
  const NodePointer memory = executor.storages.find(storage_of(target));
  return memory && memory->writes.size() >= kMaxWrites;
}

void Tape::prepare_target(const Tensor& target, const Step& step) {
  if (const auto* lazy = LazyTensor::of(target)) {
    if (step.result.bytes() == int64_t(storage_of(target).nbytes()) &&
        !lazy->lazy_storage()->is_saved)
      return;
    run({to_compute(*lazy)});
  }
  if (!storage_of(target).resizable()) {
    flush_for({}, {&target});  // It may have borrowed memory that has readers.
  } else if (!can_follow(target, step.stream, /*replaces=*/true)) {
    run({});
  }
}

bool Tape::can_follow(const Tensor& tensor, c10::Stream stream, bool replaces) {
  if (!storage_of(tensor).resizable()) return false;  // It may have borrowed what is written.
  const NodePointer memory = executor.storages.find(storage_of(tensor));
  if (!memory || memory->writes.empty()) return true;
  const Layout view = Layout::of(tensor);
  return std::all_of(memory->writes.begin(), memory->writes.end(), [&](Node* write) {
    const Layout& target = write->step->target->layout;
    if (write->step->stream != stream || has_too_many_steps(write->shared_from_this()))
      return false;
    if (target.is_same(view) || !target.may_overlap(view)) return true;
    return !replaces && target.is_dense() && target.dtype == view.dtype &&
           target.begin() <= view.begin() && view.end() <= target.end();
  });
}

void Tape::overwrite(const Tensor& target, const NodePointer& node) {
  if (const auto* lazy = LazyTensor::of(target)) {
    LazyStorage& lazy_storage = *lazy->lazy_storage();
    node->lazy_storage = std::exchange(lazy_storage.node->lazy_storage, {});
    lazy_storage.node = node;
    return add_weakly(waiting_, lazy->lazy_storage());
  }
  const View& view = node->step->target.emplace(View{memory_of(target), Layout::of(target)});
  const auto* const heard = LazyTensor::of(target, LazyStorage::State::Private);
  if (heard && heard->has_no_other_alias()) {
    heard->lazy_storage()->state = LazyStorage::State::Stale;
    if (Site* const made_at = heard->lazy_storage()->site) made_at->note_gain();
  } else {
    has_visible_write_ = true;
  }
  node->step->set_follows_write(true);
  auto& pending = view.node->writes;
  const auto is_replaced = [&](Node* write) {
    return write->step->target->layout.is_same(view.layout);
  };
  pending.erase(std::remove_if(pending.begin(), pending.end(), is_replaced), pending.end());
  pending.push_back(node.get());
  has_write_with_gaps_ = (has_write_with_gaps_ && !writes_.empty()) || !view.layout.is_dense();
  writes_.push_back(node);
}

bool Tape::may_launch_now(LazyStorage& lazy_storage) {
  const c10::Stream stream = lazy_storage.node->step->stream;
  return stream.device().is_cuda() && is_being_captured(stream) == is_capturing(stream.device());
}

const char* Tape::failure_of(const LazyStorage& lazy_storage) {
  if (!Step::any_has_failed) return nullptr;
  for (const NodePointer& node : steps_behind(lazy_storage.node)) {
    if (node->step->failure) return node->step->failure;
  }
  return nullptr;
}

std::shared_ptr<LazyStorage> Tape::if_pending(const std::weak_ptr<LazyStorage>& weak) {
  const auto lazy_storage = weak.lock();
  const bool is_pending = lazy_storage && lazy_storage->is_waiting() && !failure_of(*lazy_storage);
  return is_pending ? lazy_storage : nullptr;
}

void Tape::add_readers(Node& changed, Nodes& found) {
  Nodes pending{changed.shared_from_this()};
  // The search ends at a lazy tensor. So that one must be computed, even if another thread drops
  // it.
  c10::SmallVector<std::shared_ptr<LazyStorage>, 8> lazy;
  const Search search;
  while (!pending.empty()) {
    const NodePointer node = pending.pop_back_val();
    for (const auto& weak : node->readers) {
      const NodePointer reader = weak.lock();
      if (!reader || !reader->step || !search.meets_first(*reader)) continue;
      const auto lazy_storage = reader->lazy_storage.lock();
      lazy_storage ? lazy.push_back(lazy_storage) : pending.push_back(reader);
    }
  }
  for (const auto& lazy_storage : lazy) {
    if (!failure_of(*lazy_storage)) found.push_back(lazy_storage->node);
  }
}

void Tape::add_readers(c10::StorageImpl& storage, Nodes& found) {
  if (const NodePointer memory = executor.storages.find(storage)) add_readers(*memory, found);
  for (const NodePointer& lender : executor.storages.lenders_of(storage))
    add_readers(*lender, found);
}

void Tape::forgo_unseen_writes() {
  // Another thread may drop a tensor meanwhile, so this is settled first, for all writes alike.
  for (const NodePointer& write : writes_) {
    Node& memory = *write->step->target->node;
    memory.is_temporary = is_ours_alone(memory);
  }
  Nodes followers;
  const auto forgo = [&](const NodePointer& write) {
    Node& memory = *write->step->target->node;
    if (!memory.is_temporary) return false;
    memory.writes.clear();
    write->step->target.reset();
    return followers.push_back(write), true;
  };
  writes_.erase(std::remove_if(writes_.begin(), writes_.end(), forgo), writes_.end());
  const Search search;
  for (size_t i = 0; i < followers.size(); ++i) {
    for (const auto& weak : NodePointer(followers[i])->readers) {
      const NodePointer reader = weak.lock();
      if (reader && reader->step && search.meets_first(*reader)) followers.push_back(reader);
    }
  }
  sort_by_order(followers);
  for (const NodePointer& node : followers) {
    Step& step = *node->step;
    const auto follows = [](const Operand& x) {
      return x.node->step && x.node->step->follows_write();
    };
    step.set_follows_write(step.target ||
                           std::any_of(step.operands.begin(), step.operands.end(), follows));
  }
}

void Tape::launching(c10::function_ref<void()> body) {
  const BelowEverything below;
  const auto running = scoped(is_running, true);
  body();
  KernelCache::get().poll();
}

void Tape::materialize_where(c10::function_ref<bool(LazyStorage&)> is_due) {
  run_lists();
  Nodes roots;
  const auto others_remain = c10::make_scope_exit([&] {
    // After a failure the rest wait to be asked for, or they would fail the next call too.
    for (const NodePointer& root : roots) {
      if (root->step) save(root);
    }
    const auto is_over = [](const auto& weak) {
      const auto lazy_storage = if_pending(weak);
      return !lazy_storage || lazy_storage->is_saved;
    };
    for (auto* list : {&waiting_, &resting_})
      list->erase(std::remove_if(list->begin(), list->end(), is_over), list->end());
  });
  for (auto* list : {&waiting_, &resting_}) {
    for (const auto& weak : *list) {
      const auto lazy_storage = if_pending(weak);
      if (lazy_storage && !lazy_storage->is_saved && is_due(*lazy_storage))
        roots.push_back(lazy_storage->node);
    }
  }
  run(roots);
}

Nodes Tape::review() {
  NodeSet costly;
  size_t remaining = waiting_.size();
  const auto stops_waiting = [&](const std::weak_ptr<LazyStorage>& weak) {
    const auto lazy_storage = if_pending(weak);
    const bool is_crowded = remaining-- > kMaxWaiting;
    if (!lazy_storage) return true;
    const Policy policy = policy_for(lazy_storage->node, costly, is_crowded);
    if (policy == Policy::Store) costly.add(lazy_storage->node);
    if (policy != Policy::Store && policy != Policy::Recompute && !is_crowded) return false;
    if (policy == Policy::RecomputeForNow) provisional_.push_back(lazy_storage);
    return add_weakly(resting_, lazy_storage), true;
  };
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), stops_waiting), waiting_.end());
  review_provisional(costly);
  return std::move(costly.nodes);
}

void Tape::review_provisional(NodeSet& costly) {
  constexpr size_t kReviewedAtOnce = 4;
  size_t remaining = std::min(provisional_.size(), kReviewedAtOnce);
  while (remaining && !provisional_.empty()) {
    const auto lazy_storage = if_pending(provisional_.front());
    provisional_.pop_front();
    if (!lazy_storage) continue;
    --remaining;
    const NodePointer& node = lazy_storage->node;
    const Policy policy = policy_for(node, costly, /*is_at_hand=*/false);
    const bool may_run = node->step->stream.device().is_cpu() || may_launch_now(*lazy_storage);
    if (policy == Policy::Store && may_run) {
      costly.add(node);
    } else if (policy != Policy::Recompute) {
      provisional_.push_back(lazy_storage);
    }
  }
}

void Tape::save(const NodePointer& node) {
  const auto lazy_storage = node->lazy_storage.lock();
  if (!lazy_storage) return;
  lazy_storage->is_saved = true;
  add_weakly(saved_, lazy_storage);
  for (const NodePointer& step : steps_behind(node)) {
    if (std::exchange(step->step->is_late, true)) continue;
    step->step->note_gain();
    for (const Operand& input : step->step->operands) {
      if (!input.node->step) record_stream(input.node->storage, step->step->stream);
    }
  }
}

}  // namespace add2::fuse
