// From Python objects to tensors and scalars, for functions that cannot afford pybind11.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ScalarOps.h>
#include <ATen/record_function.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "add2/torch/scalars.h"

namespace add2::python {

// Null for a subclass too: it may define __torch_function__.
inline const at::Tensor* as_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ? &THPVariable_Unpack(object) : nullptr;
}

inline const at::Tensor& tensor_argument(const char* op, const char* name, PyObject* object) {
  TORCH_CHECK_TYPE(THPVariable_Check(object), "add2.", op, ": `", name, "` must be a Tensor, not ",
                   Py_TYPE(object)->tp_name);
  return THPVariable_Unpack(object);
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

// A Python number as the kind of 0-dim tensor that torch makes of it. Allocating one would cost as
// much as the rest of a call, so one of a float that nobody has kept is used again. Needs the GIL.
class NumberTensor {
 public:
  explicit NumberTensor(const at::Scalar& number) {
    if (number.isFloatingPoint() && !spare().empty()) {
      tensor_ = std::move(spare().back());
      spare().pop_back();
      *tensor_->mutable_data_ptr<double>() = number.toDouble();
    } else {
      const c10::InferenceMode so_that_autograd_may_save_it(false);
      tensor_ = std::make_unique<at::Tensor>(at::native::wrapped_scalar_tensor(number));
    }
  }
  NumberTensor(NumberTensor&&) = default;
  ~NumberTensor() {
    if (tensor_ && tensor_->scalar_type() == at::kDouble && tensor_->use_count() == 1 &&
        tensor_->storage().use_count() == 1) {
      spare().push_back(std::move(tensor_));
    }
  }

  const at::Tensor& operator*() const { return *tensor_; }

 private:
  static std::vector<std::unique_ptr<at::Tensor>>& spare() {
    static auto& all = *new std::vector<std::unique_ptr<at::Tensor>>;
    return all;
  }

  std::unique_ptr<at::Tensor> tensor_;
};

// A list or tuple of plain tensors; false if it is anything else. A tuple keeps them alive while
// the GIL is released, because counting a reference to each Tensor costs as much as all its checks
// do.
class TensorSequence {
 public:
  explicit TensorSequence(PyObject* object) {
    if (!PyList_Check(object) && !PyTuple_Check(object)) return;
    owner_ = py::reinterpret_borrow<py::object>(object).cast<py::tuple>();
    borrowed_.reserve(py::len(owner_));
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

// Whether a call must go by way of torch.ops, for a mode or add2.fuse to hear of it.
inline bool is_watched() {
  return in_torch_function_mode() || c10::impl::tls_is_dispatch_key_included(kRecorderKey);
}

inline bool is_tiny(const at::Tensor& tensor) {
  return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
         tensor.numel() <= 256;
}

// Other Python threads may run during all but tiny CPU calls, where that would cost a tenth more.
class WithoutGil {
 public:
  explicit WithoutGil(bool is_tiny) : saved_(is_tiny ? nullptr : PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (saved_) PyEval_RestoreThread(saved_);
  }

 private:
  PyThreadState* saved_;
};

// Shows a scope in the profiler. RECORD_FUNCTION builds a large object even when none is running.
inline std::unique_ptr<at::RecordFunction> profile(const char* name,
                                                   c10::ArrayRef<Argument> inputs) {
  if (C10_LIKELY(!at::hasCallbacks())) return nullptr;
  auto record = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
  std::vector<c10::IValue> values;
  for (const Argument& input : inputs) values.emplace_back(input.tensor);
  if (record->isActive()) record->before(std::string("add2::") + name, &values);
  return record;
}

// Checks the number of arguments, and turns C++ exceptions and warnings into Python's.
template <PyObject* (*Function)(PyObject* const*), int Arguments>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == Arguments, "expected ", Arguments, " arguments, got ", count);
  return Function(args);
  END_HANDLE_TH_ERRORS
}

// Adds a function of positional arguments to the module.
template <PyObject* (*Function)(PyObject* const*), int Arguments>
void def(py::module_& module, const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(guarded<Function, Arguments>);
  static PyMethodDef methods[] = {{name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods) < 0) throw py::error_already_set();
}

}  // namespace add2::python
