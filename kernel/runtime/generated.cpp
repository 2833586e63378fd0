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
  // An expression's operands are cast on their way to one loop, which spares it compilations.
  const cuda::Key key =
      kind_ == Kind::Program ? cuda::key_of(plan) : cuda::Key{cpu::loop_dtype(plan), {}};
  std::unique_lock lock(table_.mutex);
  if (const Entry known = cpu_entries_[key]) return known;
  lock.unlock();  // The compiler takes Python's lock, which another caller may hold.

  std::string source = c10::str("#define ADD2_COMMON ", name_of(key.common), "\n", table_.source,
                                "\n#define ADD2_SIGNATURE ADD2_COMMON");
  for (int k = 0; kind_ == Kind::Program && k < plan.operands; ++k)
    source += c10::str(", ", name_of(key.stored[k]));
  const auto entry = reinterpret_cast<Entry>(
      compile<uintptr_t>("for_cpu", source + "\n#include \"add2/cpu/entry.h\"\n"));
  lock.lock();
  return cpu_entries_[key] = entry;
}

}  // namespace add2
