// The switch of add2.enable(), and its counts.
#include <ATen/detail/CUDAHooksInterface.h>

#include "../python/arguments.h"
#include "../registry.h"
#include "rule.h"

namespace add2::enable {
namespace {

// Puts the named rules in the dispatcher's table for a kind of device, and takes the others out.
void install(bool cuda, const std::set<std::string>& names, bool verify) {
  // Never destroyed: at exit the dispatcher may be gone first.
  static auto* const libraries = new std::optional<torch::Library>[2];
  libraries[cuda].reset();
  settings.verifies[cuda] = verify;
  if (cuda) settings.is_on_gpus = !names.empty();
  if (names.empty()) return;
#ifndef ADD2_WITH_CUDA
  if (cuda) return at::detail::getCUDAHooks().hasCUDA() ? warn_without_kernels() : void();
#endif
  // Replacing a kernel is the whole point, so the dispatcher's warning about it is dropped.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto key = cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  libraries[cuda].emplace(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (Rule* rule : table()) {
    if (!names.count(rule->name)) continue;
    for (const Form& form : rule->forms) {
      if (cuda || form.is_for_cpus)
        libraries[cuda]->impl(form.name.c_str(), form.kernel(*rule, cuda));
    }
  }
}

py::dict forms() {
  py::dict all;
  for (const Rule* rule : table()) {
    py::list names;
    for (const Form& form : rule->forms) names.append(form.name);
    all[rule->name] = names;
  }
  return all;
}

py::dict counts(bool reset) {
  const auto read = [&](std::atomic<int64_t>& count) {
    return reset ? count.exchange(0) : count.load();
  };
  py::dict all;
  for (Rule* rule : table()) all[rule->name] = py::make_tuple(read(rule->taken), read(rule->left));
  return all;
}

// For the tests. Unless they are to be trusted, the rules are then checked anew.
void rig(int coverage, bool are_trusted) {
  settings.coverage = Coverage(coverage);
  for (Rule* rule : table()) {
    for (Verdict& verdict : rule->verdicts)
      verdict.set(are_trusted ? Verdict::State::Agrees : Verdict::State::Unchecked);
  }
}

const OnImport switches(+[](py::module_& module) {
  module.def("enable_install", install);
  module.def("enable_forms", forms);
  module.def("enable_counts", counts);
  module.def("enable_rig", rig);
});

}  // namespace
}  // namespace add2::enable
