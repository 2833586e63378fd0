// Which calls enable() takes, of those for which it has torch's bits. The rules are few on purpose:
// they serve the calls that models make, and a rare call may lose a tenth.
#pragma once

#include "add2/cpu/tuning.h"
#include "add2/cuda/tuning.h"
#include "rule.h"

namespace add2::enable {

enum class Work {
  Light,
  Heavy,     // A division, an activation, or three tensors.
  Selecting  // Heavy on a GPU.
};

// What the rules know of a call that maps elements one for one.
struct Traits {
  Work work;
  int inputs;
  int64_t numel, element_bytes;
  bool casts;
  bool is_dense;         // Every operand is one stretch of memory, with its elements in one order.
  bool has_whole_parts;  // Every operand is one number, or of full size and without gaps.
  int64_t shortest_transposed_side;  // 0 without a transpose.

  int64_t bytes() const { return numel * element_bytes; }
};

// Large calls on whole operands that select, transpose, or compute on mixed dtypes. torch's kernels
// select one element at a time, walk a transposed input a line for each element, and cast an input
// by copying it.
inline bool gains_on_cpu(const Traits& call) {
  constexpr int64_t kShortestSide = 32;
  if (call.numel <= cpu::tuning::kGrainElements || !call.has_whole_parts || call.element_bytes > 4)
    return false;
  if (call.shortest_transposed_side) return call.shortest_transposed_side >= kShortestSide;
  return call.work == Work::Selecting || (call.casts && call.inputs > 1);
}

inline bool gains_on_gpu(const Traits& call) {
  using namespace cuda::tuning;
  const bool outgrows_cache = call.bytes() >= kBackwardsBytes;
  // Costly arithmetic is no faster here. It pays only where torch wastes much memory traffic.
  if (call.work != Work::Light) {
    const int64_t side = call.shortest_transposed_side;
    return call.numel > kCompiledAbove && (call.casts || !call.is_dense) &&
           (side == 0 || (outgrows_cache && side >= kTileSide));
  }
  // Up to here a GPU is done before the host has made the next call, which costs us less.
  constexpr int64_t kHostBoundElements = 1 << 16;
  if (call.numel <= kHostBoundElements || call.casts) return true;
  // torch is at the limit on dense operands, and close to it on elements of 8 bytes. Far beyond the
  // cache, walking backwards still gains a little.
  if (call.is_dense) return call.bytes() >= 2 * kBackwardsBytes;
  return call.element_bytes < 8 || outgrows_cache;
}

// Spots the commonest call that gains nothing, before anything else is worked out for it: one on
// contiguous tensors of one shape and dtype.
class Likeness {
 public:
  void add(const Tensor& x) {
    if (x.dim() == 0 && x.is_cpu()) return;
    if (!first_) first_ = &x;
    are_alike_ = are_alike_ && x.is_contiguous() && x.dtype() == first_->dtype() &&
                 x.sizes() == first_->sizes();
  }

  bool is_hopeless() const {
    if (!first_ || !are_alike_) return false;
    const Traits call{
        Work::Light, 2, first_->numel(), first_->element_size(), /*casts=*/false, /*is_dense=*/true,
        true,        0};
    return first_->is_cpu() || !gains_on_gpu(call);
  }

 private:
  const Tensor* first_ = nullptr;
  bool are_alike_ = true;
};

// A result that is put together from blocks, as by `cat` and `pad`. torch takes one launch for it,
// and on the CPU memcpy. With short rows, each of our launches would write a part of every sector.
inline bool gains_by_blocks(at::Device device, int64_t numel, int64_t element_bytes,
                            int64_t launches, int64_t row_bytes) {
  constexpr int64_t kLaunchBytes = 8 << 20, kRowBytes = 384;
  if (device.is_cpu() || element_bytes >= 8) return false;
  return launches == 1 ||
         (numel * element_bytes >= launches * kLaunchBytes && row_bytes >= kRowBytes);
}

// torch joins contiguous parts at the limit, up to four dimensions.
inline bool gains_by_joining(c10::ArrayRef<const Tensor*> parts, int64_t launches) {
  const auto is_easy = [](const Tensor* part) { return part->is_contiguous() && part->dim() <= 4; };
  return launches == 1 || !std::all_of(parts.begin(), parts.end(), is_easy);
}

// A norm or a softmax goes through the scheduler, which costs a slow host about 30 microseconds
// more than torch's way does. So such a call is taken only if it saves the GPU about as much.

// torch's kernels for rows are not far from the limit, unless they have very many short rows: each
// row gets a block or a warp.
inline bool gains_by_rows(const Tensor& input) {
  constexpr int64_t kFewest = 1 << 21, kEnough = 1 << 24, kManyRows = 1 << 16;
  const int64_t numel = input.numel();
  return numel >= kEnough || (numel > kFewest && numel / input.size(-1) >= kManyRows);
}

// Its kernels for the planes of images are slower, and slowest on a few large samples.
inline bool gains_by_planes(const Tensor& input) {
  constexpr int64_t kFewest = 1 << 21, kEnough = 1 << 22, kLargeSample = 1 << 20;
  const int64_t numel = input.numel();
  return numel >= kEnough || (numel > kFewest && numel / input.size(0) >= kLargeSample);
}

}  // namespace add2::enable
