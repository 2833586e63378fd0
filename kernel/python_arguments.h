// From Python objects to tensors and scalars, for METH_FASTCALL functions.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ScalarOps.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>

namespace add2::python {

// Null for a subclass too: it may define __torch_function__.
inline const at::Tensor* as_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ? &THPVariable_Unpack(object) : nullptr;
}

inline std::optional<at::Scalar> as_scalar(PyObject* object) {
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow ? std::nullopt : std::optional<at::Scalar>(value);
  }
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (!PyComplex_Check(object)) return std::nullopt;
  return c10::complex<double>(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
}

// A number becomes the kind of 0-dim tensor that takes no part in type promotion, kept in `holder`.
inline const at::Tensor* as_tensor_or_number(PyObject* object, at::Tensor& holder) {
  if (const at::Tensor* tensor = as_tensor(object)) return tensor;
  const auto number = as_scalar(object);
  return number ? &(holder = at::native::wrapped_scalar_tensor(*number)) : nullptr;
}

// A list or tuple of plain tensors; false if it is anything else. A tuple keeps them alive while
// the GIL is released, because counting a reference to each Tensor costs as much as all its checks
// do.
class TensorSequence {
 public:
  explicit TensorSequence(PyObject* object) {
    if (!PyList_Check(object) && !PyTuple_Check(object)) return;
    owner_ = py::reinterpret_borrow<py::object>(object).cast<py::tuple>();
    for (const py::handle item : py::reinterpret_borrow<py::tuple>(owner_)) {
      const at::Tensor* tensor = as_tensor(item.ptr());
      if (!tensor) return;
      borrowed_.push_back(Borrow::createBorrow(*tensor));
    }
    is_valid_ = true;
  }
  TensorSequence(const TensorSequence&) = delete;
  ~TensorSequence() {
    for (at::Tensor& tensor : borrowed_) Borrow::destroyBorrow(tensor);
  }

  explicit operator bool() const { return is_valid_; }
  at::TensorList operator*() const { return borrowed_; }

 private:
  using Borrow = c10::MaybeOwnedTraits<at::Tensor>;

  py::object owner_;
  c10::SmallVector<at::Tensor, 8> borrowed_;
  bool is_valid_ = false;
};

inline bool in_torch_function_mode() { return at::impl::torch_function_mode_enabled(); }

// Other Python threads may run during all but tiny CPU calls, where that would cost a tenth more.
class WithoutGil {
 public:
  template <class... Tensors>
  explicit WithoutGil(const Tensors&... operands)
      : saved_((is_tiny(operands) && ...) ? nullptr : PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (saved_) PyEval_RestoreThread(saved_);
  }

 private:
  static bool is_tiny(const at::Tensor& tensor) {
    return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
           tensor.numel() <= 256;
  }

  PyThreadState* saved_;
};

// Checks the number of arguments, and turns C++ exceptions and warnings into Python's.
template <PyObject* (*Function)(PyObject* const*), int Arguments>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == Arguments, "expected ", Arguments, " arguments, got ", count);
  return Function(args);
  END_HANDLE_TH_ERRORS
}

template <PyObject* (*Function)(PyObject* const*), int Arguments>
PyMethodDef method(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(guarded<Function, Arguments>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

}  // namespace add2::python
