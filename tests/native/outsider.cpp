// A plain pybind extension, as the tutorials write them: it works on raw pointers, and torch's
// dispatcher never hears of it. See tests/outsiders.py.
#include <dlfcn.h>
#include <torch/csrc/utils/pybind.h>

namespace {

size_t bytes_of(const at::Tensor& x) {
  int64_t span = 1;
  for (int64_t d = 0; d < x.dim(); ++d) span += (x.size(d) - 1) * x.stride(d);
  return x.numel() ? span * x.element_size() : 0;
}

// A copy stands for a kernel, so that no CUDA toolkit is needed.
void copy(void* to, const void* from, const at::Tensor& like) {
  if (like.is_cpu()) return void(memcpy(to, from, bytes_of(like)));
  const auto cuda_memcpy =
      reinterpret_cast<int (*)(void*, const void*, size_t, int)>(dlsym(RTLD_DEFAULT, "cudaMemcpy"));
  TORCH_CHECK(cuda_memcpy(to, from, bytes_of(like), /*cudaMemcpyDefault=*/4) == 0);
}

at::Tensor read_from(const void* address, const at::Tensor& x) {
  const at::Tensor result = x.new_empty_strided(x.sizes(), x.strides());
  copy(result.data_ptr(), address, x);
  return result;
}

// This byte makes an ordinary number of every dtype.
void write_to(void* address, const at::Tensor& x) {
  copy(address, std::vector<char>(bytes_of(x), 0x3C).data(), x);
}

}  // namespace

PYBIND11_MODULE(outsider, module) {
  module.def("read", [](const at::Tensor& x) { return read_from(x.const_data_ptr(), x); });
  module.def("write", [](const at::Tensor& x) { write_to(x.data_ptr(), x); });
  // These two call an operator between taking an address and using it.
  module.def("clone_then_write", [](const at::Tensor& x) {
    void* const address = x.data_ptr();
    const at::Tensor before = x.clone();
    write_to(address, x);
    return before;
  });
  module.def("fill_then_read", [](const at::Tensor& x) {
    const void* const address = x.const_data_ptr();
    x.fill_(3);
    return read_from(address, x);
  });
}
