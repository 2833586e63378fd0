// tensors[i] = op(tensors[i], others[i]) for two lists of plain tensors.
#pragma once

#include "add2/torch/call.h"
#include "foreach_launch.h"

namespace add2 {

// Calls body(i) for each index, and adds the index to the message of whatever error it raises.
template <class Body>
void for_each_index(size_t count, const Body& body) {
  size_t i = 0;
  try {
    for (; i < count; ++i) body(i);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, error.what_without_backtrace(), " (at index ", i, ")");
  }
}

// Whether any pair writes memory that is used elsewhere in the lists, as with tied weights.
inline bool lists_overlap(at::TensorList tensors, at::TensorList others) {
  struct Range {
    uintptr_t begin, end;
    explicit Range(const at::Tensor& tensor)
        : begin(reinterpret_cast<uintptr_t>(tensor.storage().data()) +
                tensor.storage_offset() * tensor.itemsize()),
          end(begin + span_of(tensor) * tensor.itemsize()) {}
  };
  std::vector<Range> written;
  written.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() > 0) written.emplace_back(tensor);
  }
  // A merge sort, because addresses come in long ascending stretches.
  std::stable_sort(written.begin(), written.end(),
                   [](auto& a, auto& b) { return a.begin < b.begin; });
  const auto touch = [](const Range& a, const Range& b) { return b.begin < a.end; };
  if (std::adjacent_find(written.begin(), written.end(), touch) != written.end()) return true;

  for (size_t i = 0; i < others.size(); ++i) {
    if (others[i].numel() == 0 || others[i].is_same(tensors[i])) continue;
    const Range read(others[i]);
    const auto next = std::partition_point(written.begin(), written.end(),
                                           [&](const Range& w) { return w.end <= read.begin; });
    if (next != written.end() && next->begin < read.end) return true;
  }
  return false;
}

// The constructor checks every pair and changes nothing.
template <class Op>
class ListCall {
 public:
  // `functor_for(call)` may check more, and returns the functor for the call's dtype and device.
  template <class FunctorFor>
  ListCall(const char* op, const char* others_name, at::TensorList tensors, at::TensorList others,
           const FunctorFor& functor_for)
      : op_(op), others_name_(others_name), tensors_(tensors), others_(others) {
    // Batches run in no particular order.
    const bool may_batch =
        std::any_of(tensors.begin(), tensors.end(), [](auto& t) { return t.is_cuda(); }) &&
        !lists_overlap(tensors, others);
    for_each_index(tensors.size(), [&](size_t i) {
      const bool batched = may_batch && is_batchable(tensors[i], others[i]);
      if (Group* group = batched ? group_like(i) : nullptr) {
        // All else that a Call would check, it has checked for the group's first pair.
        check_memory(op_, {"tensors", tensors[i]});
        check_memory(op_, {others_name_, others[i]});
        if (tensors[i].is_inference()) check_writable(op_, {"tensors", tensors[i]});
        group->indices.push_back(i);
      } else {
        with_call(i, [&](const Call& call) {
          (batched ? batches_ : singles_).push_back({functor_for(call), {i}});
        });
      }
    });
  }

  void run() const {
    for (const Group& group : batches_) {
      if (!run_as_batch(group)) run_one_by_one(group);
    }
    for (const Group& group : singles_) run_one_by_one(group);
  }

 private:
  struct Group {
    Op functor;
    c10::SmallVector<size_t, 1> indices;
  };

  template <class Body>
  void with_call(size_t i, const Body& body) const {
    const Argument arguments[] = {{"tensors", tensors_[i]}, {others_name_, others_[i]}};
    body(Call(op_, arguments, common_dtype(arguments), &arguments[0]));
  }

  // Whether the pair is two stretches of one GPU's memory with their elements in the same order.
  static bool is_batchable(const at::Tensor& target, const at::Tensor& other) {
    if (!target.is_cuda() || target.device() != other.device() || target.sizes() != other.sizes())
      return false;
    return (target.is_contiguous() && other.is_contiguous()) ||
           (target.is_non_overlapping_and_dense() && target.strides() == other.strides());
  }

  Group* group_like(size_t i) {
    for (Group& group : batches_) {
      const size_t first = group.indices[0];
      if (tensors_[first].dtype() == tensors_[i].dtype() &&
          others_[first].dtype() == others_[i].dtype() &&
          tensors_[first].device() == tensors_[i].device()) {
        return &group;
      }
    }
    return nullptr;
  }

  void run_one_by_one(const Group& group) const {
    for (const size_t i : group.indices)
      with_call(i, [&](const Call& call) { call.write(group.functor); });
  }

  // False if the dtypes have no batched kernel.
  bool run_as_batch([[maybe_unused]] const Group& group) const {
#ifdef ADD2_WITH_CUDA
    const at::Tensor &target = tensors_[group.indices[0]], &other = others_[group.indices[0]];
    cuda::Batch batch{*engine_dtype(target.scalar_type()), *engine_dtype(other.scalar_type()), {}};
    batch.pairs.reserve(group.indices.size());
    for (const size_t i : group.indices) {
      batch.pairs.push_back({static_cast<char*>(tensors_[i].mutable_data_ptr()),
                             static_cast<char*>(const_cast<void*>(others_[i].const_data_ptr())),
                             tensors_[i].numel()});
    }
    if (cuda::launch_batch(batch, group.functor, CurrentStream(target.device()))) {
      for (const size_t i : group.indices) bump_version(tensors_[i]);
      return true;
    }
#endif
    return false;
  }

  const char *op_, *others_name_;
  at::TensorList tensors_, others_;
  std::vector<Group> batches_, singles_;
};

}  // namespace add2
