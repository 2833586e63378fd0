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
bool is_observed_by_others();

// Which of autograd's nodes were made in fused calls. A mistake here only changes what is fused.
class FusedNodes {
 public:
  struct Span {
    uint64_t first;
    bool is_patient;  // Whether its call waits for the CPU's kernels.
  };

  // These need a Locked.
  static void add(Span span, uint64_t end);

  // Null unless the node was made in a fused call.
  static const Span* span_of(const torch::autograd::Node& node);

  static inline std::atomic<bool> exist{false};

 private:
  static std::map<uint64_t, Span>& spans();
};

// Waits for the kernels that a call has requested, all at once.
void await_kernels(bool is_patient);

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

  static py::object make(Kind kind, PyObject* function, PyObject* args, PyObject* keywords);

  // Runs a function as if it were called from outside any fused call, as an optimizer's closure is.
  static py::object leave(const py::function& function);

  explicit Call(Kind kind);
  Call(const Call&) = delete;
  ~Call() { current = outer_; }

  // The call whose own code is running: not a backward pass that it has started.
  static Call* here();

  // If so, the recorder hears of every read, and any write may wait. Most calls never ask.
  bool runs_only_operators();

  bool may_defer_lists() { return kind == Kind::Step || runs_only_operators(); }

  // Notes the autograd nodes that this call has made, and returns whether there are any. Needs a
  // Locked.
  bool note_nodes() const;

  const Kind kind;
  Path path;
  bool is_refused = false;  // One of its rows was wrong.

 private:
  bool is_patient() const { return kind == Kind::Function || kind == Kind::Rows; }

  void finish(bool has_failed);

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
  static BackwardPass* here();

  // Whether the node that this thread is running is to be recorded. Needs a Locked.
  static bool is_in_fused_node();

  Path path;

 private:
  // Nothing if the pass has no node of a fused call. Such a node is mostly near the roots.
  static std::optional<bool> patience_of_first_fused(std::vector<Node*> found, uint64_t lowest);

  // The engine orders two streams as a node returns, when its work may not have been launched.
  bool has_one_stream();

  std::optional<bool> has_one_stream_;
};

}  // namespace add2::fuse
