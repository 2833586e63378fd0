// A torch function mode that puts pointwise calls on a tape, and runs the tape before any other
// call could tell. The user's function runs at every call, so nothing about it can go stale.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>

#include "tape.h"

namespace add2::fuse {

// What a torch function may do, whatever its arguments. See add2/_fuse/roles.py.
enum class Role { Unknown, Writes, Reads, Query, ShapeQuery, Pointwise, Structural };

class Recorder;

// The recorder whose function this thread is running, except while one of its calls is handled.
inline thread_local Recorder* in_users_code = nullptr;

inline auto leave_users_code() {
  return c10::make_scope_exit(
      [before = std::exchange(in_users_code, nullptr)] { in_users_code = before; });
}

class Recorder {
 public:
  // Past this many calls a program is split, so that compiling takes time in proportion to its
  // length.
  static constexpr size_t kMaxSteps = 64;

  static inline py::handle planner, stop;  // add2._fuse, and the exception that ends a rehearsal.

  // `log`, if any, is a list that gets the schedules and the functions that were left to torch.
  Recorder(py::handle log, bool rehearses) : log_(log), rehearses_(rehearses) {}

  // Whether a function that is called now can be recorded. Only torch.device's mode may be active.
  static bool can_start() {
    for (int64_t i = 0; i < at::impl::PythonTorchFunctionTLS::stack_len(); ++i) {
      PyObject* mode = at::impl::PythonTorchFunctionTLS::get_stack_at(i)->ptr(getPyInterpreter());
      if (std::string_view(Py_TYPE(mode)->tp_name) != "DeviceContext") return false;
    }
    return !is_observed() && !at::impl::torch_function_all_disabled();
  }

  // `self` is this recorder in Python.
  py::object call(py::handle self, py::handle function, py::handle args, py::handle keywords) {
    at::impl::PythonTorchFunctionTLS::push_onto_stack(
        std::make_shared<c10::SafePyObject>(self.inc_ref().ptr(), getPyInterpreter()));
    const auto watch = at::addThreadLocalCallback(at::RecordFunctionCallback(before_any_operator));
    Recorder* const outer = std::exchange(in_users_code, this);
    auto result = py::reinterpret_steal<py::object>(
        PyObject_Call(function.ptr(), args.ptr(), keywords.ptr()));
    in_users_code = outer;
    at::removeCallback(watch);
    std::optional<py::error_already_set> error;
    if (!result) error.emplace();
    at::impl::PythonTorchFunctionTLS::pop_stack();
    if (!rehearses_) run_tape();  // After an error too: eager would have made the writes before it.
    if (error) throw *error;
    if (!finished_.empty()) {
      call_.read(function.ptr(), py::make_tuple(result).ptr(), nullptr, false);
      note_later_uses();
    }
    return result;
  }

  py::object handle(py::handle function, py::handle args, PyObject* keywords) {
    const auto resume = leave_users_code();
    const auto run = [&] {
      auto result =
          py::reinterpret_steal<py::object>(PyObject_Call(function.ptr(), args.ptr(), keywords));
      return result ? result : throw py::error_already_set();
    };
    const auto [identity, role] = role_of(function.ptr(), args.ptr());
    asked_for_shapes |= role == Role::ShapeQuery;
    if (role == Role::Query || role == Role::ShapeQuery) return run();
    call_.read(identity, args.ptr(), keywords, role == Role::Pointwise);
    if (call_.tensors.empty() && call_.is_whole) return run();

    Held<Step> step =
        role >= Role::Pointwise && may_record() ? step_for(function, args, keywords) : Held<Step>();
    const Step* known = step.value;
    const bool writes = known ? known->kind == Step::Kind::Write
                              : role == Role::Writes || has_target(keywords) ||
                                    (role >= Role::Pointwise && writes_by_name(function));
    if (known && (!writes || may_write(*known))) return record(std::move(step), run);

    if (rehearses_) PyErr_SetNone(stop.ptr()), throw py::error_already_set();
    const bool only_reads = role != Role::Unknown && !writes && call_.is_whole;
    only_reads && !tape_->has_writes() && !tape_->has_node() ? tape_->run_for(call_, log_)
                                                             : run_tape();
    note_later_uses();
    if (writes) preserve_saved_inputs();
    if (log_) log_.attr("append")(function);
    return run();
  }

  const Tape& tape() const { return *tape_; }

  bool asked_for_shapes = false, was_bypassed = false;

 private:
  // TorchScript and C++ extensions call operators without a word to the mode. torch's hook for
  // profilers hears of them in time to run the tape.
  static std::unique_ptr<at::ObserverContext> before_any_operator(const at::RecordFunction&) {
    if (Recorder* self = in_users_code) {
      const auto resume = leave_users_code();
      self->make_way();
    }
    return nullptr;
  }

  void make_way() {
    was_bypassed = true;
    if (tape_->is_empty()) return;
    using TorchFunction = at::impl::PythonTorchFunctionTLS;
    const py::gil_scoped_acquire locked;
    const auto restore = c10::make_scope_exit([before = TorchFunction::get_disabled_state()] {
      TorchFunction::set_disabled_state(before);
    });
    TorchFunction::set_disabled_state(at::impl::ALL_DISABLED);
    // That hook cannot end a rehearsal, so the operator is given blank memory to read.
    rehearses_ ? std::exchange(tape_, new_tape())->abandon() : run_tape();
  }

