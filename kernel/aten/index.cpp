// The operators that load by an index, and their gradients. Picking from a lazy tensor computes
// only what is picked. That is how a language model's loss comes to store neither its logits in
// float32 nor its log-probabilities.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

// On the CPU a bad index must raise at once, so only a GPU's loads are deferred. A small one gains
// nothing unless it spares a large source its memory.
bool may_load(Lowering& l, const Tensor& self, const Tensor& index) {
  const int64_t dim = l.arguments[1].toInt();
  return self.is_cuda() && -self.dim() <= dim && dim < self.dim() && l.add_operand(0, self) &&
         l.add_operand(2, index) && span_of(self) < INT32_MAX &&
         (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
}

// `index` has the result's sizes.
bool load(Lowering& l, const Tensor& self, Layout index) {
  const int64_t dim = at::maybe_wrap_dim(l.arguments[1].toInt(), self.dim());
  const bool spares_source = LazyTensor::of(self) && !is_small(self, /*millions=*/1);
  if (index.numel() >= INT32_MAX ||
      (minds_speed() && index.numel() < cuda::tuning::kCompiledAbove && !spares_source))
    return false;
  Layout source{self.scalar_type(), index.sizes, at::DimVector(self.strides())},
      result = Layout::dense(source.dtype, index.sizes);
  source.strides[dim] = 0;
  return l.make(Gather{std::move(source), std::move(index), self.size(dim), self.stride(dim)},
                std::move(result));
}

// An index that a whole batch shares is loaded once for each item, and in int64 that can be more
// traffic than the data itself. So such an index is stored in int16, and widened in the kernel. A
// value that was out of range stays so.
void narrow_shared_index(Lowering& l, const Tensor& index, int64_t size) {
  constexpr int64_t kFewestUses = 8;
  if (size > INT16_MAX || index.stride(-1) == 0 || is_small(index, /*millions=*/8)) return;
  at::DimVector distinct(index.sizes());
  for (int64_t d = 0; d < index.dim(); ++d) distinct[d] = index.stride(d) ? distinct[d] : 1;
  if (index.numel() < kFewestUses * c10::multiply_integers(distinct)) return;
  const Tensor widened = recorded([&] {
    const Tensor clamped = index.as_strided(distinct, index.strides()).clamp(-1, size);
    const Tensor narrow = clamped.to(at::dtype(at::kShort), /*non_blocking=*/false, /*copy=*/false,
                                     at::MemoryFormat::Contiguous);
    if (const auto* lazy = LazyTensor::of(narrow))  // Or the kernel would inline the narrowing.
      std::get<Pointwise>(lazy->lazy_storage()->node->step->formula).is_costly = true;
    return narrow.to(at::kLong).expand(index.sizes());
  });
  l.replace_operand(1, widened);
}

// Whether the operator is worth lowering for a table of scores: one with long rows.
bool has_many_classes(const Tensor& scores) {
  constexpr int64_t kFewestClasses = 1025;
  return is_dense_float(scores) && scores.dim() >= 2 && kFewestClasses <= scores.size(-1) &&
         scores.size(-1) < INT32_MAX && !is_small(scores, /*millions=*/1);
}

bool is_index(const Tensor& index, const Tensor& of) {
  return is_recordable(index) && index.scalar_type() == at::kLong && index.device() == of.device();
}

// The next argument, the weights of the classes, must be absent.
bool are_targets(const Lowering& l, int i, const Tensor& scores) {
  return has_many_classes(scores) && !l.has(i + 1) && scores.dim() == 2 &&
         is_index(l.tensor(i), scores) && l.tensor(i).sizes() == at::IntArrayRef(scores.size(0));
}

// The loss itself is torch's own, of a matrix that has only the picked column.
struct Targets {
  static constexpr int64_t kIgnored = -1;

  Targets(const Tensor& given, int64_t ignored) {
    const Tensor is_ignored = given == ignored;
    classes = given.masked_fill(is_ignored, 0).unsqueeze(1);
    of_one_column = is_ignored.to(at::kLong).mul(kIgnored);
  }

  Tensor classes, of_one_column;
};

// Rows that are zero but for one value each.
Tensor one_hot(const Tensor& index, const Tensor& values, int64_t length) {
  Tensor rows = at::where(at::arange(length, index.options().dtype(at::kInt)) == index.to(at::kInt),
                          values, 0);
  if (const auto* lazy = LazyTensor::of(rows)) lazy->lazy_storage()->node->step->row_sums = values;
  return rows;
}

}  // namespace

