// The few functions of torch's that matter to deferred work without asking for a tensor's memory:
// they order streams, run CUDA graphs, export a tensor or start the backward pass.
//
// A torch function mode would hear of most, but it costs each call of any function two
// microseconds, and turns off fast paths that have other bits. So these are given another C
// function. Their Python objects stay what they are, for all who know them by identity.
#pragma once

#include "../defer/scope.h"

namespace add2::fuse {

class Builtins {
 public:
  enum class Effect {
    TakesAddress,  // A guard would hear of it too, but the host would then wait for the GPU.
    Exports,
    OrdersWork,  // Work that was recorded before must be launched before.
    SetsStream,
    UsesGraph,
    RunsBackward,
  };

  // From here on another library may read and write the tensor's memory at any time.
  static void note_export(const Tensor& tensor) {
    const Locked locked;
    if (!tensor.has_storage()) return;
    Tape::get().flush_for({&tensor}, {&tensor});
    Unguardable::add(*tensor.storage().unsafeGetStorageImpl());
  }

  static void watch(py::handle builtin, Effect effect) {
    static const auto kEntries = entries(std::make_index_sequence<kCapacity>{});
    PyObject* object = builtin.ptr();
    if (PyInstanceMethod_Check(object)) object = PyInstanceMethod_GET_FUNCTION(object);
    const bool is_method = Py_IS_TYPE(object, &PyMethodDescr_Type);
    TORCH_CHECK_TYPE(is_method || PyCFunction_Check(object), "add2: not a built-in function");
    PyMethodDef*& definition = is_method ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                                         : reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
    const auto is_it = [&](const Watched& x) { return &x.definition == definition; };
    if (std::any_of(watched_, watched_ + count_, is_it)) return;
    TORCH_CHECK(count_ < kCapacity, "add2: too many built-in functions");
    Watched& watched =
        watched_[count_] = {*definition, converted<Function>(definition->ml_meth), effect};
    watched.definition.ml_meth = converted<PyCFunction>(kEntries[count_++]);
    definition = &watched.definition;
  }

 private:
  // It stands for each of Python's calling conventions: a callee ignores what it does not expect.
  using Function = PyObject* (*)(PyObject*, void*, void*, void*);

  struct Watched {
    PyMethodDef definition;
    Function original;
    Effect effect;
  };

  static constexpr size_t kCapacity = 64;
  static inline Watched watched_[kCapacity];
  static inline size_t count_ = 0;

  template <class To, class From>
  static To converted(From function) {
    return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
  }

  template <size_t... I>
  static std::array<Function, kCapacity> entries(std::index_sequence<I...>) {
    return {[](PyObject* self, void* a, void* b, void* c) {
      return call(watched_[I], self, a, b, c);
    }...};
  }

  static PyObject* call(const Watched& watched, PyObject* self, void* a, void* b, void* c) {
    const auto run = [&] { return watched.original(self, a, b, c); };
    const Effect effect = watched.effect;
    if (!matters(effect)) return run();
    HANDLE_TH_ERRORS
    if (effect == Effect::RunsBackward) return run_backward(static_cast<PyObject*>(a), run);
    prepare(effect, self, static_cast<PyObject*>(a), static_cast<PyObject*>(b));
    // Its own operators are not deferred: a replay, for one, writes its random seed with `fill_`.
    auto result = py::reinterpret_steal<py::object>((Watching(false), run()));
    if (result && effect == Effect::SetsStream && !torch::autograd::get_current_node())
      after_setting_stream();
    return result.release().ptr();
    END_HANDLE_TH_ERRORS
  }

  static bool matters(Effect effect) {
    switch (effect) {
      case Effect::Exports:
      case Effect::SetsStream: return true;
      case Effect::UsesGraph: return is_watching() || !Tape::is_idle();
      case Effect::RunsBackward: return is_watching() || FusedNodes::exist;
      default: return is_watching();
    }
  }

  static void after_setting_stream() {
    const Locked locked;
    if (LateReads::note_setting_thread()) Tape::get().compute_saved();
    LateReads::order_before_current_streams();
  }

  static void prepare(Effect effect, PyObject* self, PyObject* args, PyObject* keywords) {
    const Locked locked;
    if (effect == Effect::TakesAddress) {
      const Tensor& tensor = THPVariable_Unpack(self);
      Tape::get().flush_for({&tensor}, {&tensor});
    } else if (effect == Effect::Exports) {
      PyObject* const data = PyTuple_GET_SIZE(args) > 0 ? PyTuple_GET_ITEM(args, 0)
                             : keywords                 ? PyDict_GetItemString(keywords, "data")
                                                        : nullptr;
      if (data && THPVariable_Check(data)) note_export(THPVariable_Unpack(data));
    } else if (effect == Effect::UsesGraph) {
      Tape::get().flush_for_graph();
    } else if (is_watching()) {
      Tape::get().materialize_all();
    }
  }

  // Its arguments are (tensors, gradients, keep_graph, create_graph, inputs, ...).
  template <class Run>
  static PyObject* run_backward(PyObject* args, const Run& run) {
    std::optional<uint64_t> lowest;
    for (const torch::autograd::Node* const input : nodes_in(args, 4))
      lowest = std::min(lowest.value_or(UINT64_MAX), input ? input->topological_nr() : 0);
    std::vector<torch::autograd::Node*> roots = nodes_in(args, 0);
    roots.erase(std::remove(roots.begin(), roots.end(), nullptr), roots.end());
    return BackwardPass::make(std::move(roots), lowest.value_or(0), run).release().ptr();
  }

  // The grad_fn of each tensor in one of the arguments, or null where an item has none.
  static std::vector<torch::autograd::Node*> nodes_in(PyObject* args, Py_ssize_t position) {
    std::vector<torch::autograd::Node*> nodes;
    if (PyTuple_GET_SIZE(args) <= position || !PyTuple_Check(PyTuple_GET_ITEM(args, position)))
      return nodes;
    for (const py::handle x : py::reinterpret_borrow<py::tuple>(PyTuple_GET_ITEM(args, position)))
      nodes.push_back(THPVariable_Check(x.ptr()) ? THPVariable_Unpack(x.ptr()).grad_fn().get()
                                                 : nullptr);
    return nodes;
  }
};

}  // namespace add2::fuse
