// For the torch.compile back end, which asks this of every weight before each replay.
#include "../registry.h"
#include "arguments.h"

namespace add2::python {
namespace {

// Each tensor's address, sizes and strides, as a key. With an alignment, only the remainder counts.
py::bytes placement(const py::list& tensors, uint64_t alignment) {
  std::vector<int64_t> words;
  for (const py::handle item : tensors) {
    const Tensor& tensor = tensor_argument("placement", "tensors", item.ptr());
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    words.push_back(alignment ? address % alignment : address);
    words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
    words.insert(words.end(), tensor.strides().begin(), tensor.strides().end());
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

const OnImport placements(+[](py::module_& module) { module.def("placement", placement); });

}  // namespace
}  // namespace add2::python
