// An offer to map elements one for one: whether that gains time, and running it.
#pragma once

#include "../add.h"
#include "add2/cpu/tuning.h"
#include "add2/cuda/tuning.h"
#include "add2/functors/moves.h"
#include "offer.h"

namespace add2::takeover {

// The dimension along which a tensor has its smallest step, counted from the end; 0 if it has none.
inline int64_t fastest_dim(const Tensor& tensor) {
  int64_t fastest = 0;
  for (int64_t d = -1; d >= -tensor.dim(); --d) {
    const bool moves = tensor.size(d) > 1 && tensor.stride(d) != 0;
    if (moves && (fastest == 0 || tensor.stride(d) < tensor.stride(fastest))) fastest = d;
  }
  return fastest;
}

inline int64_t smallest_step(const Tensor& tensor) {
  const int64_t fastest = fastest_dim(tensor);
  return fastest == 0 ? 0 : tensor.stride(fastest);
}

inline bool has_gaps(const Tensor& tensor) { return span_of(tensor) > tensor.numel(); }

// Its constructor throws if the call is wrong.
class Mapping {
 public:
  Mapping(const Offer& offer, c10::ArrayRef<Argument> inputs, at::ScalarType common)
      : offer_(offer),
        inputs_(inputs),
        out_{"out", offer.out ? *offer.out : inputs[0].tensor},
        call_(offer.row.name, inputs, common, offer.out ? &out_ : nullptr),
        numel_(c10::multiply_integers(call_.shape())) {}

  const Call& call() const { return call_; }

  // Whether every operand is one stretch of memory with its elements in the same order.
  bool is_dense() const {
    const Tensor& model = offer_.out
                              ? *offer_.out
                              : inputs_[call_.is_constant(inputs_[0]) && inputs_.size() > 1].tensor;
    if (call_.is_simple()) return model.is_contiguous();
    return model.is_non_overlapping_and_dense() &&
           std::all_of(inputs_.begin(), inputs_.end(), [&](const Argument& input) {
             return call_.is_constant(input) || (input.tensor.sizes() == model.sizes() &&
                                                 input.tensor.strides() == model.strides());
           });
  }

  // Such a call fills the GPU once at most, and each thread has eight results or more in a row to
  // wait for. Only cheap arithmetic can afford that.
  bool is_small_for_a_gpu() const {
    return offer_.device.is_cuda() && numel_ <= cuda::tuning::kShiftedAbove;
  }

  // Whether an input has gaps between its elements, in a call that the cache can hold. Costly
  // arithmetic then takes up to 1.15 of torch's time.
  bool gathers_from_cache() const {
    return bytes() < cuda::tuning::kBackwardsBytes &&
           any_input([](auto& x) { return smallest_step(x) > 1; });
  }

  // Among the full-size inputs that lie across the result; 0 if there are none.
  int64_t shortest_transposed_side() const {
    const Tensor& model = out_.tensor;
    if (model.numel() != numel_ || (call_.is_simple() && model.is_contiguous())) return 0;
    const int64_t along = fastest_dim(model);
    int64_t shortest = 0;
    for (const Argument& input : inputs_) {
      if (input.tensor.numel() != numel_) continue;
      const int64_t across = fastest_dim(input.tensor);
      if (across == along) continue;
      const int64_t side = std::min(input.tensor.size(across), model.size(along));
      shortest = shortest ? std::min(shortest, side) : side;
    }
    return shortest;
  }

  // torch's kernel transposes well enough where the cache holds the call, or a side is too short
  // for tiles. With three inputs, ours then takes up to 1.3 of its time.
  bool has_an_easy_transpose() const {
    if (!offer_.device.is_cuda() || numel_ <= kHostBoundElements) return false;
    const int64_t side = shortest_transposed_side();
    return side > 0 &&
           (bytes() < cuda::tuning::kBackwardsBytes || side < cuda::tuning::kMinTileExtent);
  }

  bool reads_gaps() const { return any_input(has_gaps); }

  bool casts() const {
    return out_dtype() != call_.dtype() || any_input([&](auto& x) { return is_cast(x); });
  }

  template <class Op>
  Taken run(const Op& op, Elements elements = Elements::Values) const {
    if (numel_ == 0) return std::nullopt;
    if (minds_speed() && !(offer_.device.is_cuda() ? gains_on_gpu<Op>() : gains_on_cpu<Op>()))
      return std::nullopt;
    // torch warns as it resizes an `out` that holds something.
    if (offer_.out && (call_.may_race() || (offer_.out->sizes() != call_.shape() &&
                                            (offer_.in_place || offer_.out->numel() > 0)))) {
      return std::nullopt;
    }
    cuda::Key key{engine_dtype(call_.dtype(), elements), {engine_dtype(out_dtype(), elements)}};
    for (size_t i = 0; i < inputs_.size(); ++i) {
      key.stored[1 + i] = call_.is_constant(inputs_[i])
                              ? key.common
                              : engine_dtype(inputs_[i].tensor.scalar_type(), elements);
    }
    const bool is_large = numel_ > cuda::tuning::kCompiledAbove;
    if (!is_large && minds_speed() && call_.shape().size() > cuda::kUsualRank) return std::nullopt;
    if (!offer_.has_kernel<Op>(key, is_large && (casts() || !is_dense())) || !offer_.is_trusted())
      return std::nullopt;

    const Tensor result = offer_.out ? *offer_.out : call_.new_output(call_.dtype());
    if (offer_.out) call_.resize_out();  // The dispatcher bumps its version.
    offer_.launch(call_.plan(result, elements), op);
    return result;
  }

