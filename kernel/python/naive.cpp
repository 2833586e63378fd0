// The tutorials' kernel for the benchmarks, as unchecked as the tutorials' binding is.
#ifdef ADD2_WITH_CUDA
#include "../registry.h"
#include "arguments.h"

void launch_naive_add(float* c, const float* a, const float* b, int64_t n, CUstream_st* stream);

namespace add2::python {

const OnImport naive(+[](py::module_& module) {
  module.def("_naive_add", [](const Tensor& c, const Tensor& a, const Tensor& b) {
    launch_naive_add(c.data_ptr<float>(), a.data_ptr<float>(), b.data_ptr<float>(), c.numel(),
                     c10::cuda::getCurrentCUDAStream());
  });
});

}  // namespace add2::python
#endif
