// Asks Python for the kernels that were not built ahead of time. The compilers and the cache on
// disk are there, in add2/_runtime/.
#include "generated.h"

#include <torch/csrc/utils/pybind.h>

#include "../registry.h"
#include "add2/cpu/walk.h"

#ifdef ADD2_WITH_CUDA
#include "add2/cuda/driver.h"
#endif

namespace add2 {
namespace {

py::handle compilers;  // A function that returns the module. It is kept for ever.

template <class Result, class... Parameters>
Result compile(const char* function, const Parameters&... parameters) {
  const py::gil_scoped_acquire locked;
  try {
    return compilers().attr(function)(parameters...).template cast<Result>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    throw NoKernel(py::str(error.value()).cast<std::string>());
  }
}

const OnImport runtime(+[](py::module_& module) {
  module.def("set_compilers", [](py::object function) {
    compilers = function.release();
#ifdef ADD2_WITH_CUDA
    cuda::compiler = [](const std::string& source, const std::string& name, int architecture) {
      return compile<std::string>("for_cuda", source, name, architecture);
    };
#endif
  });
});

}  // namespace

void Generated::launch(const Plan& plan, const void* op, [[maybe_unused]] at::Device device) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) return cuda::Driver(table_, plan, op, CurrentStream(device)).run(plan);
#endif
  cpu::Loop loop;
  cpu_entry(plan)(loop, plan.dtype, cpu_context().isa);
  cpu::walk(plan, loop, op, cpu_context());
}

Generated::Entry Generated::cpu_entry(const Plan& plan) {
  const DType dtype = cpu::loop_dtype(plan);
  std::unique_lock lock(table_.mutex);
  if (const Entry known = cpu_entries_[dtype]) return known;
  lock.unlock();  // The compiler takes Python's lock, which another caller may hold.
  const std::string source =
      c10::str("#define ADD2_COMMON ", name_of(dtype), "\n", table_.source,
               "\n#define ADD2_SIGNATURE ADD2_COMMON\n#include \"add2/cpu/entry.h\"\n");
  const auto entry = reinterpret_cast<Entry>(compile<uintptr_t>("for_cpu", source));
  lock.lock();
  return cpu_entries_[dtype] = entry;
}

}  // namespace add2
