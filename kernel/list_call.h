// tensors[i] = op(tensors[i], others[i]) for two lists of plain tensors.
#pragma once

#include <map>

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

// The constructor checks every pair and changes nothing.
template <class Op>
class ListCall {
 public:
  // `functor_for(call)` may check more, and returns the functor for the call's dtype and device.
  template <class FunctorFor>
  ListCall(const char* op, const char* others_name, at::TensorList tensors, at::TensorList others,
           const FunctorFor& functor_for)
      : op_(op), others_name_(others_name), tensors_(tensors), others_(others) {
    functors_.reserve(tensors.size());
    for_each_index(tensors.size(), [&](size_t i) {
      with_call(i, [&](const Call& call) { functors_.push_back(functor_for(call)); });
    });
  }

  void run() const {
    std::vector<bool> done(tensors_.size());
#ifdef ADD2_WITH_CUDA
    run_batches(done);
#endif
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (!done[i]) with_call(i, [&](const Call& call) { call.write(functors_[i]); });
    }
  }

 private:
  template <class Body>
  void with_call(size_t i, const Body& body) const {
    const Argument arguments[] = {{"tensors", tensors_[i]}, {others_name_, others_[i]}};
    body(Call(op_, arguments, common_dtype(arguments), &arguments[0]));
  }

#ifdef ADD2_WITH_CUDA
  // Whether the pair is two stretches of GPU memory with their elements in the same order.
  static bool is_batchable(const at::Tensor& target, const at::Tensor& other) {
    if (!other.is_cuda() || target.sizes() != other.sizes()) return false;
    return (target.is_contiguous() && other.is_contiguous()) ||
           (target.is_non_overlapping_and_dense() && target.strides() == other.strides());
  }

  // Whether a pair writes memory that another uses, as with tied weights. Then order matters.
  bool pairs_depend_on_each_other() const {
    struct Range {
      uintptr_t begin, end;
      bool written;
    };
    std::vector<Range> ranges;
    ranges.reserve(2 * tensors_.size());
    const auto note = [&](const at::Tensor& tensor, bool written) {
      const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
      if (tensor.numel() > 0)
        ranges.push_back({begin, begin + span_of(tensor) * tensor.itemsize(), written});
    };
    for (size_t i = 0; i < tensors_.size(); ++i) {
      note(tensors_[i], true);
      if (!others_[i].is_same(tensors_[i])) note(others_[i], false);
    }
    std::stable_sort(ranges.begin(), ranges.end(),
                     [](auto& a, auto& b) { return a.begin < b.begin; });
    uintptr_t used_until = 0, written_until = 0;
    for (const Range& range : ranges) {
      if (range.begin < (range.written ? used_until : written_until)) return true;
      used_until = std::max(used_until, range.end);
      if (range.written) written_until = std::max(written_until, range.end);
    }
    return false;
  }

  void run_batches(std::vector<bool>& done) const {
    std::map<std::tuple<c10::DeviceIndex, at::ScalarType, at::ScalarType>, std::vector<size_t>>
        groups;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const at::Tensor &target = tensors_[i], &other = others_[i];
      if (!is_batchable(target, other)) continue;
      groups[{target.get_device(), target.scalar_type(), other.scalar_type()}].push_back(i);
    }
    if (groups.empty() || pairs_depend_on_each_other()) return;

    for (const auto& [key, indices] : groups) {
      const auto [device, target_dtype, other_dtype] = key;
      cuda::Batch batch{*engine_dtype(target_dtype), *engine_dtype(other_dtype), {}};
      batch.pairs.reserve(indices.size());
      for (const size_t i : indices) {
        char* target = static_cast<char*>(tensors_[i].mutable_data_ptr());
        char* other = static_cast<char*>(const_cast<void*>(others_[i].const_data_ptr()));
        batch.pairs.push_back({target, other, tensors_[i].numel()});
      }
      if (!cuda::launch_batch(batch, functors_[indices[0]], CurrentStream({at::kCUDA, device})))
        continue;
      for (const size_t i : indices) done[i] = true, bump_version(tensors_[i]);
    }
  }
#endif

  const char *op_, *others_name_;
  at::TensorList tensors_, others_;
  std::vector<Op> functors_;
};

}  // namespace add2
