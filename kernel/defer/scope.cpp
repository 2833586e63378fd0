#include "scope.h"

#include "../python/arguments.h"

namespace add2::fuse {

bool is_observed_by_others() {
  const Watching paused(false);
  return is_observed();
}

void FusedNodes::add(Span span, uint64_t end) {
  if (spans().size() > (1 << 16)) spans().clear();
  if (span.first != end) spans()[end] = span, exist = true;
}

const FusedNodes::Span* FusedNodes::span_of(const torch::autograd::Node& node) {
  const auto span = spans().upper_bound(node.sequence_nr());
  return span != spans().end() && span->second.first <= node.sequence_nr() ? &span->second
                                                                           : nullptr;
}

std::map<uint64_t, FusedNodes::Span>& FusedNodes::spans() {
  static auto& by_end = *new std::map<uint64_t, Span>;
  return by_end;
}

void await_kernels(bool is_patient) {
  KernelCache& kernels = KernelCache::get();
  if (const Locked locked; !kernels.has_new_jobs()) return;
  const py::gil_scoped_acquire with_python;
  const py::list futures = (Locked(), kernels.awaited(is_patient));
  if (futures.empty()) return;
  py::module_::import("concurrent.futures").attr("wait")(futures);
  const Locked locked;
  kernels.poll(/*has_waited=*/true);
}

py::object Call::make(Kind kind, PyObject* function, PyObject* args, PyObject* keywords) {
  const auto body = [&] { return PyObject_Call(function, args, keywords); };
  const bool is_nested = is_watching() && here();
  if ((is_nested && kind < Kind::Step) || is_observed_by_others()) {
    auto result = py::reinterpret_steal<py::object>(body());
    return result ? result : throw py::error_already_set();
  }
  Call call(kind);
  call.path = Path(PyMethod_Check(function) ? PyMethod_GET_SELF(function) : function);
  // A mode or a hook would run Python between two operators.
  if (python::in_torch_function_mode() || at::SavedTensorDefaultHooks::get_hooks()) {
    call.runs_only_operators_ = false;
  } else if (kind == Kind::Function) {
    call.runs_only_operators_.reset();
    call.made_with_ = {function, args, keywords};
  }
  const auto probe = kind == Kind::Model ? std::optional(HostBoundProbe()) : std::nullopt;
  py::object result =
      watched(call.is_patient(), body, [&](bool has_failed) { call.finish(has_failed); });
  if (probe) probe->finish();
  return result;
}

py::object Call::leave(const py::function& function) {
  if (!Tape::is_idle()) Locked(), Tape::get().materialize_all();
  const auto outside = scoped<Call*>(current, nullptr);
  const Watching paused(false);
  return function();
}

Call::Call(Kind kind) : kind(kind) {
  if (kind != Kind::Rows || Tape::is_idle()) return;
  const Locked locked;
  Tape::get().flush_for({}, {});  // A wrong row must not drop the writes from before the call.
}

Call* Call::here() {
  return current && current->node_ == torch::autograd::get_current_node().get() ? current : nullptr;
}

bool Call::runs_only_operators() {
  if (!runs_only_operators_) {
    const py::gil_scoped_acquire with_python;
    runs_only_operators_ = std::apply(is_pure, made_with_).cast<bool>();
  }
  return *runs_only_operators_;
}

bool Call::note_nodes() const {
  FusedNodes::add({first_node_, is_patient()}, at::sequence_number::peek());
  return first_node_ != at::sequence_number::peek();
}

void Call::finish(bool has_failed) {
  if (has_failed && is_refused) Tape::get().drop_writes(this);
  Tape::get().finish(this, note_nodes());
}

BackwardPass* BackwardPass::here() {
  constexpr size_t kMostKept = 16;  // A reentrant checkpoint nests passes.
  static thread_local ska::flat_hash_map<int, BackwardPass> by_task;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0) return nullptr;
  if (by_task.size() >= kMostKept && !by_task.count(task)) by_task.clear();
  return &by_task[task];
}

bool BackwardPass::is_in_fused_node() {
  const auto node = torch::autograd::get_current_node();
  BackwardPass* const pass = node && FusedNodes::span_of(*node) ? here() : nullptr;
  return pass && pass->has_one_stream();
}

std::optional<bool> BackwardPass::patience_of_first_fused(std::vector<Node*> found,
                                                          uint64_t lowest) {
  const Locked locked;
  if (Call::current) Call::current->note_nodes();
  ska::flat_hash_set<const Node*> seen;
  for (size_t i = 0; i < found.size(); ++i) {
    if (const auto* const span = FusedNodes::span_of(*found[i])) return span->is_patient;
    for (const torch::autograd::Edge& edge : found[i]->next_edges()) {
      Node* const next = edge.function.get();
      if (next && next->topological_nr() >= lowest && seen.insert(next).second)
        found.push_back(next);
    }
  }
  return std::nullopt;
}

bool BackwardPass::has_one_stream() {
  if (has_one_stream_) return *has_one_stream_;
  std::map<at::DeviceIndex, c10::Stream> streams;
  for (Node* const node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    for (uint32_t i = 0; i < node->num_inputs(); ++i) {
      const c10::Stream stream = node->input_metadata(i).stream();
      if (stream.device().is_cuda() &&
          streams.emplace(stream.device_index(), stream).first->second != stream)
        return *(has_one_stream_ = false);
    }
  }
  return *(has_one_stream_ = true);
}

}  // namespace add2::fuse
