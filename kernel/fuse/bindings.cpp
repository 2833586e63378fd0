// add2.fuse's classes, for add2/_fuse/.
#include "../operators/list_call.h"
#include "../registry.h"
#include "recorder.h"

namespace add2::fuse {
namespace {

py::object record(py::handle function, py::handle args, py::handle keywords, py::handle log) {
  if (!Recorder::can_start()) return function(*args, **keywords);
  const py::object self = py::cast(new Recorder(log.is_none() ? py::handle() : log, false),
                                   py::return_value_policy::take_ownership);
  return self.cast<Recorder&>().call(self, function, args, keywords);
}

// Records a call and runs nothing. Returns its result, its schedule, its numbers, whether it asked
// for a shape, and the memory of each of `watched(result)`.
py::object rehearse(py::handle function, py::handle args, py::handle keywords, py::handle watched) {
  if (!Recorder::can_start()) return py::none();
  const py::object self = py::cast(new Recorder({}, true), py::return_value_policy::take_ownership);
  Recorder& recorder = self.cast<Recorder&>();
  const py::object result = recorder.call(self, function, args, keywords);
  const Tape& tape = recorder.tape();
  if (tape.is_empty() || tape.has_node() || recorder.was_bypassed) return py::none();
  py::list memories;
  for (const py::handle tensor : watched(result))
    memories.append(tape.memory_of(tensor.cast<Tensor>()));
  return py::make_tuple(result, tape.schedule(tape.alive()).object, tape.numbers(),
                        recorder.asked_for_shapes, memories);
}

// A deque, since a TensorSequence cannot move.
std::deque<python::TensorSequence> sequences_of(const py::list& lists) {
  std::deque<python::TensorSequence> all;
  for (const py::handle list : lists) all.emplace_back(list.ptr());
  return all;
}

// The indices of the lists, by all that is alike about their tensors but the shape. A row whose
// tensors are not dense and of one shape is a group by itself.
std::vector<std::vector<size_t>> group_rows(const py::list& lists, size_t length) {
  const auto columns = sequences_of(lists);
  const bool are_plain =
      std::all_of(columns.begin(), columns.end(), [](auto& column) { return bool(column); });
  std::vector<std::vector<size_t>> groups;
  std::map<Words, size_t> places;
  Words key;
  for (size_t row = 0; row < length; ++row) {
    key.clear();
    for (size_t k = 0; k < columns.size(); ++k) {
      const auto fits = [&](const Tensor& x, const Tensor& first) {
        return is_fusable(x) && x.storage().data() && x.dim() > 0 && x.sizes() == first.sizes() &&
               x.is_non_overlapping_and_dense() &&
               ((x.is_contiguous() && first.is_contiguous()) || x.strides() == first.strides());
      };
      if (!are_plain || !fits((*columns[k])[row], (*columns[0])[row])) {
        key = {-1, int64_t(row)};
        break;
      }
      const Tensor& tensor = (*columns[k])[row];
      key.insert(key.end(), {int(tensor.scalar_type()), tensor.get_device(), tensor.requires_grad(),
                             tensor.is_inference(), tensor.numel() > 1});
    }
    const auto [place, is_new] = places.try_emplace(key, groups.size());
    (is_new ? groups.emplace_back() : groups[place->second]).push_back(row);
  }
  return groups;
}

bool are_apart(const py::list& written, const py::list& read) {
  const python::TensorSequence targets(written.ptr()), others(read.ptr());
  return targets && others && !lists_overlap(*targets, *others);
}

template <class Class>
py::class_<Class> local(py::module_& module, const char* name) {
  return py::class_<Class>(module, name, py::module_local());
}

const OnImport bindings(+[](py::module_& module) {
  using Numbers = const std::vector<Number>&;
  module.def("fuse_start", [](py::object planner, py::object stop) {
    Recorder::planner = planner.release(), Recorder::stop = stop.release();
  });
  module.def("fuse_record", record);
  module.def("fuse_rehearse", rehearse);
  module.def("fuse_group_rows", group_rows);
  module.def("fuse_are_apart", are_apart);
  module.def("fuse_can_take", [](py::handle x) {
    return python::as_tensor(x.ptr()) && may_run_kernel(*python::as_tensor(x.ptr()));
  });
  py::register_local_exception<NoKernel>(module, "NoKernel", PyExc_RuntimeError);
  module.attr("max_operands") = kMaxOperands;
  module.attr("max_numbers") = kMaxNumbers;

  local<Recorder>(module, "Recorder")
      .def(
          "__torch_function__",
          [](Recorder& self, py::handle function, py::handle, py::handle args,
             py::handle keywords) {
            return self.handle(function, args, keywords.is_none() ? nullptr : keywords.ptr());
          },
          py::arg("func"), py::arg("types"), py::arg("args") = py::tuple(),
          py::arg("kwargs") = py::none());

  local<Step>(module, "Step")
      .def(py::init([](int kind, int64_t id, py::object details, at::ScalarType dtype, Words sizes,
                       Words strides, bool requires_grad, size_t target, bool returns_target) {
        return Step{Step::Kind(kind), id,     details,       dtype, sizes, strides,
                    requires_grad,    target, returns_target};
      }))
      .def_readonly("details", &Step::details);

  local<Schedule>(module, "Schedule")
      .def(py::init([](py::object details, std::vector<int> uses, std::vector<int> saved) {
        return Schedule{details, std::nullopt, uses, saved};
      }))
      .def_readonly("details", &Schedule::details)
      .def("shorten",
           [](Schedule& self, std::vector<const Launch*> launches) { self.launches = launches; });

  local<Generated>(module, "Program").def(py::init([](std::string source) {
    return new Generated(std::move(source), Generated::Kind::Program);
  }));

  local<Launch>(module, "Launch")
      .def(py::init<Generated&, at::Device, const Words&, int, std::vector<Launch::Operand>,
                    std::vector<Launch::Source>>(),
           py::keep_alive<1, 2>())
      .def("run",
           [](const Launch& self, const Workspace& workspace, Numbers numbers) {
             const py::gil_scoped_release unlocked;
             const auto profiled = python::profile("fuse", {});
             self.run(workspace.memories, numbers);
           })
      .def("run_batch", [](const Launch& self, const py::list& lists, Numbers numbers) {
        const auto held = sequences_of(lists);
        std::vector<at::TensorList> columns;
        for (const auto& column : held) columns.push_back(*column);
        const py::gil_scoped_release unlocked;
        const auto profiled = python::profile("fuse", {});
        self.run_batch(columns, numbers);
      });

  local<Workspace>(module, "Workspace")
      .def(py::init<>())
      .def("view", &Workspace::view)
      .def("free", [](Workspace& self, size_t index) { self.at(index) = {}; })
      .def("allocate",
           [](Workspace& self, size_t index, size_t bytes, at::Device device) {
             fulfil((self.at(index) = {promised_storage(bytes, device)}).storage);
           })
      // So that the tensor is at that offset.
      .def("adopt", [](Workspace& self, size_t index, const Tensor& tensor, int64_t offset) {
        self.at(index) = {tensor.storage(),
                          tensor.storage_offset() * tensor.element_size() - offset};
      });
});

}  // namespace
}  // namespace add2::fuse
