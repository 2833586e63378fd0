// The scopes in which operators are recorded: a call of a fused function, and a backward pass
// through the graph that one has made. The function runs at every call, so nothing can go stale.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "tape.h"

namespace add2::fuse {

// While this key is among the thread's own, the recorder hears of every operator.
inline bool is_watching() { return c10::impl::tls_is_dispatch_key_included(kRecorderKey); }

class Watching {
 public:
  explicit Watching(bool is_on) { c10::impl::tls_set_dispatch_key_included(kRecorderKey, is_on); }
  Watching(const Watching&) = delete;
  ~Watching() { c10::impl::tls_set_dispatch_key_included(kRecorderKey, before_); }

 private:
  bool before_ = is_watching();
};

// Under a dispatch mode, a transform or a tracer, a function simply runs.
inline bool is_observed_by_others() {
  const Watching paused(false);
  return is_observed();
}

// Which of autograd's nodes were made in fused calls. A mistake here only changes what is fused.
class FusedNodes {
 public:
  struct Span {
    uint64_t first;
    bool is_patient;  // Whether its call waits for the CPU's kernels.
  };

  // These need a Locked.
  static void add(Span span, uint64_t end) {
    if (spans().size() > (1 << 16)) spans().clear();
    if (span.first != end) spans()[end] = span, exist = true;
  }

  // Null unless the node was made in a fused call.
  static const Span* span_of(const torch::autograd::Node& node) {
    const auto span = spans().upper_bound(node.sequence_nr());
    return span != spans().end() && span->second.first <= node.sequence_nr() ? &span->second
                                                                             : nullptr;
  }

  static inline std::atomic<bool> exist{false};

 private:
  static std::map<uint64_t, Span>& spans() {
    static auto& by_end = *new std::map<uint64_t, Span>;
    return by_end;
  }
};

// Waits for the kernels that a call has requested, all at once.
inline void await_kernels(bool is_patient) {
  KernelCache& kernels = KernelCache::get();
  if (const Locked locked; !kernels.has_new_jobs()) return;
  const py::gil_scoped_acquire with_python;
  const py::list futures = (Locked(), kernels.awaited(is_patient));
  if (futures.empty()) return;
  py::module_::import("concurrent.futures").attr("wait")(futures);
  const Locked locked;
  kernels.poll(/*has_waited=*/true);
}

// Runs `body`, which returns a new reference, and then `finish`. That runs after an error too:
// eager would have made the writes before it.
template <class Body, class Finish>
py::object watched(bool is_patient, const Body& body, const Finish& finish) {
  py::object result;
  {
    const Watching watching(true);
    result = py::reinterpret_steal<py::object>(body());
  }
  std::optional<py::error_already_set> error;
  if (!result) error.emplace();
  try {
    const Locked locked;
    finish(/*has_failed=*/error.has_value());
  } catch (...) {
    if (!error) throw;
  }
  if (error) throw *error;
  await_kernels(is_patient);
  return result;
}

class Call {
 public:
  enum class Kind {
    Function,
    Model,  // It does not wait for the CPU's kernels.
    Step,   // The same, for an optimizer that is known to use a GPU only through torch's operators.
    // Of foreach, for a function that runs only torch's operators. A wrong call is an error at
    // once, and then no write is made.
    Rows,
  };

  static inline thread_local Call* current = nullptr;

  // Tells from (function, args, kwargs) that a call can run nothing but torch's operators.
  static inline py::handle is_pure;

  static py::object make(Kind kind, PyObject* function, PyObject* args, PyObject* keywords) {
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
    return watched(call.is_patient(), body, [&](bool has_failed) { call.finish(has_failed); });
  }

  // Runs a function as if it were called from outside any fused call, as an optimizer's closure is.
  static py::object leave(const py::function& function) {
    if (!Tape::is_idle()) Locked(), Tape::get().materialize_all();
    const auto outside = scoped<Call*>(current, nullptr);
    const Watching paused(false);
    return function();
  }

