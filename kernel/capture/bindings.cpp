// add2.fuse's entries, for add2/_fuse/.
#include "../registry.h"
#include "batches.h"
#include "builtins.h"
#include "recorder.h"

namespace add2::fuse {
namespace {

// (function, args, kwargs). It is every call's way in, so it does without pybind11.
template <Call::Kind kind>
PyObject* call(PyObject* const* args) {
  TORCH_CHECK_TYPE(PyTuple_Check(args[1]) && PyDict_Check(args[2]), "expected a tuple and a dict");
  return Call::make(kind, args[0], args[1], args[2]).release().ptr();
}

// Each call of a module asks this.
PyObject* is_recording(PyObject* const*) { return PyBool_FromLong(is_watching() && Call::here()); }

template <class Class>
py::class_<Class> local(py::handle scope, const char* name) {
  return py::class_<Class>(scope, name, py::module_local());
}

void bind_log(py::module_& module) {
  py::enum_<Log::Left::Reason>(module, "Reason", py::module_local())
      .value("NO_RULE", Log::Left::Reason::NoRule)
      .value("DECLINED", Log::Left::Reason::Declined)
      .value("ALONE", Log::Left::Reason::Alone)
      .value("OVERLAPPING", Log::Left::Reason::Overlapping);
  local<Log::Left>(module, "Left")
      .def_readonly("name", &Log::Left::name)
      .def_readonly("reason", &Log::Left::reason);
  local<Log::Kernel>(module, "Kernel")
      .def_property_readonly("source",
                             [](const Log::Kernel& self) { return self.program->source(); })
      .def_property_readonly(
          "is_rejected",
          [](const Log::Kernel& self) {
            return Locked(),
                   self.program->on(self.device).routes_where(Verdict::State::Differs) != 0;
          })
      .def_readonly("has_run", &Log::Kernel::has_run)
      .def_readonly("operators", &Log::Kernel::operators)
      .def_readonly("line", &Log::Kernel::line)
      .def_readonly("inputs", &Log::Kernel::inputs)
      .def_readonly("outputs", &Log::Kernel::outputs)
      .def_readonly("bytes", &Log::Kernel::bytes)
      .def_readonly("eager_bytes", &Log::Kernel::eager_bytes);
  local<Log>(module, "Log")
      .def_readonly("kernels", &Log::kernels)
      .def_readonly("left", &Log::left)
      .def_readonly("schedules", &Log::schedules)
      .def_readonly("bytes", &Log::bytes)
      .def_readonly("eager_bytes", &Log::eager_bytes);
  module.def("fuse_log", [](py::function work) {
    Log written;
    const auto logging = scoped(log, &written);
    work();
    return written;
  });
}

void bind_totals(py::module_& module) {
  local<Totals>(module, "Totals")
      .def_readonly("operators", &Totals::operators)
      .def_readonly("kernels", &Totals::kernels)
      .def_readonly("fallbacks", &Totals::fallbacks)
      .def_readonly("eager_bytes", &Totals::eager_bytes)
      .def_readonly("bytes", &Totals::bytes)
      .def_readonly("sampled_calls", &Totals::sampled_calls)
      .def_readonly("host_bound_calls", &Totals::host_bound_calls);
  module.def("fuse_totals", [](bool resets) -> Totals {
    const Locked locked;
    return resets ? std::exchange(totals, {}) : totals;
  });
  module.def("fuse_left_calls", left_calls);
  module.def("passed_comparisons", [](bool resets) {
    return resets ? passed_comparisons.exchange(0) : passed_comparisons.load();
  });
}

const OnImport bindings(+[](py::module_& module) {
  python::def<call<Call::Kind::Function>, 3>(module, "fuse_function");
  python::def<call<Call::Kind::Model>, 3>(module, "fuse_model");
  python::def<call<Call::Kind::Step>, 3>(module, "fuse_step");
  python::def<call<Call::Kind::Rows>, 3>(module, "fuse_rows");
  python::def<is_recording, 0>(module, "fuse_is_recording");
  module.def("fuse_install", [](py::object is_pure, std::vector<std::string> folders) {
    library_folders = std::move(folders);
    install_recorder();
    Call::is_pure = is_pure.release();
  });
  py::enum_<Effect>(module, "Effect", py::module_local())
      .value("TAKES_ADDRESS", Effect::TakesAddress)
      .value("EXPORTS", Effect::Exports)
      .value("ORDERS_WORK", Effect::OrdersWork)
      .value("SETS_STREAM", Effect::SetsStream)
      .value("USES_GRAPH", Effect::UsesGraph)
      .value("RUNS_BACKWARD", Effect::RunsBackward);
  module.def("fuse_watch", watch_builtin);
  module.def("fuse_note_export", note_export);
  local<Batches>(module, "Batches")
      .def(py::init([](const py::list& lists, size_t length, py::handle call, bool by_shape) {
        return torch::wrap_pybind_function(
            [&] { return new Batches(lists, length, call, by_shape); })();
      }))
      .def_readonly("rest", &Batches::rest)
      .def("run", py::overload_cast<py::list>(&Batches::run, py::const_));
  py::list names;
  for (const Rule& rule : rules()) {
    if (rule.functor) names.append(rule.name);
  }
  module.attr("fuse_operators") = names;
  module.def("fuse_leave", torch::wrap_pybind_function(Call::leave));
  module.def("fuse_compilations", [] { return Locked(), KernelCache::get().changes(); });
  module.def("fuse_plans_made", [] { return Locked(), Tape::get().executor.plans_made; });
  bind_log(module);
  bind_totals(module);

  // For the tests. Every kernel is then compiled and checked anew.
  module.def("fuse_rig", [](bool plays_gpu) {
    cpu_plays_gpu = plays_gpu;
    Locked(), Tape::get().executor.forget(), forget_verdicts();
  });
});

}  // namespace

}  // namespace add2::fuse