  static std::pair<PyObject*, Role> role_of(PyObject* function, PyObject* args) {
    static auto& known = *new std::unordered_map<PyObject*, Role>;
    // A property's getter is a new object each time. So is its setter, which also takes a value.
    PyObject* identity = function;
    if (std::string_view(Py_TYPE(function)->tp_name) == "method-wrapper") {
      if (PyTuple_GET_SIZE(args) > 1) return {function, Role::Unknown};
      identity = py::handle(function).attr("__self__").ptr();
    }
    auto found = known.find(identity);
    if (found == known.end()) {
      const Role role = Role(planner.attr("role_of")(py::handle(identity)).cast<int>());
      found = known.emplace(Py_NewRef(identity), role).first;
    }
    return *found;
  }

  static bool has_target(PyObject* keywords) {
    if (!keywords) return false;
    PyObject *out = PyDict_GetItemString(keywords, "out"),
             *in_place = PyDict_GetItemString(keywords, "inplace");
    return (out && out != Py_None) || in_place == Py_True;
  }

  static bool writes_by_name(py::handle function) {
    return planner.attr("writes")(function).cast<bool>();
  }

  // Not inside an autograd.Function, a checkpoint or a transform that the function has entered.
  bool may_record() const {
    for (size_t i = 0; call_.is_whole && i < call_.tensors.size(); ++i) {
      if (call_.tensor(i).device() != call_.tensor(0).device()) return false;
    }
    return call_.is_whole && !is_observed() &&
           forward_mode_ == c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
           hook_depth_ == at::SavedTensorDefaultHooks::get_tls_state().stack.size();
  }

  // None if torch is to run the call. So it is if the call is wrong, and the error is then torch's.
  Held<Step> step_for(py::handle function, py::handle args, PyObject* keywords) {
    py::object trial;  // Once there is one, an error is add2's own, and must not be hidden.
    try {
      return known_steps.find(call_.words, [&] {
        trial = planner.attr("try_out")(
            function, args, keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict(),
            !call_.numbers.empty());
        return trial.is_none() ? trial : planner.attr("learn")(trial);
      });
    } catch (const py::error_already_set& error) {
      if (trial || rehearses_ || !error.matches(PyExc_Exception)) throw;
      return {};
    }
  }

  bool may_write(const Step& step) const {
    const Tensor& target = call_.tensor(step.target);
    if (may_overlap_itself(target) || (target.is_inference() && !c10::InferenceMode::is_enabled()))
      return false;
    for (size_t i = 0; i < call_.tensors.size(); ++i) {
      const Tensor& operand = call_.tensor(i);
      if (needs_grad(operand) || (operand.is_alias_of(target) && may_clobber(target, operand)))
        return false;
    }
    return !tape_->has_node() && finished_.empty();
  }

  template <class Run>
  py::object record(Held<Step> step, const Run& run) {
    const Step& known = *step.value;
    // A backward pass reads the tape's inputs, so a tape that has a node has no writes.
    const bool ends_tape = tape_->length() >= kMaxSteps ||
                           tape_->device() != call_.tensor(0).device() ||
                           (known.requires_grad && tape_->has_writes());
    if (ends_tape && !tape_->is_empty()) {
      if (rehearses_) PyErr_SetNone(stop.ptr()), throw py::error_already_set();
      run_tape();
    }
    note_later_uses();
    if (known.kind == Step::Kind::View) {
      asked_for_shapes = true;
      py::object views = run();
      tape_->record(std::move(step), call_);
      for (const py::handle view :
           PyTuple_Check(views.ptr()) ? py::tuple(views) : py::tuple(py::make_tuple(views))) {
        tape_->add_view(THPVariable_Unpack(view.ptr()));
      }
      return views;
    }
    tape_->record(std::move(step), call_);
    if (known.kind == Step::Kind::New)
      return py::reinterpret_steal<py::object>(THPVariable_Wrap(tape_->add_promise(known)));
    if (!rehearses_) bump_version(call_.tensor(known.target));
    return py::reinterpret_borrow<py::object>(known.returns_target ? call_.tensors[known.target]
                                                                   : Py_None);
  }

  std::unique_ptr<Tape> new_tape() const { return std::make_unique<Tape>(planner, hook_depth_); }

  void run_tape() {
    if (tape_->is_empty()) return;
    const std::unique_ptr<Tape> full = std::exchange(tape_, new_tape());
    if (Tape::Finished finished = full->finish(log_); finished.node)
      finished_.push_back(std::move(finished));
  }

  // By the call at hand, which may itself have ended the last tape.
  void note_later_uses() const {
    for (const auto& [node, reused] : finished_) {
      bool& apart = static_cast<FusedBackward&>(*node).keeps_uses_apart;
      apart |= was_bypassed;  // There is no telling what such an operator used.
      for (size_t i = 0; i < call_.tensors.size(); ++i) {
        const auto is_same = [&](const Tensor& input) { return input.is_same(call_.tensor(i)); };
        apart |= std::any_of(reused.begin(), reused.end(), is_same);
      }
    }
  }

  void preserve_saved_inputs() const {
    for (const Tape::Finished& finished : finished_) {
      for (size_t i = 0; i < call_.tensors.size(); ++i) {
        if (is_plain(call_.tensor(i)))
          static_cast<FusedBackward&>(*finished.node).preserve(call_.tensor(i));
      }
    }
  }

  py::handle log_;
  bool rehearses_;
  bool forward_mode_ = c10::AutogradState::get_tls_state().get_fw_grad_mode();
  size_t hook_depth_ = at::SavedTensorDefaultHooks::get_tls_state().stack.size();
  Signature call_;
  std::unique_ptr<Tape> tape_ = new_tape();
  std::vector<Tape::Finished> finished_;
};

}  // namespace add2::fuse
