// What is checked before anything is written. The messages keep torch's key phrases.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include "add2/torch/overlap.h"

namespace add2 {

struct Argument {
  const char* name;
  const at::Tensor& tensor;
  // A 0-dim CPU tensor that stands for a number, though torch has not marked it.
  bool is_number = false;
  bool is_mask = false;  // It is not cast to the common dtype.
};

// What torch makes of a Python number: a 0-dim tensor that hardly counts in type promotion.
inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// TORCH_CHECK, with the operator's name in front. Only a failure evaluates the message.
#define ADD2_CHECK(condition, op, ...) TORCH_CHECK(condition, "add2.", op, ": ", __VA_ARGS__)

// A storage can be freed under its tensor, as FSDP does.
C10_ALWAYS_INLINE size_t bytes_needed(const at::Tensor& tensor) {
  const int64_t span = span_of(tensor);
  return span == 0 ? 0 : (tensor.storage_offset() + span) * tensor.itemsize();
}

C10_ALWAYS_INLINE size_t bytes_held(const at::Tensor& tensor) {
  return tensor.storage().data() ? tensor.storage().nbytes() : 0;
}

// Apart from the check, which runs for every tensor of a list.
C10_NOINLINE inline void complain_of_memory(const char* op, const Argument& argument) {
  const at::Tensor& tensor = argument.tensor;
  ADD2_CHECK(bytes_needed(tensor) <= bytes_held(tensor), op, "`", argument.name, "` needs ",
             bytes_needed(tensor), " bytes of storage, but only ", bytes_held(tensor),
             " are allocated");
  ADD2_CHECK(false, op, "`", argument.name, "` is not aligned to its element size of ",
             tensor.itemsize(), " bytes");
}

inline void check_memory(const char* op, const Argument& argument) {
  const at::Tensor& tensor = argument.tensor;
  // A storage can also be borrowed at any address.
  const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
  const bool is_aligned = (address & (tensor.itemsize() - 1)) == 0 || tensor.is_cpu();
  if (!is_aligned || bytes_needed(tensor) > bytes_held(tensor)) complain_of_memory(op, argument);
}

inline void check_same_device(const char* op, Argument first, Argument second) {
  ADD2_CHECK(first.tensor.device() == second.tensor.device(), op,
             "Expected all tensors to be on the same device, but found at least two devices: `",
             first.name, "` is on ", first.tensor.device(), " and `", second.name, "` is on ",
             second.tensor.device());
}

inline void check_writable(const char* op, Argument out) {
  ADD2_CHECK(!out.tensor.is_inference() || c10::InferenceMode::is_enabled(), op, "`", out.name,
             "`: Inplace update to inference tensor outside InferenceMode is not allowed");
  ADD2_CHECK(at::has_internal_overlap(out.tensor) != at::MemOverlap::Yes, op, "`", out.name,
             "`: more than one element of the written-to tensor refers to a single memory "
             "location. Please clone() the tensor before performing the operation.");
}

inline void check_no_partial_overlap(const char* op, Argument out, Argument input) {
  ADD2_CHECK(at::get_overlap_status(out.tensor, input.tensor) != at::MemOverlapStatus::Partial, op,
             "`", input.name, "` overlaps `", out.name,
             "`: some elements of the input tensor and the written-to tensor refer to a single "
             "memory location. Please clone() the tensor before performing the operation.");
}

inline void check_castable(const char* op, at::ScalarType result, Argument out) {
  ADD2_CHECK(c10::canCast(result, out.tensor.scalar_type()), op, "result type ", result,
             " can't be cast to the desired output type ", out.tensor.scalar_type(), " of `",
             out.name, "`");
}

inline void check_no_grad_needed(const char* op, const char* out_name, bool grad_needed) {
  ADD2_CHECK(!grad_needed, op, "calls that write into `", out_name,
             "` don't support automatic differentiation, but one of the arguments requires grad");
}

}  // namespace add2
