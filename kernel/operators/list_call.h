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

// Whether anything that is written is also written or read elsewhere, as tied weights are.
inline bool ranges_overlap(std::vector<Range> written, const std::vector<Range>& read) {
  const auto is_empty = [](const Range& range) { return range.begin == range.end; };
  written.erase(std::remove_if(written.begin(), written.end(), is_empty), written.end());
  // A merge sort, because addresses come in long ascending stretches.
  std::stable_sort(written.begin(), written.end(),
                   [](auto& a, auto& b) { return a.begin < b.begin; });
  const auto touch = [](const Range& a, const Range& b) { return b.begin < a.end; };
  if (std::adjacent_find(written.begin(), written.end(), touch) != written.end()) return true;
  return std::any_of(read.begin(), read.end(), [&](const Range& range) {
    const auto next = std::partition_point(written.begin(), written.end(),
                                           [&](const Range& w) { return w.end <= range.begin; });
    return next != written.end() && next->meets(range);
  });
}

inline bool lists_overlap(at::TensorList tensors, at::TensorList others) {
  std::vector<Range> written, read;
  written.reserve(tensors.size()), read.reserve(others.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    written.emplace_back(tensors[i]);
    if (!others[i].is_same(tensors[i])) read.emplace_back(others[i]);
  }
  return ranges_overlap(std::move(written), read);
}

// Makes `calls` calls on dense operands that differ in their addresses and lengths alone: on a GPU
// as one batch. `operand(i, k)` is operand k of call i, and `launch(plan)` runs a plan.
template <class OperandOf, class Launch>
void launch_list(DType common, int outputs, int operands, size_t calls, const OperandOf& operand,
                 const Launch& launch) {
  Batch batch;
  batch.data.reserve(operands * calls), batch.numel.reserve(calls);
  for (size_t i = 0; i < calls; ++i) {
    for (int k = 0; k < outputs; ++k) bump_version(operand(i, k));
    if (operand(i, 0).numel() == 0) continue;
    batch.numel.push_back(operand(i, 0).numel());
    for (int k = 0; k < operands; ++k) {
      const at::Tensor& tensor = operand(i, k);
      const void* const data = k < outputs ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
      batch.data.push_back(static_cast<char*>(const_cast<void*>(data)));
    }
  }
  const bool is_on_gpu = operand(0, 0).is_cuda();
  for (size_t i = 0; i < (is_on_gpu ? !batch.numel.empty() : batch.numel.size()); ++i) {
    Plan plan(common);
    for (int k = 0; k < operands; ++k)
      plan.add_input(batch.data[i * operands + k], *engine_dtype(operand(0, k).scalar_type()));
    plan.outputs = outputs;
    plan.make_dense(batch.numel[i]);
    if (is_on_gpu) plan.batch = &batch;
    launch(plan);
  }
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
    const auto operand = [&](size_t i, int k) -> const Tensor& {
      return (k < 2 ? tensors_ : others_)[indices[i]];
    };
    with_call(indices[0], [&](const Call& call, Arguments arguments) {
      launch_list(*engine_dtype(call.dtype()), 1, 3, indices.size(), operand,
                  [&](const Plan& plan) { operation_.launch(plan, call, arguments); });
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
