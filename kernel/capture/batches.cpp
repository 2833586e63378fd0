#include "batches.h"

namespace add2::fuse {

Batches::Batches(const py::list& lists, size_t length, py::handle call, bool by_shape) {
  for (const py::handle list : lists) columns_.emplace_back(list.ptr());
  const bool are_tensors =
      std::all_of(columns_.begin(), columns_.end(), [](auto& x) { return bool(x); });
  std::vector<bool> is_batched(length);
  // A verification compares the rows one by one.
  const bool verifies = settings.verifies[0] || settings.verifies[1];
  if (are_tensors && !verifies && !is_observed_by_others() && !python::in_torch_function_mode()) {
    for (std::vector<size_t>& rows : alike_rows(length, by_shape)) {
      if (rows.size() > 1) rehearse(std::move(rows), call);
    }
  }
  await_kernels(/*is_patient=*/true);
  const auto is_untrusted = [](const Group& group) {
    const auto route = group.device.is_cuda() ? cuda::Route::Batched : cuda::Route::Flat;
    return Locked(), !group.program->on(group.device).verdicts[int(route)].agrees();
  };
  groups_.erase(std::remove_if(groups_.begin(), groups_.end(), is_untrusted), groups_.end());
  for (const Group& group : groups_) {
    for (const size_t row : group.rows) is_batched[row] = true;
  }
  if (!groups_.empty() && overlap(is_batched)) groups_.clear(), is_batched.assign(length, false);
  for (size_t row = 0; row < length; ++row) {
    if (!is_batched[row]) rest.push_back(row);
  }
}

void Batches::run(py::list results) const {
  const Locked locked;
  if (!Tape::is_idle()) {
    TensorRefs all;
    for (size_t c = 0; !groups_.empty() && c < columns_.size(); ++c) {
      for (const Tensor& tensor : *columns_[c]) all.push_back(&tensor);
    }
    Tape::get().flush_for(all, all);
  }
  for (const Group& group : groups_) run(group, results);
}

std::vector<std::vector<size_t>> Batches::alike_rows(size_t length, bool by_shape) const {
  std::vector<std::vector<size_t>> groups;
  std::map<std::vector<int64_t>, size_t> places;
  std::vector<int64_t> key;
  for (size_t row = 0; row < length; ++row) {
    const Tensor& first = at(0, row);
    bool fits = true;
    key.clear();
    for (size_t c = 0; fits && c < columns_.size(); ++c) {
      const Tensor& x = at(c, row);
      fits = is_plain(x) && is_recordable(x) && !has_tangent(x) && x.numel() > 1 &&
             x.sizes() == first.sizes() && x.is_non_overlapping_and_dense() &&
             ((x.is_contiguous() && first.is_contiguous()) || x.strides() == first.strides());
      if (fits)
        key.insert(key.end(),
                   {int(x.scalar_type()), x.get_device(), x.requires_grad(), x.is_inference()});
    }
    if (!fits) continue;
    key.push_back(first.is_contiguous());
    if (by_shape) key.insert(key.end(), first.sizes().begin(), first.sizes().end());
    const auto [place, is_new] = places.try_emplace(key, groups.size());
    (is_new ? groups.emplace_back() : groups[place->second]).push_back(row);
  }
  return groups;
}

void Batches::rehearse(std::vector<size_t> rows, py::handle function) {
  const Locked locked;
  const Call call(Call::Kind::Rows);
  const auto forget =
      c10::make_scope_exit([&] { Tape::get().drop_writes(&call); });  // After `result`.
  py::object result;
  try {
    const Watching watching(true);
    const auto rehearsing = scoped(Tape::is_rehearsing, true);
    result = function(rows[0]);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return;  // If it is the function's own, it will come again.
  }
  Group group{std::move(rows)};
  if (understand(group, result)) groups_.push_back(std::move(group));
}

bool Batches::understand(Group& group, const py::object& result) const {
  const size_t row = group.rows[0];
  group.device = at(0, row).device();
  group.returns_tuple = PyTuple_CheckExact(result.ptr());
  std::vector<Access> operands;
  Executor& executor = Tape::get().executor;
  for (size_t c = 0; c < columns_.size(); ++c) {
    const Access column =
        Access::of(executor.storages.find(at(c, row).storage()).get(), Layout::of(at(c, row)));
    if (column.node && std::count(operands.begin(), operands.end(), column)) return false;
    operands.push_back(column);
  }
  const auto place_of = [&](const Access& access) -> size_t {
    return std::find(operands.begin(), operands.end(), access) - operands.begin();
  };

  Nodes roots = Tape::get().last_writes();
  for (const py::handle item :
       group.returns_tuple ? py::tuple(result) : py::tuple(py::make_tuple(result))) {
    std::optional<size_t>& place = group.returned.emplace_back();
    if (item.is_none()) continue;
    const Tensor* const tensor = python::as_tensor(item.ptr());
    const auto* const lazy = tensor ? LazyTensor::of(*tensor) : nullptr;
    for (size_t c = 0; tensor && c < columns_.size(); ++c) {
      if (tensor->is_same(at(c, row))) place = c;
    }
    if (place) continue;
    if (!lazy || tensor->requires_grad()) return false;
    const Domain domain = Domain::of(lazy->lazy_storage()->node);
    if (domain.stores[0].to.strides != operands[0].strides) return false;
    if ((place = place_of(domain.stores[0].to)) < operands.size()) continue;
    operands.push_back(domain.stores[0].to), roots.push_back(lazy->lazy_storage()->node);
    group.made.push_back(tensor->scalar_type());
  }

  if (roots.empty()) return false;
  const Schedule schedule(roots);
  if (schedule.outcome != Schedule::Outcome::Kernels || schedule.groups.size() != 1) return false;
  const FusionGroup& fused = schedule.groups[0];
  for (const Access& output : fused.outputs) group.outputs.push_back(place_of(output));
  for (const Access& input : fused.inputs) group.inputs.push_back(place_of(input));
  for (const auto* side : {&group.outputs, &group.inputs}) {
    if (std::count(side->begin(), side->end(), operands.size())) return false;
  }
  if (at::IntArrayRef(fused.sizes) != at(0, row).sizes()) return false;

  group.program = &KernelCache::get().program_of(fused.code), group.numbers = fused.number_bits();
  is_ready_for_batches(*group.program, fused, group.device);
  return true;
}

bool Batches::overlap(const std::vector<bool>& is_batched) const {
  std::vector<Range> written, read;
  for (size_t c = 0; c < columns_.size(); ++c) {
    for (const Group& group : groups_) {
      auto& side = std::count(group.outputs.begin(), group.outputs.end(), c) ? written : read;
      for (const size_t row : group.rows) side.emplace_back(at(c, row));
    }
    for (size_t row = 0; row < is_batched.size(); ++row) {
      if (is_batched[row]) continue;
      if (!is_plain(at(c, row))) return true;
      written.emplace_back(at(c, row));
    }
  }
  return ranges_overlap(std::move(written), read);
}

void Batches::run(const Group& group, py::list& results) const {
  std::vector<Tensor> made;
  for (const size_t row : group.rows) {
    for (const at::ScalarType dtype : group.made)
      made.push_back(allocate(at(0, row).sizes(), at(0, row).strides(), dtype, group.device));
  }
  const auto operand = [&](size_t i, size_t place) -> const Tensor& {
    if (place < columns_.size()) return at(place, group.rows[i]);
    return made[i * group.made.size() + place - columns_.size()];
  };
  const size_t outputs = group.outputs.size();
  const auto profiled = python::profile("fuse", {});
  launch_list(
      DType::Float64, outputs, outputs + group.inputs.size(), group.rows.size(),
      [&](size_t i, size_t k) -> const Tensor& {
        return operand(i, k < outputs ? group.outputs[k] : group.inputs[k - outputs]);
      },
      [&](const Plan& plan) { group.program->launch(plan, group.numbers, group.device); });

  if (!group.returns_tuple && !group.returned[0]) return;
  for (size_t i = 0; i < group.rows.size(); ++i) {
    py::list items;
    for (const auto& place : group.returned)
      items.append(place ? py::cast(operand(i, *place)) : py::none());
    results[group.rows[i]] =
        group.returns_tuple ? py::object(py::tuple(items)) : py::object(items[0]);
  }
}

}  // namespace add2::fuse
