// A callable that tries a C function first, and then the Python function that it stands for.
// Entering a Python function is a fifth of a small call, but torch.compile can trace nothing else.
#pragma once

#include <Python.h>
#include <structmember.h>

#include <cstddef>

namespace add2::python {

// Stands for `function(input, other, *, alpha=1[, out=None])`.
struct Shortcut {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *attributes, *weak_references;
  PyObject *fast, *function;  // `fast` takes all by position, and may return NotImplemented.
  Py_ssize_t arity;

  static PyObject* call(PyObject* object, PyObject* const* args, size_t flags, PyObject* keywords) {
    static PyObject* const one = PyLong_FromLong(1);
    static PyObject* const alpha = PyUnicode_InternFromString("alpha");
    static PyObject* const out = PyUnicode_InternFromString("out");
    const Shortcut& self = *reinterpret_cast<Shortcut*>(object);
    if (PyVectorcall_NARGS(flags) == 2) {
      PyObject* positional[] = {args[0], args[1], one, Py_None};
      bool understood = true;
      for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
        PyObject* const keyword = PyTuple_GET_ITEM(keywords, i);
        positional[keyword == alpha ? 2 : 3] = args[2 + i];
        understood &= keyword == alpha || (keyword == out && self.arity == 4);
      }
      if (understood) {
        PyObject* result = PyObject_Vectorcall(self.fast, positional, self.arity, nullptr);
        if (result != Py_NotImplemented) return result;
        Py_DECREF(result);
      }
    }
    return PyObject_Vectorcall(self.function, args, flags, keywords);
  }

  // Shortcut(fast, function, has_out).
  static PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
    PyObject *fast, *function;
    int has_out;
    if (!PyArg_ParseTuple(args, "OOp", &fast, &function, &has_out)) return nullptr;
    auto* self = reinterpret_cast<Shortcut*>(type->tp_alloc(type, 0));
    if (!self) return nullptr;
    self->vectorcall = call;
    self->fast = Py_NewRef(fast), self->function = Py_NewRef(function);
    self->arity = 3 + has_out;
    // Like a module's own functions it is never freed, so needs no cleanup.
    return Py_NewRef(self);
  }

  static PyObject* new_type() {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, vectorcall), READONLY},
        {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, attributes), READONLY},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Shortcut, weak_references), READONLY},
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
        {Py_tp_new, reinterpret_cast<void*>(create)},
        {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
        {Py_tp_members, members},
        {Py_tp_getset, properties},
        {Py_tp_methods, methods},
        {},
    };
    static PyType_Spec spec{"add2._C.Shortcut", sizeof(Shortcut), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL, slots};
    return PyType_FromSpec(&spec);
  }
};

}  // namespace add2::python
