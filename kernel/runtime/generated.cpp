// Asks Python for the kernels that were not built ahead of time. The compilers and the cache on
// disk are there, in add2/_runtime/.
#include "generated.h"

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
    if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_OSError)) throw;
    throw NoKernel(py::str(error.value()).cast<std::string>());
  }
}

const OnImport runtime(+[](py::module_& module) {
  module.def("set_compilers", [](py::object function) {
    compilers = function.release();
#ifdef ADD2_WITH_CUDA
    cuda::compiler = [](const std::string& source, const std::string& name, int architecture) {
      return compile<std::pair<std::string, std::string>>("for_cuda", source, name, architecture);
    };
#endif
  });
});

}  // namespace

py::object Recipe::start(py::handle done) const {
  const py::object start = compilers().attr("start");
  return name.empty() ? start(done, "for_cpu", source)
                      : start(done, "for_cuda", source, name, architecture);
}

void Generated::launch(const Plan& plan, const void* op, [[maybe_unused]] at::Device device,
                       [[maybe_unused]] cuda::Limits limits) {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda())
    return cuda::Driver(table_, plan, op, CurrentStream(device), limits).run(plan);
#endif
  cpu::Loop loop;
  cpu_entry(plan)(loop, plan.dtype, cpu_context().isa);
  cpu::walk(plan, loop, op, cpu_context());
}

cuda::Routes Generated::routes_for(const Plan& plan, at::Device device, cuda::Limits limits) {
  return device.is_cuda() ? cuda::DryRun(table_, plan, limits).routes
                          : cuda::routes(cuda::Route::Flat);
}

Recipe Generated::recipe(const Plan& plan, [[maybe_unused]] at::Device device,
                         [[maybe_unused]] cuda::Route route) const {
#ifdef ADD2_WITH_CUDA
  if (device.is_cuda()) {
    const auto [source, name] = cuda::spell(table_, cuda::key_of(plan), route, plan.operands);
    return {source, name, cuda::architecture_of(device.index())};
  }
#endif
  const cuda::Key key = cpu_key(plan);
  std::string source = c10::str("#define ADD2_COMMON ", name_of(key.common), "\n", table_.source,
                                "\n#define ADD2_SIGNATURE ADD2_COMMON");
  for (int k = 0; kind_ == Kind::Program && k < plan.operands; ++k)
    source += c10::str(", ", name_of(key.stored[k]));
  return {source + "\n#include \"add2/cpu/entry.h\"\n"};
}

// An expression's operands are cast on their way to one loop, which spares it compilations.
cuda::Key Generated::cpu_key(const Plan& plan) const {
  return kind_ == Kind::Program ? cuda::key_of(plan) : cuda::Key{cpu::loop_dtype(plan), {}};
}

Generated::Entry Generated::cpu_entry(const Plan& plan) {
  const cuda::Key key = cpu_key(plan);
  std::unique_lock lock(table_.mutex);
  if (const Entry known = cpu_entries_[key]) return known;
  lock.unlock();  // The compiler takes Python's lock, which another caller may hold.
  const auto address =
      compile<uintptr_t>("for_cpu", recipe(plan, at::kCPU, cuda::Route::Flat).source);
  lock.lock();
  return cpu_entries_[key] = reinterpret_cast<Entry>(address);
}

}  // namespace add2
