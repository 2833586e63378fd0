#include "builtins.h"

namespace add2::fuse {
namespace {

// It stands for each of Python's calling conventions: a callee ignores what it does not expect.
using CFunction = PyObject* (*)(PyObject*, void*, void*, void*);

struct Watched {
  PyMethodDef definition;
  CFunction original;
  Effect effect;
};

constexpr size_t kCapacity = 64;
Watched watched_builtins[kCapacity];
size_t watched_count = 0;

template <class To, class From>
To converted(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

bool matters(Effect effect) {
  switch (effect) {
    case Effect::Exports:
    case Effect::SetsStream: return true;
    case Effect::UsesGraph: return is_watching() || !Tape::is_idle();
    case Effect::RunsBackward: return is_watching() || FusedNodes::exist;
    default: return is_watching();
  }
}

void after_setting_stream() {
  const Locked locked;
  if (LateReads::note_setting_thread()) Tape::get().compute_saved();
  LateReads::order_before_current_streams();
}

void flush_before(Effect effect, PyObject* self, PyObject* args, PyObject* keywords) {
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

// The grad_fn of each tensor in one of the arguments, or null where an item has none.
std::vector<torch::autograd::Node*> nodes_in(PyObject* args, Py_ssize_t position) {
  std::vector<torch::autograd::Node*> nodes;
  if (PyTuple_GET_SIZE(args) <= position || !PyTuple_Check(PyTuple_GET_ITEM(args, position)))
    return nodes;
  for (const py::handle x : py::reinterpret_borrow<py::tuple>(PyTuple_GET_ITEM(args, position)))
    nodes.push_back(THPVariable_Check(x.ptr()) ? THPVariable_Unpack(x.ptr()).grad_fn().get()
                                               : nullptr);
  return nodes;
}

// Its arguments are (tensors, gradients, keep_graph, create_graph, inputs, ...).
template <class Run>
PyObject* run_backward(PyObject* args, const Run& run) {
  std::optional<uint64_t> lowest;
  for (const torch::autograd::Node* const input : nodes_in(args, 4))
    lowest = std::min(lowest.value_or(UINT64_MAX), input ? input->topological_nr() : 0);
  std::vector<torch::autograd::Node*> roots = nodes_in(args, 0);
  roots.erase(std::remove(roots.begin(), roots.end(), nullptr), roots.end());
  return BackwardPass::make(std::move(roots), lowest.value_or(0), run).release().ptr();
}

PyObject* call_watched(const Watched& watched, PyObject* self, void* a, void* b, void* c) {
  const auto run = [&] { return watched.original(self, a, b, c); };
  const Effect effect = watched.effect;
  if (!matters(effect)) return run();
  HANDLE_TH_ERRORS
  if (effect == Effect::RunsBackward) return run_backward(static_cast<PyObject*>(a), run);
  flush_before(effect, self, static_cast<PyObject*>(a), static_cast<PyObject*>(b));
  // Its own operators are not deferred: a replay, for one, writes its random seed with `fill_`.
  auto result = py::reinterpret_steal<py::object>((Watching(false), run()));
  if (result && effect == Effect::SetsStream && !torch::autograd::get_current_node())
    after_setting_stream();
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

template <size_t... I>
std::array<CFunction, kCapacity> entries(std::index_sequence<I...>) {
  return {[](PyObject* self, void* a, void* b, void* c) {
    return call_watched(watched_builtins[I], self, a, b, c);
  }...};
}

}  // namespace

void note_export(const Tensor& tensor) {
  const Locked locked;
  if (!tensor.has_storage()) return;
  Tape::get().flush_for({&tensor}, {&tensor});
  Unguardable::add(*tensor.storage().unsafeGetStorageImpl());
}

void watch_builtin(py::handle builtin, Effect effect) {
  static const auto kEntries = entries(std::make_index_sequence<kCapacity>{});
  PyObject* object = builtin.ptr();
  if (PyInstanceMethod_Check(object)) object = PyInstanceMethod_GET_FUNCTION(object);
  const bool is_method = Py_IS_TYPE(object, &PyMethodDescr_Type);
  TORCH_CHECK_TYPE(is_method || PyCFunction_Check(object), "add2: not a built-in function");
  PyMethodDef*& definition = is_method ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                                       : reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
  const auto is_it = [&](const Watched& x) { return &x.definition == definition; };
  if (std::any_of(watched_builtins, watched_builtins + watched_count, is_it)) return;
  TORCH_CHECK(watched_count < kCapacity, "add2: too many built-in functions");
  Watched& watched = watched_builtins[watched_count] = {
      *definition, converted<CFunction>(definition->ml_meth), effect};
  watched.definition.ml_meth = converted<PyCFunction>(kEntries[watched_count++]);
  definition = &watched.definition;
}

}  // namespace add2::fuse
