// The list operators, for plain tensors and numbers. Anything else gets NotImplemented.
#include "../operators/lists.h"

#include "../registry.h"
#include "arguments.h"

namespace add2::python {
namespace {

template <bool Lerp>
PyObject* update_list(PyObject* const* args) {
  const TensorSequence tensors(args[0]), others(args[1]);
  const auto number = as_scalar(args[2]);
  const Tensor* weight = Lerp ? as_tensor(args[2]) : nullptr;
  if (!tensors || !others || (!number && !weight) || is_watched()) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  {
    const py::gil_scoped_release unlocked;
    const auto profiled = profile(Lerp ? "foreach_lerp_" : "foreach_add_", {});
    weight ? foreach_lerp_by_tensor_(*tensors, *others, *weight)
           : (Lerp ? foreach_lerp_ : foreach_add_)(*tensors, *others, *number);
  }
  Py_RETURN_NONE;
}

const OnImport lists(+[](py::module_& module) {
  def<update_list<false>, 3>(module, "foreach_add_");
  def<update_list<true>, 3>(module, "foreach_lerp_");
});

}  // namespace
}  // namespace add2::python
