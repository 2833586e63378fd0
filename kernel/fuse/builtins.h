// The few functions of torch's that go round its dispatcher: they hand out an address, order
// streams, or start the backward pass. The recorder must hear of those too.
//
// A torch function mode would hear of most, but it costs each call of any function two
// microseconds, and turns off fast paths that have other bits. So these are given another C
// function. Their Python objects stay what they are, for all who know them by identity.
#pragma once

#include "call.h"

namespace add2::fuse {

class Builtins {
 public:
  enum class Effect { ExposesSelf, Unknown, RunsBackward };

  static void watch(py::handle builtin, Effect effect) {
    static const auto kEntries = entries(std::make_index_sequence<kCapacity>{});
    PyObject* object = builtin.ptr();
    if (PyInstanceMethod_Check(object)) object = PyInstanceMethod_GET_FUNCTION(object);
    const bool is_method = Py_IS_TYPE(object, &PyMethodDescr_Type);
    TORCH_CHECK_TYPE(is_method || PyCFunction_Check(object), "add2: not a built-in function");
    TORCH_CHECK(count_ < kCapacity, "add2: too many built-in functions");
    PyMethodDef*& definition = is_method ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                                         : reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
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

  static constexpr size_t kCapacity = 40;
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
    const bool runs_backward = watched.effect == Effect::RunsBackward;
    if (runs_backward ? !FusedNodes::exist && !is_watching() : Tape::is_idle()) return run();
    HANDLE_TH_ERRORS
    if (runs_backward)
      return BackwardPass::make(roots_in(static_cast<PyObject*>(a)), run).release().ptr();
    if (watched.effect == Effect::ExposesSelf) {
      const Tensor& tensor = THPVariable_Unpack(self);
      if (PromisedTensor::of(tensor) || is_plain(tensor))
        Locked(), Tape::get().make_way({&tensor}, {&tensor});
    } else if (is_watching()) {
      Locked(), Tape::get().keep_all();
    }
    return run();
    END_HANDLE_TH_ERRORS
  }

  // The first of run_backward's arguments holds the tensors that it starts from.
  static std::vector<torch::autograd::Node*> roots_in(PyObject* args) {
    std::vector<torch::autograd::Node*> roots;
    if (PyTuple_GET_SIZE(args) == 0 || !PyTuple_Check(PyTuple_GET_ITEM(args, 0))) return roots;
    for (const py::handle root : py::reinterpret_borrow<py::tuple>(PyTuple_GET_ITEM(args, 0))) {
      if (!THPVariable_Check(root.ptr())) continue;
      if (const auto& node = THPVariable_Unpack(root.ptr()).grad_fn()) roots.push_back(node.get());
    }
    return roots;
  }
};

}  // namespace add2::fuse
