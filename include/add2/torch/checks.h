// What is checked before anything is written. The messages keep torch's key phrases.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

namespace add2 {

struct Argument {
  const char* name;
  const at::Tensor& tensor;
};

// TORCH_CHECK, with the operator's name in front. Only a failure evaluates the message.
#define ADD2_CHECK(condition, op, ...) TORCH_CHECK(condition, "add2.", op, ": ", __VA_ARGS__)

// How many elements lie between the first and the last, both included.
inline int64_t span_of(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.numel();
  int64_t span = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) span += (tensor.size(d) - 1) * tensor.stride(d);
  return span;
}

// A storage can be freed under its tensor, as FSDP does, or be borrowed at any address.
inline void check_memory(const char* op, Argument argument) {
  const at::Tensor& tensor = argument.tensor;
  if (tensor.numel() == 0) return;
  const size_t size = tensor.itemsize(), held = tensor.storage().nbytes();
  const size_t needed = (tensor.storage_offset() + span_of(tensor)) * size;
  const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
  ADD2_CHECK(needed <= held && address != 0, op, "`", argument.name, "` needs ", needed,
             " bytes of storage, but only ", address ? held : 0, " are allocated");
  ADD2_CHECK(tensor.is_cpu() || (address & (size - 1)) == 0, op, "`", argument.name,
             "` is not aligned to its element size of ", size, " bytes");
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
