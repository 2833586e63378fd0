// The calls that have been recorded and not yet run. Their results are ordinary tensors whose
// storage is only promised, so views of them, and questions about them, need nothing from us.
#pragma once

#include <ATen/SavedTensorHooks.h>

#include <c10/util/ScopeExit.h>

#include "node.h"
#include "signature.h"

namespace add2::fuse {

// What a call with some Signature does. add2/_fuse/steps.py finds out, once.
struct Step {
  enum class Kind { View, New, Write };

  Kind kind;
  int64_t id;
  py::object details;
  // Of a new tensor.
  at::ScalarType dtype;
  std::vector<int64_t> sizes, strides;
  bool requires_grad;
  // Of a write: which tensor, and whether the call returns it.
  size_t target;
  bool returns_target;
};

// How to run a tape. add2/_fuse/tape.py works it out, once.
struct Schedule {
  py::object details;  // Its run() is used unless `launches` are all that there is to do.
  std::optional<std::vector<const Launch*>> launches;
  std::vector<int> uses, saved;  // Values, for the autograd node.
};

// Never destroyed: they hold Python objects.
inline auto& known_steps = *new Memo<Step>;
inline auto& known_schedules = *new Memo<Schedule>;

class Tape {
 public:
  // `planner` is add2._fuse. `hook_depth` is how many saved-tensor hooks the function was called
  // under.
  Tape(py::handle planner, size_t hook_depth) : planner_(planner), hook_depth_(hook_depth) {}

  bool is_empty() const { return steps_.empty(); }
  bool has_writes() const { return has_writes_; }
  bool has_node() const { return node_ != nullptr; }
  size_t length() const { return steps_.size(); }
  at::Device device() const { return device_; }
  const std::vector<Number>& numbers() const { return numbers_; }

  void record(Held<Step> step, const Signature& call) {
    if (is_empty()) make_room();
    device_ = call.tensor(0).device();
    c10::SmallVector<int64_t, 8> operands;
    for (size_t i = 0; i < call.tensors.size(); ++i) operands.push_back(value_of(call.tensor(i)));
    const Step& known = *step.value;
    trace_.push_back(known.id);
    trace_.insert(trace_.end(), operands.begin(), operands.end());
    numbers_.insert(numbers_.end(), call.numbers.begin(), call.numbers.end());
    has_writes_ |= known.kind == Step::Kind::Write;
    steps_.push_back(std::move(step.object));
  }

  // The results of the step that was recorded last.
  void add_view(const Tensor& view) {
    values_.push_back({Weak(view.getIntrusivePtr()), memory_of(view), {}, /*is_view=*/true});
  }

  Tensor add_promise(const Step& step) {
    const size_t bytes = c10::multiply_integers(step.sizes) * c10::elementSize(step.dtype);
    const Memory& memory =
        workspace_.memories.emplace_back(Memory{promised_storage(bytes, device_)});
    Tensor promise = tensor_on(memory.storage, step.dtype, step.sizes, step.strides);
    is_promised_.push_back(true);
    values_.push_back({Weak(promise.getIntrusivePtr()), int(is_promised_.size()) - 1});
    if (step.requires_grad) {
      if (!node_) node_ = FusedBackward::make();
      torch::autograd::set_history(promise, node_);
    }
    return promise;
  }

  // -1 if it is none of ours.
  int memory_of(const Tensor& tensor) const {
    if (!is_plain(tensor)) return -1;
    const auto& all = workspace_.memories;
    const auto found = std::find_if(all.begin(), all.end(), [&](auto& memory) {
      return memory.storage.unsafeGetStorageImpl() == tensor.storage().unsafeGetStorageImpl();
    });
    return found == all.end() ? -1 : found - all.begin();
  }

  // The promises that somebody still holds.
  Words alive() const {
    Words memories;
    for (size_t i = 0; i < is_promised_.size(); ++i) {
      if (is_promised_[i] && workspace_.memories[i].storage.use_count() > 1) memories.push_back(i);
    }
    return memories;
  }

  // `views` are the values, besides promises, that are outputs of the node.
  Held<Schedule> schedule(const Words& wanted, const Words& views = {}) const {
    const bool is_tangled = has_writes_ && storages_overlap();
    Words key;
    key.reserve(trace_.size() + 1 + wanted.size() + views.size());
    key = trace_;
    key.push_back(is_tangled ? -3 : -2);
    key.insert(key.end(), wanted.begin(), wanted.end());
    for (const int64_t value : views) key.push_back(-4 - value);
    return known_schedules.find(
        key, [&] { return planner_.attr("schedule")(trace_, steps_, wanted, views, is_tangled); });
  }

  // Computes these tensors alone. Steps that read them will compute them again, which costs less
  // than keeping every other promise in memory. The tape has no writes and no node.
  void run_for(const Signature& call, py::handle log) {
    Words wanted;
    for (size_t i = 0; i < call.tensors.size(); ++i) {
      const int memory = memory_of(call.tensor(i));
      if (memory >= 0 && is_promised_[memory] && !std::count(wanted.begin(), wanted.end(), memory))
        wanted.push_back(memory);
    }
    if (wanted.empty()) return;
    run(schedule(wanted), wanted, log);
    for (const int64_t memory : wanted)
      workspace_.memories[memory] = {}, is_promised_[memory] = false;
    for (Value& value : values_) {
      if (!workspace_.memories[value.memory].storage) value.tensor.reset();
    }
  }

