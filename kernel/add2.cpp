// The Python module, and add. With add2_kernel.cu this is a whole extension:
//
//   load(name="add2", extra_include_paths=["include"], sources=["kernel/add2.cpp",
//   "kernel/add2_kernel.cu"])
//
// The files in the folders beside it register themselves when they are linked in.
#if !defined(ADD2_CPU_ONLY) && !defined(ADD2_WITH_CUDA)
#define ADD2_WITH_CUDA
#endif

#include <ATen/core/dispatch/Dispatcher.h>

#include "add.h"
#include "add2/cpu/launch.h"
#include "python/function.h"
#include "registry.h"

namespace add2 {

template void cpu::walk(const Plan&, const Loop&, const void*, const Context&);
template void cpu::launch(const Plan&, const Add&, const Context&);

namespace {

// The entry that the tutorials' scripts call: the first n elements of c become a + b.
void torch_launch_add2(const Tensor& c, const Tensor& a, const Tensor& b, c10::SymInt n) {
  constexpr const char* kOp = "torch_launch_add2";
  const Argument operands[] = {{"c", c}, {"a", a}, {"b", b}};
  ADD2_CHECK(n >= 0, kOp, "`n` must not be negative, but is ", n);
  for (const Argument& operand : operands) {
    const Tensor& tensor = operand.tensor;
    check_same_device(kOp, operands[0], operand);
    ADD2_CHECK(tensor.scalar_type() == c.scalar_type(), kOp, "`", operand.name, "` has dtype ",
               tensor.scalar_type(), " but `c` has dtype ", c.scalar_type());
    ADD2_CHECK(tensor.layout() == at::kStrided && tensor.is_contiguous(), kOp, "`", operand.name,
               "` must be contiguous");
    ADD2_CHECK(n <= tensor.sym_numel(), kOp, "`n` is ", n, " but `", operand.name, "` has only ",
               tensor.sym_numel(), " elements");
  }
  check_no_grad_needed(kOp, "c", needs_grad(c, a, b));

  if (!may_run_kernel(c, a, b)) {
    const auto head = [&](const Tensor& t) { return t.view(-1).narrow_symint(0, 0, n); };
    head(c).copy_(head(a).add(head(b)));
    return;
  }

  const int64_t count = n.expect_int();
  check_writable(kOp, operands[0]);
  for (const Argument& operand : operands) {
    check_memory(kOp, operand);
    const Range written(c, count), read(operand.tensor, count);
    ADD2_CHECK(read.begin == written.begin || !read.meets(written), kOp, "`", operand.name,
               "` overlaps `c` without being the same memory");
  }
  bump_version(c);
  if (count == 0) return;
  launch(Plan::dense(*engine_dtype(c.scalar_type()), count, c.mutable_data_ptr(),
                     a.const_data_ptr(), b.const_data_ptr()),
         Add{{}, Scalar(1)}, c.device());
}

PyObject* torch_launch_add2_from_python(PyObject* const* args) {
  const Tensor &c = python::tensor_argument("torch_launch_add2", "c", args[0]),
               &a = python::tensor_argument("torch_launch_add2", "a", args[1]),
               &b = python::tensor_argument("torch_launch_add2", "b", args[2]);
  TORCH_CHECK_TYPE(PyIndex_Check(args[3]) && !PyBool_Check(args[3]),
                   "add2.torch_launch_add2: `n` must be an int, not ", Py_TYPE(args[3])->tp_name);
  const int64_t n = py::cast<int64_t>(args[3]);
  {
    const python::WithoutGil unlocked(python::is_tiny(c));
    const auto profiled = python::profile("torch_launch_add2", {{"c", c}, {"a", a}, {"b", b}});
    torch_launch_add2(c, a, b, n);
  }
  Py_RETURN_NONE;
}

Tensor add_number(const Tensor& input, const at::Scalar& other, const at::Scalar& alpha) {
  if (other.isSymbolic() || !may_run_kernel(input)) return at::add(input, other, alpha);
  return Operator<AddOperator>::call(input, at::native::wrapped_scalar_tensor(other), alpha);
}

const Tensor& add_number_(const Tensor& input, const at::Scalar& other, const at::Scalar& alpha) {
  if (other.isSymbolic() || !may_run_kernel(input)) return input.add_(other, alpha), input;
  return Operator<AddOperator>::call_in_place(input, at::native::wrapped_scalar_tensor(other),
                                              alpha);
}

const Registered<AddOperator> add;

const OnImport more_forms(+[](torch::Library& library) {
  define(library, "add.Scalar(Tensor input, Scalar other, *, Scalar alpha=1) -> Tensor",
         add_number);
  define(library, "add_.Scalar(Tensor(a!) input, Scalar other, *, Scalar alpha=1) -> Tensor(a!)",
         add_number_);
  define(library, "torch_launch_add2(Tensor(a!) c, Tensor a, Tensor b, SymInt n) -> ()",
         torch_launch_add2);
});

// Returns the namespace in torch.ops. Other builds may have been loaded before this one.
std::string define_operators() {
  std::string name = "add2";
  while (c10::Dispatcher::singleton().findSchema({name + "::add", ""})) name += "_jit";
  auto& library = *new torch::Library(torch::Library::DEF, name, std::nullopt, __FILE__, __LINE__);
  for (const auto define : registry().definitions) define(library);
  return name;
}

}  // namespace
}  // namespace add2

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace add2;

  static const std::string name = define_operators();
  module.attr("namespace") = name;

  python::def<torch_launch_add2_from_python, 4>(module, "torch_launch_add2");
  py::dict operators;
  for (const Operation* operation : registry().operations) {
    operators[operation->name()] = python::Function::of(*operation);
    if (operation->schema.has_in_place_form) {
      operators[operation->name(true)] = python::Function::of(*operation, /*in_place=*/true);
    }
  }
  module.attr("operators") = operators;
  module.def("with_fallback", python::Function::with_fallback);
  for (const auto bind : registry().bindings) bind(module);

  module.def("cpu_isa",
             [] { return std::array{"baseline", "AVX2", "AVX-512"}[int(cpu_context().isa)]; });
#ifdef ADD2_WITH_CUDA
  module.attr("cuda_architectures") = cuda::architectures();
#else
  module.attr("cuda_architectures") = py::none();
#endif
}
