// The Python module. Its hot functions take positional arguments through METH_FASTCALL and call
// the operators directly. For anything but plain tensors and numbers they return NotImplemented,
// and the Python package takes over.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include "add.h"
#include "python_arguments.h"

namespace add2::python {
namespace {

#define ADD2_PROFILE(name, ...) \
  RECORD_FUNCTION("add2::" name, std::vector<c10::IValue>({__VA_ARGS__}))

PyObject* add(PyObject* const* args) {
  at::Tensor numbers[2];
  const at::Tensor* input = as_tensor_or_number(args[0], numbers[0]);
  const at::Tensor* other = as_tensor_or_number(args[1], numbers[1]);
  const auto alpha = as_scalar(args[2]);
  const at::Tensor* out = as_tensor(args[3]);
  if (!input || !other || !alpha || (!out && args[3] != Py_None) || in_torch_function_mode()) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  at::Tensor result;
  {
    const WithoutGil unlocked(*input, *other);
    ADD2_PROFILE("add", *input, *other);
    if (out) {
      add2::add_out(*input, *other, *alpha, *out);
    } else {
      result = add2::add(*input, *other, *alpha);
    }
  }
  return out ? Py_NewRef(args[3]) : THPVariable_Wrap(std::move(result));
}

PyObject* add_(PyObject* const* args) {
  at::Tensor number;
  const at::Tensor* input = as_tensor(args[0]);
  const at::Tensor* other = as_tensor_or_number(args[1], number);
  const auto alpha = as_scalar(args[2]);
  if (!input || !other || !alpha || in_torch_function_mode()) Py_RETURN_NOTIMPLEMENTED;
  {
    const WithoutGil unlocked(*input);
    ADD2_PROFILE("add_", *input, *other);
    add2::add_(*input, *other, *alpha);
  }
  return Py_NewRef(args[0]);
}

PyObject* torch_launch_add2(PyObject* const* args) {
  const at::Tensor *c = as_tensor(args[0]), *a = as_tensor(args[1]), *b = as_tensor(args[2]);
  const auto n = PyLong_CheckExact(args[3]) ? as_scalar(args[3]) : std::nullopt;
  if (!c || !a || !b || !n || in_torch_function_mode()) Py_RETURN_NOTIMPLEMENTED;
  {
    const WithoutGil unlocked(*c);
    ADD2_PROFILE("torch_launch_add2", *c, *a, *b);
    add2::torch_launch_add2(*c, *a, *b, n->toLong());
  }
  Py_RETURN_NONE;
}

// Returns the namespace in torch.ops. add2.jit may load a second build beside the installed one.
const char* define_operators() {
  const bool is_second = c10::Dispatcher::singleton().findSchema({"add2::add", ""}).has_value();
  const char* name = is_second ? "add2_jit" : "add2";
  auto& library = *new torch::Library(torch::Library::DEF, name, std::nullopt, __FILE__, __LINE__);
  define_add(library);
  return name;
}

PyMethodDef hot_functions[] = {
    method<add, 4>("add"),
    method<add_, 3>("add_"),
    method<torch_launch_add2, 4>("torch_launch_add2"),
    {},
};

}  // namespace
}  // namespace add2::python

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace add2;
  if (PyModule_AddFunctions(module.ptr(), python::hot_functions) < 0) throw py::error_already_set();
  static const char* const name = python::define_operators();
  module.attr("namespace") = name;
  module.def("set_override",
             [](bool cuda, bool on) { return set_override(cuda ? at::kCUDA : at::kCPU, on); });
}
