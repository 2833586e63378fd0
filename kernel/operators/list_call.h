// tensors[i] = op(tensors[i], others[i]) for two lists of plain tensors.
#pragma once

#include "add2/torch/operation.h"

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
    if (others[i].numel() == 0 || (i < tensors.size() && others[i].is_same(tensors[i]))) continue;
    const Range read(others[i]);
    const auto next = std::partition_point(written.begin(), written.end(),
                                           [&](const Range& w) { return w.end <= read.begin; });
    if (next != written.end() && next->begin < read.end) return true;
  }
  return false;
}

// The constructor checks every pair and changes nothing.
class ListCall {
 public:
  ListCall(const Operation& operation, const char* name, const char* others_name,
           at::TensorList tensors, at::TensorList others, c10::ArrayRef<at::Scalar> scalars)
      : operation_(operation),
        name_(name),
        others_name_(others_name),
        tensors_(tensors),
        others_(others),
        scalars_(scalars) {
    // Batches run in no particular order.
    const bool may_batch =
        std::any_of(tensors.begin(), tensors.end(), [](auto& t) { return t.is_cuda(); }) &&
        !lists_overlap(tensors, others);
    for_each_index(tensors.size(), [&](size_t i) {
      const bool batched = may_batch && is_batchable(tensors[i], others[i]);
      if (Indices* batch = batched ? batch_like(i) : nullptr) {
        // All else that a Call would check, it has checked for the batch's first pair.
        check_memory(name_, {"tensors", tensors[i]});
        check_memory(name_, {others_name_, others[i]});
        if (tensors[i].is_inference()) check_writable(name_, {"tensors", tensors[i]});
        return batch->push_back(i);
      }
      with_call(i, [&](const Call& call, Arguments arguments) {
        operation_.check(call, arguments);
        may_race_ |= call.may_race();
      });
      batched ? batches_.push_back({i}) : singles_.push_back(i);
    });
  }

  // False, and nothing written, if a pair's result would depend on the order of its elements.
  bool run() const {
    if (may_race_) return false;
    for (const Indices& batch : batches_) run_batch(batch);
    for (const size_t i : singles_) {
      with_call(i,
                [&](const Call& call, Arguments arguments) { operation_.write(call, arguments); });
    }
    return true;
  }

 private:
  using Indices = std::vector<size_t>;

  template <class Body>
  void with_call(size_t i, const Body& body) const {
    const Argument inputs[] = {{"tensors", tensors_[i]}, {others_name_, others_[i]}};
    body(Call(name_, inputs, common_dtype(inputs), &inputs[0]), Arguments{inputs, scalars_});
  }

  // Whether the pair is two stretches of one GPU's memory with their elements in the same order.
  static bool is_batchable(const Tensor& target, const Tensor& other) {
    if (!target.is_cuda() || target.device() != other.device() || target.sizes() != other.sizes())
      return false;
    return (target.is_contiguous() && other.is_contiguous()) ||
           (target.is_non_overlapping_and_dense() && target.strides() == other.strides());
  }

  Indices* batch_like(size_t i) {
    for (Indices& batch : batches_) {
      const size_t first = batch[0];
      if (tensors_[first].dtype() == tensors_[i].dtype() &&
          others_[first].dtype() == others_[i].dtype() &&
          tensors_[first].device() == tensors_[i].device()) {
        return &batch;
      }
    }
    return nullptr;
  }

  void run_batch(const Indices& indices) const {
    Batch batch;
    batch.data.reserve(3 * indices.size());
    batch.numel.reserve(indices.size());
    for (const size_t i : indices) {
      char* const target = static_cast<char*>(tensors_[i].mutable_data_ptr());
      char* const other = static_cast<char*>(const_cast<void*>(others_[i].const_data_ptr()));
      bump_version(tensors_[i]);
      if (tensors_[i].numel() == 0) continue;
      for (char* const operand : {target, target, other}) batch.data.push_back(operand);
      batch.numel.push_back(tensors_[i].numel());
    }
    if (batch.numel.empty()) return;
    with_call(indices[0], [&](const Call& call, Arguments arguments) {
      Plan plan(*engine_dtype(call.dtype()));
      plan.add_output(batch.data[0], *engine_dtype(arguments[0].scalar_type()));
      for (const int k : {0, 1})
        plan.add_input(batch.data[1 + k], *engine_dtype(arguments[k].scalar_type()));
      plan.make_dense(batch.numel[0]);
      plan.batch = &batch;
      operation_.launch(plan, call, arguments);
    });
  }

  const Operation& operation_;
  const char *name_, *others_name_;
  at::TensorList tensors_, others_;
  c10::ArrayRef<at::Scalar> scalars_;
  std::vector<Indices> batches_;
  Indices singles_;
  bool may_race_ = false;
};

}  // namespace add2