// gather(self, dim, index, sparse_grad)
bool gather(Lowering& l) {
  const Tensor &self = l.tensor(0), &index = l.tensor(2);
  if (!may_load(l, self, index) || index.dim() != self.dim() || index.scalar_type() != at::kLong)
    return false;
  const int64_t dim = at::maybe_wrap_dim(l.arguments[1].toInt(), self.dim());
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (d != dim && index.size(d) > self.size(d)) return false;
  }
  l.gains_alone = true;
  if (index.dim() > 1) narrow_shared_index(l, index, self.size(dim));
  return load(l, self, Layout::of(*l.operands[1].second));
}

// index_select(self, dim, index)
bool index_select(Lowering& l) {
  const Tensor &self = l.tensor(0), &index = l.tensor(2);
  if (!may_load(l, self, index) || index.dim() != 1) return false;
  const int64_t dim = at::maybe_wrap_dim(l.arguments[1].toInt(), self.dim());
  Layout spread{index.scalar_type(), at::DimVector(self.sizes()), at::DimVector(self.dim(), 0)};
  spread.sizes[dim] = index.size(0), spread.strides[dim] = index.stride(0);
  return load(l, self, std::move(spread));
}

// gather_backward(grad, self, dim, index, sparse_grad), of one element from each row
bool gather_backward(Lowering& l) {
  const Tensor &grad = l.tensor(0), &self = l.tensor(1), &index = l.tensor(3);
  if (!has_many_classes(self) || !l.is_last_dim(2, self) || !is_index(index, self) ||
      l.arguments[4].toBool() || index.dim() != self.dim() || index.size(-1) != 1 ||
      !is_recordable(grad) || grad.sizes() != index.sizes() ||
      index.sizes().slice(0, self.dim() - 1) != self.sizes().slice(0, self.dim() - 1))
    return false;
  // torch adds the gradient to zeros, and 0 + -0 is 0. Its atomic addition also flushes a subnormal
  // float to zero, which its deterministic kernel does not.
  const bool flushes =
      grad.scalar_type() == at::kFloat && !at::globalContext().deterministicAlgorithms();
  return l.finish({recorded([&] {
    const Tensor values = grad.reshape({-1, 1}).contiguous() + 0;
    const Tensor rows = one_hot(
        index.reshape({-1, 1}).contiguous(),
        flushes ? values.masked_fill(values.abs() < std::numeric_limits<float>::min(), 0) : values,
        self.size(-1));
    return at::_unsafe_view(rows, self.sizes());
  })});
}

// nll_loss_forward(self, target, weight, reduction, ignore_index)
bool nll_loss(Lowering& l) {
  const Tensor& self = l.tensor(0);
  if (!LazyTensor::of(self) || !are_targets(l, 1, self)) return false;
  const auto [loss, count] = recorded([&] {
    const Targets targets(l.tensor(1), l.arguments[4].toInt());
    return at::nll_loss_forward(self.gather(1, targets.classes), targets.of_one_column, {},
                                l.arguments[3].toInt(), Targets::kIgnored);
  });
  return l.finish({loss, count});
}

// nll_loss_backward(grad, self, target, weight, reduction, ignore_index, total_weight)
bool nll_loss_backward(Lowering& l) {
  const Tensor& self = l.tensor(1);
  if (!are_targets(l, 2, self)) return false;
  return l.finish({recorded([&] {
    const Targets targets(l.tensor(2), l.arguments[5].toInt());
    const Tensor shares =
        at::nll_loss_backward(l.tensor(0), self.new_empty({self.size(0), 1}), targets.of_one_column,
                              {}, l.arguments[4].toInt(), Targets::kIgnored, l.tensor(6));
    return one_hot(targets.classes, shares, self.size(1));
  })});
}

}  // namespace add2::fuse::lower