 private:
  // Up to here a GPU is done before the host has made the next call.
  static constexpr int64_t kHostBoundElements = 1 << 16;

  int64_t bytes() const { return numel_ * c10::elementSize(call_.dtype()); }

  at::ScalarType out_dtype() const {
    return offer_.out ? offer_.out->scalar_type() : call_.dtype();
  }

  template <class Predicate>
  bool any_input(const Predicate& holds) const {
    return std::any_of(inputs_.begin(), inputs_.end(), [&](auto& x) { return holds(x.tensor); });
  }

  // A mask counts too.
  bool is_cast(const Tensor& input) const {
    return input.dim() > 0 && input.scalar_type() != call_.dtype();
  }

  // On dense operands of one dtype torch is at the limit too. We gain the host's time on small
  // ones, and the cache's help on those that are walked backwards and far outgrow it. In between it
  // is a loss of up to a fifth, and so it is for elements of 8 bytes in any layout.
  //
  // add has more kernels. It alone keeps up on misaligned operands, and it draws in between, until
  // it crowds the cache: there a repeated call loses a third.
  template <class Op>
  bool gains_on_gpu() const {
    constexpr bool kIsAdd = std::is_same_v<Op, Add>;
    if (!kIsAdd && is_misaligned() && !casts() && is_dense()) return false;
    if (numel_ <= kHostBoundElements || casts()) return true;
    if (bytes() >= cuda::tuning::kBackwardsBytes)
      return kIsAdd || bytes() >= 2 * cuda::tuning::kBackwardsBytes || !is_dense();
    const bool is_a_draw = kIsAdd && !cuda::tuning::crowds_cache(bytes(), Op::kOperands * bytes());
    return c10::elementSize(call_.dtype()) < 8 && (is_a_draw || !is_dense());
  }

  bool is_misaligned() const {
    return any_input([](auto& x) { return x.is_cuda() && Range(x, 0).begin % cuda::kPackBytes; });
  }

  // torch's CPU kernels select one element at a time, cast an input by copying it, and walk a
  // transposed one a line for each element. Gaps cost us a copy of our own.
  template <class Op>
  bool gains_on_cpu() const {
    const bool is_large = numel_ > cpu::tuning::kGrainElements;
    if (std::is_same_v<Op, Where>) return !cpu_selection_loses(is_large);
    if (numel_ <= cpu::tuning::kTakenSmall)
      return Op::kInputs > 1 && (casts() || call_.is_simple());
    const int64_t side = shortest_transposed_side();
    if (side > 0 && cpu_transpose_loses(side, /*computes=*/Op::kInputs > 1)) return false;
    if (side > 0 && is_large) return true;
    return Op::kInputs > 1 && !c10::isComplexType(call_.dtype()) && !reads_gaps() &&
           !any_input([&](auto& x) { return repeats_along_short_rows(x); }) &&
           any_input([&](auto& x) { return is_cheaply_cast(x) && x.numel() == numel_; });
  }

  // With int64 cast to a float, a call runs at as little as 0.8x.
  bool is_cheaply_cast(const Tensor& input) const {
    return is_cast(input) && input.scalar_type() != at::kLong;
  }

  // Copying operands into line can cost twice what torch takes for a mask that it predicts well,
  // as it does one that is small or repeats.
  bool cpu_selection_loses(bool is_large) const {
    const bool mask_repeats = inputs_[0].tensor.numel() < numel_;
    if ((!is_large || mask_repeats) && reads_gaps()) return true;
    if (!is_large && shortest_transposed_side() > 0) return true;
    return any_input([&](auto& x) {
      return has_tiny_blocks(x) || (x.element_size() >= 4 && smallest_step(x) > 1);
    });
  }

  // Elements of 16 bytes draw at best. A copy into rows with gaps, as in `pad`, runs at as little
  // as 0.6x. Other copies of a matrix win, since torch makes those on one thread.
  bool cpu_transpose_loses(int64_t side, bool computes) const {
    const int64_t size = c10::elementSize(call_.dtype());
    if (side < cpu::tuning::kTakenSide || size > 8) return true;
    if (!computes && offer_.out && has_gaps(*offer_.out)) return true;
    if (!computes && call_.shape().size() == 2) return false;
    return (size >= 4 && side < cpu::tuning::kTakenWideSide) ||
           (size >= 8 && bytes() < cpu::tuning::kTakenWidestBytes);
  }

  // Such as [n, 1] on [n, 16]. The CPU writes out every repeat, and runs at as little as 0.4x.
  bool repeats_along_short_rows(const Tensor& input) const {
    if (input.numel() == 1) return false;
    int64_t row = 1;
    for (int64_t d = -1; input.size(d) == 1; --d) row *= call_.shape().end()[d];
    return row > 1 && row < cpu::tuning::kRepeatedRowElements;
  }

  // Such as a [16, 1] mask on [n, 16, 3]. The CPU then walks across the rows, at 0.4x to 1.0x.
  bool has_tiny_blocks(const Tensor& input) const {
    int64_t block = 1, held = 1;
    for (int64_t d = -1; held < input.numel(); --d) {
      block *= call_.shape().end()[d];
      held *= input.size(d);
    }
    return held < block && block < cpu::tuning::kSmallestBlock && numel_ > cpu::tuning::kTakenSmall;
  }

  const Offer& offer_;
  c10::ArrayRef<Argument> inputs_;
  Argument out_;
  Call call_;
  int64_t numel_;
};

}  // namespace add2::takeover