  // Gives the promises that are still held zeros, and writes nothing else.
  void abandon() const {
    for (const int64_t memory : alive()) {
      const c10::Storage& storage = workspace_.memories[memory].storage;
      fulfil(storage);
      tensor_on(storage, at::kByte, {int64_t(storage.nbytes())}, {1}).zero_();
    }
  }

  // A node that has been finished, and the inputs that it uses more than once.
  struct Finished {
    FusedBackward::Pointer node;
    Tensors reused;
  };

  // Keeps every promise that is still held, and makes every write.
  Finished finish(py::handle log) {
    const Words wanted = alive();
    if (wanted.empty() && !has_writes_) return {};
    const Held<Schedule> planned = schedule(wanted, node_ ? adopt_views() : Words());
    run(planned, wanted, log);
    if (!node_) return {};

    const Schedule& known = *planned.value;
    Finished finished{node_};
    Tensors uses, saved;
    for (const int value : known.uses) {
      uses.push_back(values_[value].outside);
      if (std::count(known.uses.begin(), known.uses.end(), value) > 1)
        finished.reused.push_back(uses.back());
    }
    for (const int value : known.saved) saved.push_back(values_[value].outside);
    // The recorded calls were made outside any hooks that the function has pushed since.
    std::vector<std::pair<c10::SafePyObject, c10::SafePyObject>> hooks;
    while (at::SavedTensorDefaultHooks::get_tls_state().stack.size() > hook_depth_)
      hooks.push_back(at::SavedTensorDefaultHooks::pop_hooks());
    const auto restore = c10::make_scope_exit([&] {
      for (; !hooks.empty(); hooks.pop_back())
        at::SavedTensorDefaultHooks::push_hooks(std::move(hooks.back().first),
                                                std::move(hooks.back().second));
    });
    static_cast<FusedBackward&>(*node_).finish(known.details.attr("gradients"), uses, saved,
                                               numbers_);
    return finished;
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Value {
    Weak tensor;
    int memory;
    Tensor outside = {};  // If no step made it.
    bool is_view = false;
  };

  // Growing step by step is a good part of what a short function costs.
  void make_room() {
    constexpr size_t kSteps = 12;
    trace_.reserve(4 * kSteps), steps_.reserve(kSteps), values_.reserve(kSteps);
    workspace_.memories.reserve(kSteps);
  }

  int64_t value_of(const Tensor& tensor) {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (values_[i].tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl()) return i;
    }
    int memory = memory_of(tensor);
    if (memory < 0) {
      memory = is_promised_.size();
      workspace_.memories.push_back(Memory::around(tensor));
      is_promised_.push_back(false);
    }
    trace_.insert(trace_.end(), {-1, memory, workspace_.memories[memory].offset_of(tensor)});
    values_.push_back({Weak(tensor.getIntrusivePtr()), memory, tensor});
    return values_.size() - 1;
  }

  // A view that is still held will get gradients from elsewhere. By way of our node they meet the
  // tape's own in eager's order.
  Words adopt_views() const {
    Words adopted;
    for (size_t i = 0; i < values_.size(); ++i) {
      auto held = values_[i].tensor.lock();
      if (!values_[i].is_view || !held) continue;
      const Tensor view(std::move(held));
      // A call such as `x.to(x.dtype)` returns a tensor that we know already.
      const auto is_it = [&](const Value& earlier) {
        return earlier.tensor._unsafe_get_target() == view.unsafeGetTensorImpl();
      };
      if (!view.requires_grad() || !view.grad_fn() ||
          std::any_of(values_.begin(), values_.begin() + i, is_it))
        continue;
      torch::autograd::set_history(view, node_);
      adopted.push_back(i);
    }
    return adopted;
  }

  // As two tensors that were made from one array do.
  bool storages_overlap() const {
    std::vector<std::pair<uintptr_t, size_t>> spans;
    for (const Memory& memory : workspace_.memories) {
      if (memory.storage && memory.storage.data())
        spans.emplace_back(reinterpret_cast<uintptr_t>(memory.storage.data()),
                           memory.storage.nbytes());
    }
    std::sort(spans.begin(), spans.end());
    return std::adjacent_find(spans.begin(), spans.end(), [](auto& a, auto& b) {
             return b.first < a.first + a.second;
           }) != spans.end();
  }

  void run(const Held<Schedule>& planned, const Words& wanted, py::handle log) {
    const Schedule& known = *planned.value;
    if (log) log.attr("append")(known.details);
    for (const int64_t memory : wanted) fulfil(workspace_.memories[memory].storage);
    if (!known.launches) return void(known.details.attr("run")(Workspace(workspace_), numbers_));
    const python::WithoutGil unlocked(/*is_tiny=*/device_.is_cuda());
    const auto profiled = python::profile("fuse", {});
    for (const Launch* launch : *known.launches) launch->run(workspace_.memories, numbers_);
  }

  py::handle planner_;
  size_t hook_depth_;
  at::Device device_ = at::kCPU;
  // A tensor from outside is -1, its memory and its offset. A step is its id and its operands'
  // values.
  Words trace_;
  std::vector<py::object> steps_;
  std::vector<Number> numbers_;
  std::vector<Value> values_;
  Workspace workspace_;
  std::vector<bool> is_promised_;
  bool has_writes_ = false;
  FusedBackward::Pointer node_;
};

}  // namespace add2::fuse
