// An Operation as a Python callable: `f(*inputs, **scalars, out=None)`.
//
// It takes plain tensors and numbers. Anything else goes to the Python function that it stands for,
// or without one, gets NotImplemented. Entering a Python function would be a fifth of a small call,
// but torch.compile can trace nothing else.
#pragma once

#include <Python.h>
#include <structmember.h>

#include "add2/torch/operation.h"
#include "arguments.h"

namespace add2::python {

// Like a module's own functions it is never freed, so needs no cleanup.
struct Function {
  static constexpr size_t kMaxScalars = 4;

  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *attributes, *weak_references;
  const Operation* operation;
  bool in_place;
  PyObject* fallback;
  PyObject* keywords[kMaxScalars];  // Interned.

  static py::object of(const Operation& operation, bool in_place = false) {
    TORCH_INTERNAL_ASSERT(operation.schema.scalars.size() <= kMaxScalars);
    auto* self = reinterpret_cast<Function*>(type()->tp_alloc(type(), 0));
    if (!self) throw py::error_already_set();
    self->vectorcall = call;
    self->operation = &operation;
    self->in_place = in_place;
    for (size_t i = 0; i < operation.schema.scalars.size(); ++i) {
      self->keywords[i] = PyUnicode_InternFromString(operation.schema.scalars[i].name);
    }
    return py::reinterpret_borrow<py::object>(&self->ob_base);
  }

  static py::object with_fallback(py::handle function, py::object fallback) {
    TORCH_CHECK_TYPE(Py_TYPE(function.ptr()) == type(), "not one of add2's operators");
    const auto& bare = *reinterpret_cast<Function*>(function.ptr());
    py::object made = of(*bare.operation, bare.in_place);
    reinterpret_cast<Function*>(made.ptr())->fallback = fallback.release().ptr();
    return made;
  }

 private:
  static PyObject* call(PyObject* object, PyObject* const* args, size_t flags, PyObject* names) {
    const Function& self = *reinterpret_cast<Function*>(object);
    PyObject* const result = self.call_if_plain(args, PyVectorcall_NARGS(flags), names);
    if (result != Py_NotImplemented) return result;
    return self.fallback ? PyObject_Vectorcall(self.fallback, args, flags, names)
                         : Py_NewRef(result);
  }

  // NotImplemented comes without a reference.
  PyObject* call_if_plain(PyObject* const* args, size_t count, PyObject* names) const {
    HANDLE_TH_ERRORS
    static PyObject* const out_keyword = PyUnicode_InternFromString("out");
    const Operation::Schema& schema = operation->schema;
    if (count != schema.inputs.size() || is_watched()) return Py_NotImplemented;

    c10::SmallVector<at::Scalar, kMaxScalars> scalars;
    for (const Operation::Keyword& keyword : schema.scalars) scalars.emplace_back(keyword.fallback);
    PyObject* out = nullptr;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
      PyObject *const name = PyTuple_GET_ITEM(names, i), *const value = args[count + i];
      if (name == out_keyword && !in_place && schema.has_out_form) {
        if (value != Py_None && !as_tensor(out = value)) return Py_NotImplemented;
        continue;
      }
      const size_t which = std::find(keywords, keywords + scalars.size(), name) - keywords;
      const auto scalar = as_scalar(value);
      if (which == scalars.size() || !scalar) return Py_NotImplemented;
      scalars[which] = *scalar;
    }

    c10::SmallVector<Argument, 8> inputs;
    c10::SmallVector<NumberTensor, 8> numbers;
    bool are_tiny = true;
    for (size_t i = 0; i < count; ++i) {
      const Tensor* input = as_tensor(args[i]);
      if (!input) {
        const auto number = as_scalar(args[i]);
        if (!number || !schema.takes_numbers || (in_place && i == 0)) return Py_NotImplemented;
        input = &*numbers.emplace_back(*number);
      }
      inputs.push_back({schema.inputs[i].c_str(), *input});
      are_tiny &= is_tiny(*input);
    }

    Outputs outputs;
    {
      const WithoutGil unlocked(are_tiny);
      const auto profiled = profile(operation->name(in_place), inputs);
      if (in_place) {
        operation->call_in_place({inputs, scalars});
      } else if (out) {
        operation->call_out({inputs, scalars}, *as_tensor(out));
      } else {
        outputs = operation->call({inputs, scalars});
      }
    }
    if (outputs.empty()) return Py_NewRef(out ? out : args[0]);
    if (outputs.size() == 1) return THPVariable_Wrap(std::move(outputs[0]));
    return py::cast(Tensors(outputs.begin(), outputs.end())).release().ptr();
    END_HANDLE_TH_ERRORS
  }

  static PyTypeObject* type() {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Function, vectorcall), READONLY},
        {"__dictoffset__", T_PYSSIZET, offsetof(Function, attributes), READONLY},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Function, weak_references), READONLY},
        {},
    };
    // torch.compile, inspect and pydoc then take it for the built-in function that it amounts to.
    static PyGetSetDef properties[] = {
        {"__class__", [](PyObject*, void*) { return Py_NewRef(&PyCFunction_Type); }},
        {"__dict__", PyObject_GenericGetDict},
        {},
    };
    // Pickled and copied by name, as a function is.
    static PyMethodDef methods[] = {
        {"__reduce__",
         [](PyObject* self, PyObject*) { return PyObject_GetAttrString(self, "__name__"); },
         METH_NOARGS},
        {},
    };
    static PyType_Slot slots[] = {
        {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
        {Py_tp_members, members},
        {Py_tp_getset, properties},
        {Py_tp_methods, methods},
        {},
    };
    static PyType_Spec spec{
        "add2._C.Function", sizeof(Function), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyObject* const made = PyType_FromSpec(&spec);
    return reinterpret_cast<PyTypeObject*>(made);
  }
};

}  // namespace add2::python