  explicit Call(Kind kind) : kind(kind) {
    if (kind != Kind::Rows || Tape::is_idle()) return;
    const Locked locked;
    Tape::get().flush_for({}, {});  // A wrong row must not drop the writes from before the call.
  }
  Call(const Call&) = delete;
  ~Call() { current = outer_; }

  // The call whose own code is running: not a backward pass that it has started.
  static Call* here() {
    return current && current->node_ == torch::autograd::get_current_node().get() ? current
                                                                                  : nullptr;
  }

  // If so, the recorder hears of every read, and any write may wait. Most calls never ask.
  bool runs_only_operators() {
    if (!runs_only_operators_) {
      const py::gil_scoped_acquire with_python;
      runs_only_operators_ = std::apply(is_pure, made_with_).cast<bool>();
    }
    return *runs_only_operators_;
  }

  bool may_defer_lists() { return kind == Kind::Step || runs_only_operators(); }

  // Notes the autograd nodes that this call has made, and returns whether there are any. Needs a
  // Locked.
  bool note_nodes() const {
    FusedNodes::add({first_node_, is_patient()}, at::sequence_number::peek());
    return first_node_ != at::sequence_number::peek();
  }

  const Kind kind;
  Path path;
  bool is_refused = false;  // One of its rows was wrong.

 private:
  bool is_patient() const { return kind == Kind::Function || kind == Kind::Rows; }

  void finish(bool has_failed) {
    if (has_failed && is_refused) Tape::get().drop_writes(this);
    Tape::get().finish(this, note_nodes());
  }

  std::optional<bool> runs_only_operators_ = kind == Kind::Rows;
  std::array<py::handle, 3> made_with_;
  Call* const outer_ = std::exchange(current, this);
  const void* const node_ = torch::autograd::get_current_node().get();
  const uint64_t first_node_ = at::sequence_number::peek();
};

// The graph is eager's own, and so are the order of its sums, its hooks and what it saves. Only the
// operators that its nodes call are recorded.
class BackwardPass {
 public:
  using Node = torch::autograd::Node;

  // `run` starts the engine, whose threads take on this one's dispatch keys. The pass goes from
  // `roots` to no node whose topological number is below `lowest`.
  template <class Run>
  static py::object make(std::vector<Node*> roots, uint64_t lowest, const Run& run) {
    const std::optional<bool> is_patient = patience_of_first_fused(std::move(roots), lowest);
    if (!is_patient && !is_watching()) return py::reinterpret_steal<py::object>(run());
    return watched(is_patient.value_or(false), run, [](bool) {
      Tape::get().finish(nullptr, false);
      if (!torch::autograd::get_current_node()) LateReads::order_before_current_streams();
    });
  }

  // This thread's share of the pass that it is running; null if it runs none.
  static BackwardPass* here() {
    constexpr size_t kMostKept = 16;  // A reentrant checkpoint nests passes.
    static thread_local ska::flat_hash_map<int, BackwardPass> by_task;
    const int task = torch::autograd::get_current_graph_task_id();
    if (task < 0) return nullptr;
    if (by_task.size() >= kMostKept && !by_task.count(task)) by_task.clear();
    return &by_task[task];
  }

  // Whether the node that this thread is running is to be recorded. Needs a Locked.
  static bool is_in_fused_node() {
    const auto node = torch::autograd::get_current_node();
    BackwardPass* const pass = node && FusedNodes::span_of(*node) ? here() : nullptr;
    return pass && pass->has_one_stream();
  }

  Path path;

 private:
  // Nothing if the pass has no node of a fused call. Such a node is mostly near the roots.
  static std::optional<bool> patience_of_first_fused(std::vector<Node*> found, uint64_t lowest) {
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

  // The engine orders two streams as a node returns, when its work may not have been launched.
  bool has_one_stream() {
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

  std::optional<bool> has_one_stream_;
};

}  // namespace add2::fuse
