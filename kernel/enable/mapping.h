// A call that maps elements one for one.
#pragma once

#include "../add.h"
#include "add2/functors/moves.h"
#include "context.h"
#include "gains.h"

namespace add2::enable {

// The dimension along which a tensor has its smallest step, counted from the end; 0 if it has none.
inline int64_t fastest_dim(const Tensor& tensor) {
  int64_t fastest = 0;
  for (int64_t d = -1; d >= -tensor.dim(); --d) {
    const bool moves = tensor.size(d) > 1 && tensor.stride(d) != 0;
    if (moves && (fastest == 0 || tensor.stride(d) < tensor.stride(fastest))) fastest = d;
  }
  return fastest;
}

// Its constructor throws if the call is wrong.
class Mapping {
 public:
  Mapping(const CallContext& context, c10::ArrayRef<Argument> inputs, at::ScalarType common)
      : context_(context),
        inputs_(inputs),
        out_{"out", context.out ? *context.out : inputs[0].tensor},
        call_(context.rule.name, inputs, common, context.out ? &out_ : nullptr),
        numel_(c10::multiply_integers(call_.shape())) {}

  const Call& call() const { return call_; }

  // Whether every operand is one stretch of memory with its elements in the same order.
  bool is_dense() const {
    const Tensor& model = context_.out
                              ? *context_.out
                              : inputs_[call_.is_constant(inputs_[0]) && inputs_.size() > 1].tensor;
    if (call_.is_simple()) return model.is_contiguous();
    return model.is_non_overlapping_and_dense() &&
           std::all_of(inputs_.begin(), inputs_.end(), [&](const Argument& input) {
             return call_.is_constant(input) || (input.tensor.sizes() == model.sizes() &&
                                                 input.tensor.strides() == model.strides());
           });
  }

  template <class Op>
  Taken run(const Op& op, Work work = Work::Light, Elements elements = Elements::Values) const {
    if (numel_ == 0) return std::nullopt;
    if (minds_speed() && !gains(work)) return std::nullopt;
    // torch warns as it resizes an `out` that holds something.
    if (context_.out && (call_.may_race() || (context_.out->sizes() != call_.shape() &&
                                              (context_.in_place || context_.out->numel() > 0)))) {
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
    if (!context_.has_kernel<Op>(key, is_large && (casts() || !is_dense())) ||
        !context_.is_trusted())
      return std::nullopt;

    const Tensor result = context_.out ? *context_.out : call_.new_output(call_.dtype());
    if (context_.out) call_.resize_out();  // The dispatcher bumps its version.
    context_.launch(call_.plan(result, elements), op);
    return result;
  }

 private:
  at::ScalarType out_dtype() const {
    return context_.out ? context_.out->scalar_type() : call_.dtype();
  }

  bool casts() const {
    const auto is_cast = [&](const Argument& x) {
      return x.tensor.dim() > 0 && !x.is_mask && x.tensor.scalar_type() != call_.dtype();
    };
    return out_dtype() != call_.dtype() || std::any_of(inputs_.begin(), inputs_.end(), is_cast);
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
      if (across == along || across == 0) continue;
      const int64_t side = std::min(input.tensor.size(across), model.size(along));
      shortest = shortest ? std::min(shortest, side) : side;
    }
    return shortest;
  }

  bool gains(Work work) const {
    const auto is_whole = [&](const Argument& x) {
      return x.tensor.numel() == 1 ||
             (x.tensor.numel() == numel_ && x.tensor.is_non_overlapping_and_dense());
    };
    const Traits traits{work,
                        int(inputs_.size()),
                        numel_,
                        int64_t(c10::elementSize(call_.dtype())),
                        casts(),
                        is_dense(),
                        is_whole(out_) && std::all_of(inputs_.begin(), inputs_.end(), is_whole),
                        shortest_transposed_side()};
    return context_.device.is_cuda() ? gains_on_gpu(traits) : gains_on_cpu(traits);
  }

  const CallContext& context_;
  c10::ArrayRef<Argument> inputs_;
  Argument out_;
  Call call_;
  int64_t numel_;
};

}  // namespace add2::enable
