// The scopes in which operators are recorded: a call of a fused function, and a backward pass
// through the graph that one has made. The function runs at every call, so nothing can go stale.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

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
  // These need a Locked.
  static void add(uint64_t first, uint64_t end) {
    if (spans().size() > (1 << 16)) spans().clear();
    if (first != end) spans()[end] = first, exist = true;
  }

  static bool contain(const torch::autograd::Node& node) {
    const auto span = spans().upper_bound(node.sequence_nr());
    return span != spans().end() && span->second <= node.sequence_nr();
  }

  static inline std::atomic<bool> exist{false};

 private:
  static std::map<uint64_t, uint64_t>& spans() {
    static auto& by_end = *new std::map<uint64_t, uint64_t>;
    return by_end;
  }
};

// Waits for the kernels that a call has ordered, all at once.
inline void await_kernels(bool is_patient) {
  Workshop& workshop = Tape::get().executor.workshop;
  if (const Locked locked; !workshop.has_new_orders()) return;
  const py::gil_scoped_acquire with_python;
  const py::list futures = (Locked(), workshop.awaited(is_patient));
  if (futures.empty()) return;
  py::module_::import("concurrent.futures").attr("wait")(futures);
  const Locked locked;
  workshop.tend(/*has_waited=*/true);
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
    Rows,   // Of foreach, for a function that runs only torch's operators. A wrong call is an error
            // at once, and then no write is made.
  };

  static inline thread_local Call* current = nullptr;

  // Tells from (function, args, kwargs) that a call can run nothing but torch's operators.
  static inline py::handle is_pure;

  static py::object make(Kind kind, PyObject* function, PyObject* args, PyObject* keywords) {
    const auto body = [&] { return PyObject_Call(function, args, keywords); };
    const bool is_nested = is_watching() && here();
    if ((is_nested && kind != Kind::Rows) || is_observed_by_others()) {
      auto result = py::reinterpret_steal<py::object>(body());
      return result ? result : throw py::error_already_set();
    }
    Call call(kind);
    // A mode or a hook would run Python between two operators.
    if (python::in_torch_function_mode() || at::SavedTensorDefaultHooks::get_hooks()) {
      call.runs_only_operators_ = false;
    } else if (kind == Kind::Function) {
      call.runs_only_operators_.reset();
      call.made_with_ = {function, args, keywords};
    }
    return watched(kind != Kind::Model, body, [&](bool has_failed) { call.finish(has_failed); });
  }

  explicit Call(Kind kind) : kind(kind) {
    if (kind != Kind::Rows || Tape::is_idle()) return;
    const Locked locked;
    Tape::get().make_way({}, {});  // Earlier writes are not the rows' to drop.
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

  // Returns whether it has made any. Needs a Locked.
  bool note_nodes() const {
    FusedNodes::add(first_node_, at::sequence_number::peek());
    return first_node_ != at::sequence_number::peek();
  }

  const Kind kind;
  bool is_refused = false;  // One of its rows was wrong.

 private:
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
  // `run` starts the engine, whose threads take on this one's dispatch keys.
  template <class Run>
  static py::object make(const std::vector<torch::autograd::Node*>& roots, const Run& run) {
    const BackwardPass pass(roots);
    if (!pass.has_fused_node_ && !is_watching()) return py::reinterpret_steal<py::object>(run());
    return watched(/*is_patient=*/true, run, [](bool) {
      Tape::get().finish(nullptr, false);
      if (!torch::autograd::get_current_node()) LateReads::order_before_current_streams();
    });
  }

  // Whether the node that this thread is running is to be recorded. Needs a Locked.
  static bool is_in_fused_node() {
    const auto node = torch::autograd::get_current_node();
    return node && with_several_streams_ == 0 && FusedNodes::contain(*node);
  }

 private:
  explicit BackwardPass(std::vector<torch::autograd::Node*> pending) {
    const Locked locked;
    if (Call::current) Call::current->note_nodes();
    ska::flat_hash_set<const void*> seen;
    std::map<at::DeviceIndex, c10::Stream> streams;
    while (!pending.empty()) {
      torch::autograd::Node* const node = pending.back();
      pending.pop_back();
      has_fused_node_ = has_fused_node_ || FusedNodes::contain(*node);
      if (const auto stream = node->stream())
        has_several_streams_ |=
            streams.emplace(stream->device_index(), *stream).first->second != *stream;
      for (const torch::autograd::Edge& edge : node->next_edges()) {
        if (edge.function && seen.insert(edge.function.get()).second)
          pending.push_back(edge.function.get());
      }
    }
    with_several_streams_ += has_several_streams_;
  }

  ~BackwardPass() { with_several_streams_ -= has_several_streams_; }

  // The engine orders two streams as a node returns, when its work may not have been launched.
  static inline std::atomic<int> with_several_streams_{0};

  bool has_fused_node_ = false, has_several_streams_ = false;
};

}  // namespace add2::fuse
