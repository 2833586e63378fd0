// The Python module. Its hot functions take positional arguments through METH_FASTCALL and call
// the operators directly. For anything but plain tensors and numbers they return NotImplemented,
// and the Python package takes over.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "add.h"
#include "arrays.h"
#include "foreach.h"
#include "naive.h"
#include "operators/add_squares.h"
#include "operators/gated_add.h"
#include "operators/sigmoid.h"
#include "python_arguments.h"
#include "shortcut.h"
#include "user_operator.h"

namespace add2::python {
namespace {

// Shows a scope in the profiler. RECORD_FUNCTION builds a large object even when none is running.
template <class... Inputs>
std::unique_ptr<at::RecordFunction> profile(const char* name, const Inputs&... inputs) {
  if (C10_LIKELY(!at::hasCallbacks())) return nullptr;
  auto record = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
  const std::vector<c10::IValue> values{c10::IValue(inputs)...};
  if (record->isActive()) record->before(std::string("add2::") + name, &values);
  return record;
}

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
    const auto profiled = profile("add", *input, *other);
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
    const auto profiled = profile("add_", *input, *other);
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
    const auto profiled = profile("torch_launch_add2", *c, *a, *b);
    add2::torch_launch_add2(*c, *a, *b, n->toLong());
  }
  Py_RETURN_NONE;
}

// The inputs of an Operator, then `out` or None.
template <class Def, size_t... I>
PyObject* call_operator(PyObject* const* args, std::index_sequence<I...>) {
  const at::Tensor* inputs[] = {as_tensor(args[I])...};
  PyObject* const target = args[sizeof...(I)];
  const at::Tensor* out = as_tensor(target);
  if ((!inputs[I] || ...) || (!out && target != Py_None) || in_torch_function_mode()) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  at::Tensor result;
  {
    const WithoutGil unlocked(*inputs[I]...);
    const auto profiled = profile(Def::kName, *inputs[I]...);
    if (out) {
      Operator<Def>::call_out(*inputs[I]..., *out);
    } else {
      result = Operator<Def>::call(*inputs[I]...);
    }
  }
  return out ? Py_NewRef(target) : THPVariable_Wrap(std::move(result));
}

template <class Def>
PyObject* call_operator(PyObject* const* args) {
  return call_operator<Def>(args, std::make_index_sequence<Def::Op::kInputs>{});
}

PyObject* foreach_add_(PyObject* const* args) {
  const TensorSequence tensors(args[0]), others(args[1]);
  const auto alpha = as_scalar(args[2]);
  if (!tensors || !others || !alpha || in_torch_function_mode()) Py_RETURN_NOTIMPLEMENTED;
  {
    const py::gil_scoped_release unlocked;
    const auto profiled = profile("foreach_add_");
    add2::foreach_add_(*tensors, *others, *alpha);
  }
  Py_RETURN_NONE;
}

PyObject* foreach_lerp_(PyObject* const* args) {
  const TensorSequence tensors(args[0]), ends(args[1]);
  const auto number = as_scalar(args[2]);
  const at::Tensor* weight = as_tensor(args[2]);
  if (!tensors || !ends || (!number && !weight) || in_torch_function_mode())
    Py_RETURN_NOTIMPLEMENTED;
  {
    const py::gil_scoped_release unlocked;
    const auto profiled = profile("foreach_lerp_");
    weight ? foreach_lerp_by_tensor_(*tensors, *ends, *weight)
           : add2::foreach_lerp_(*tensors, *ends, *number);
  }
  Py_RETURN_NONE;
}

// The address of a UserOperator, and a tuple of inputs.
PyObject* call_user_operator(PyObject* const* args) {
  auto& user_operator = *static_cast<UserOperator*>(PyLong_AsVoidPtr(args[0]));
  const TensorSequence sequence(args[1]);
  const at::TensorList inputs = *sequence;
  const auto is_ready = [](const at::Tensor& input) { return may_run_kernel(input); };
  if (!sequence || inputs.size() != user_operator.arity() || in_torch_function_mode() ||
      !std::all_of(inputs.begin(), inputs.end(), is_ready)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  at::Tensor result;
  {
    const WithoutGil unlocked(inputs.front(), inputs.back());
    const auto profiled = profile("elementwise");
    result = user_operator.call(inputs);
  }
  return THPVariable_Wrap(std::move(result));
}

// Returns the namespace in torch.ops. add2.jit may load a second build beside the installed one.
template <class... Defs>
const char* define_operators(PyObject* module) {
  static PyMethodDef hot_functions[] = {
      method<add, 4>("add"),
      method<add_, 3>("add_"),
      method<torch_launch_add2, 4>("torch_launch_add2"),
      method<foreach_add_, 3>("foreach_add_"),
      method<foreach_lerp_, 3>("foreach_lerp_"),
      method<call_user_operator, 2>("call_user_operator"),
      method<call_operator<Defs>, Defs::Op::kInputs + 1>(Defs::kName)...,
      {},
  };
  if (PyModule_AddFunctions(module, hot_functions) < 0) throw py::error_already_set();

  static const char* const name = [] {
    const bool is_second = c10::Dispatcher::singleton().findSchema({"add2::add", ""}).has_value();
    const char* name = is_second ? "add2_jit" : "add2";
    auto& library =
        *new torch::Library(torch::Library::DEF, name, std::nullopt, __FILE__, __LINE__);
    define_add(library);
    define_foreach(library);
    (Operator<Defs>::define_in(library), ...);
    return name;
  }();
  return name;
}

}  // namespace
}  // namespace add2::python

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace add2;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  module.attr("namespace") =
      python::define_operators<SigmoidOperator, SigmoidBackwardOperator, AddSquaresOperator,
                               GatedAddOperator>(module.ptr());

  module.attr("Shortcut") = py::reinterpret_steal<py::object>(python::Shortcut::new_type());
  module.def("set_override",
             [](bool cuda, bool on) { return set_override(cuda ? at::kCUDA : at::kCPU, on); });
  module.def("add_arrays", add_arrays, WithoutGil());
  module.def("cpu_isa",
             [] { return std::array{"baseline", "AVX2", "AVX-512"}[int(cpu_context().isa)]; });
#ifdef ADD2_WITH_CUDA
  module.attr("cuda_architectures") = cuda::architectures();
  // For the benchmarks, and as unchecked as the tutorials' binding is.
  module.def("_naive_add", [](const Tensor& c, const Tensor& a, const Tensor& b) {
    launch_naive_add(c.data_ptr<float>(), a.data_ptr<float>(), b.data_ptr<float>(), c.numel(),
                     c10::cuda::getCurrentCUDAStream());
  });
#else
  module.attr("cuda_architectures") = py::none();
#endif

  py::class_<UserOperator>(module, "UserOperator", py::module_local())
      .def(py::init<std::string, std::vector<std::string>, UserOperator::Compile,
                    UserOperator::TracedBackward>())
      .def_property_readonly("address",
                             [](UserOperator& self) { return reinterpret_cast<uintptr_t>(&self); })
      .def(
          "run",
          [](UserOperator& self, const Tensors& operands, const Tensors& outputs) {
            self.run(operands, outputs);
          },
          WithoutGil());
}
