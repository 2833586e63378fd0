// The operators that pick elements of rows by an index, and their gradients. Picking from a lazy
// tensor computes only what is picked. That is how a language model's loss comes to store neither
// its logits in float32 nor its log-probabilities.
#pragma once

#include "long_rows.h"

namespace add2::fuse {

class GatherAndLoss : public LongRows {
 public:
  using LongRows::LongRows;

  // gather(self, dim, index, sparse_grad)
  bool gather() {
    const Tensor &self = tensor(0), &index = tensor(2);
    if (!is_last(1, self)) return false;
    if (has_long_lazy_rows(self) && is_column_of(index, self)) return finish(picked(self, index));
    return gather_for_batch();
  }

  // nll_loss_forward(self, target, weight, reduction, ignore_index). The sum over the rows is
  // torch's own, of a matrix with one column.
  bool nll_loss() {
    if (!has_long_lazy_rows(tensor(0)) || !are_targets(1, tensor(0))) return false;
    const Targets targets(tensor(1), arguments_[4].toInt());
    const Tensor column = picked(tensor(0), targets.classes.unsqueeze(1));
    if (!column.defined()) return false;
    const auto [loss, count] = at::nll_loss_forward(column, targets.of_one_column, {},
                                                    arguments_[3].toInt(), Targets::kIgnored);
    return results = {loss, count}, true;
  }

  // nll_loss_backward(grad, self, target, weight, reduction, ignore_index, total_weight)
  bool nll_loss_backward() {
    const Tensor& self = tensor(1);
    if (!has_long_lazy_rows(self) || !are_targets(2, self)) return false;
    Tape::get().flush_for({&tensor(0), &tensor(2), &tensor(6)}, {});
    const Targets targets(tensor(2), arguments_[5].toInt());
    const Tensor shares =
        at::nll_loss_backward(tensor(0), self.new_empty({self.size(0), 1}), targets.of_one_column,
                              {}, arguments_[4].toInt(), Targets::kIgnored, tensor(6));
    return finish(one_hot(targets.classes.unsqueeze(1), shares, self.size(1)));
  }

  // gather_backward(grad, self, dim, index, sparse_grad)
  bool gather_backward() {
    const Tensor &grad = tensor(0), &self = tensor(1), &index = tensor(3);
    if (!has_long_lazy_rows(self) || !is_last(2, self) || !is_column_of(index, self) ||
        arguments_[4].toBool())
      return false;
    if (!is_recordable(grad) || grad.sizes() != index.sizes()) return false;
    Tape::get().flush_for({&grad, &index}, {});
    return finish(
        one_hot(index.contiguous(), grad.contiguous() + 0, self.size(-1)));  // As 0 + -0 is 0.
  }

  // _log_softmax_backward_data(grad, output, dim, input_dtype), of a gradient whose sums are known.
  bool log_softmax_backward() {
    const Tensor &grad = tensor(0), &output = tensor(1);
    if (!has_long_lazy_rows(grad) || !is_last(2, grad) || !is_recordable(output) ||
        output.sizes() != grad.sizes())
      return false;
    const Step& step = *LazyTensor::of(grad)->lazy_storage()->node->step;
    if (!step.row_sums.defined() || step.result.sizes.back() != grad.size(-1) ||
        output.scalar_type() != grad.scalar_type())
      return false;
    const Tensor known_sums = step.row_sums;
    const auto run = [&](Arguments arguments) {
      const Tensor& own = arguments[0].toTensor();
      const Tensor sums = ((own.is_same(grad) ? known_sums : own.sum(-1)).to(at::kFloat) + 0)
                              .view(with_one_column(own.sizes()));
      return Results{recorded([&] {
        return at::addcmul(own, -arguments[1].toTensor().to(at::kFloat).exp(), sums)
            .to(arguments[3].toScalarType());
      })};
    };
    const auto probe = [&] {
      const Tensor scores = values_like(grad, {9, grad.size(-1)}, 1).log_softmax(-1);
      const Tensor one_each = at::zeros_like(scores);
      one_each.diagonal().copy_(values_like(grad, {9}, 2));
      return torch::jit::Stack{one_each, scores, -1, arguments_[3]};
    };
    return run_if_trusted({grad.size(-1), int(arguments_[3].toScalarType())}, run, probe);
  }

 private:
  static bool is_index(const Tensor& index, const Tensor& of) {
    return is_recordable(index) && index.scalar_type() == at::kLong &&
           index.device() == of.device();
  }

  static bool is_column_of(const Tensor& index, const Tensor& of) {
    return is_index(index, of) && index.sizes() == at::IntArrayRef(with_one_column(of.sizes()));
  }

  // The next argument, the weights of the classes, must be absent.
  bool are_targets(int i, const Tensor& of) const {
    const bool has_weights = arguments_[i + 1].isTensor() && tensor(i + 1).defined();
    return !has_weights && of.dim() == 2 && is_index(tensor(i), of) &&
           tensor(i).sizes() == at::IntArrayRef(of.size(0));
  }

  // ---- Picking one element of each row

  struct Targets {
    static constexpr int64_t kIgnored = -1;

    Targets(const Tensor& given, int64_t ignored) {
      Tape::get().flush_for({&given}, {});
      const Tensor is_ignored = given == ignored;
      classes = given.masked_fill(is_ignored, 0);
      of_one_column = at::zeros_like(given).masked_fill_(is_ignored, kIgnored);
    }

    Tensor classes, of_one_column;
  };

  // Undefined unless the lazy tensor is pointwise throughout. Its steps are then run on the picked
  // elements of their inputs. An index that is out of range is torch's error, in `gather`.
  static Tensor picked(const Tensor& lazy, const Tensor& index) {
    Tape::get().flush_for({&index}, {});
    if (!LazyTensor::of(lazy)) return {};
    const NodePointer root = Tape::get().to_compute(*LazyTensor::of(lazy));
    const Tensor column = picked(*root, lazy.size(-1), index.contiguous());
    return column.defined() ? column.view(index.sizes()) : column;
  }

  static Tensor picked(const Node& node, int64_t length, const Tensor& index) {
    constexpr int kMaxDepth = 12;
    const Step& step = *node.step;
    const at::IntArrayRef sizes = step.result.sizes;
    if (!std::holds_alternative<Pointwise>(step.formula) || step.invocation->is_rowwise ||
        step.invocation->target >= 0 || step.depth > kMaxDepth || sizes.empty() ||
        sizes.back() != length || !is_in_order(step.result, step.result.numel())) {
      return {};
    }
    const Tensor own_index = index.view(with_one_column(sizes));
    std::vector<Tensor> operands;
    for (const Operand& operand : step.operands) {
      const Layout& layout = operand.layout;
      if (layout.sizes.empty() || layout.sizes.back() == 1) {
        operands.push_back(layout.on(Tape::get().storage_of(operand.node)));
      } else if (!operand.node->step) {
        operands.push_back(layout.on(operand.node->storage).expand(sizes).gather(-1, own_index));
      } else {
        const bool is_whole = is_in_order(layout, step.result.numel()) &&
                              operand.node->step->result.numel() == layout.numel();
        const Tensor column = is_whole ? picked(*operand.node, length, index) : Tensor();
        if (!column.defined() || column.scalar_type() != layout.dtype) return {};
        operands.push_back(column.view(own_index.sizes()));
      }
    }
    return invoke(*step.invocation, step.operands, [&](size_t i) { return operands[i]; }, {})[0]
        .toTensor();
  }

  static bool is_in_order(const Layout& layout, int64_t numel) {
    return layout.numel() == numel &&
           layout.is_same(
               {layout.dtype, layout.sizes, at::DimVector(c10::contiguous_strides(layout.sizes))});
  }

  // Rows that are zero but for one value each.
  static Tensor one_hot(const Tensor& index, const Tensor& values, int64_t length) {
    const Tensor columns = at::arange(length, index.options().dtype(at::kInt)),
                 places = index.to(at::kInt);
    Tensor rows = recorded([&] { return at::where(columns == places, values, 0); });
    if (const auto* lazy = LazyTensor::of(rows))
      lazy->lazy_storage()->node->step->row_sums = values;
    return rows;
  }

  // ---- One index for a whole batch

  static constexpr int kThreads = 256, kItems = 8;  // For a block, and for a thread.

  bool gather_for_batch() {
    const Tensor &self = tensor(0), &index = tensor(2);
    if (!self.is_cuda() || !is_dense_float(self) || !is_index(index, self) || self.dim() < 2 ||
        index.dim() != self.dim() ||
        with_one_column(index.sizes()) != with_one_column(self.sizes()) ||
        std::max(self.numel(), index.numel()) >= INT32_MAX)
      return false;
    const int64_t places = c10::multiply_integers(index.sizes().slice(batch_rank(index)));
    if (index.numel() < kItems * places || is_small(index)) return false;
    const int packed = cuda::kPackBytes / self.element_size(), width = places % packed ? 1 : packed;
    const auto run = [&](Arguments arguments) {
      return Results{gathered(arguments[0].toTensor(), arguments[2].toTensor(), width)};
    };
    const auto probe = [&] {
      const Tensor columns = probe_values({8, 50}, at::kLong, 1).bitwise_and(63).to(self.device());
      return torch::jit::Stack{values_like(self, {11, 8, 64}, 0), -1, columns.expand({11, 8, 50}),
                               false};
    };
    return run_if_trusted({width}, run, probe);
  }

  // Its leading dimensions along which it is broadcast.
  static int64_t batch_rank(const Tensor& index) {
    int64_t rank = 0;
    while (rank + 1 < index.dim() && (index.stride(rank) == 0 || index.size(rank) == 1)) ++rank;
    return rank;
  }

  static Tensor gathered(const Tensor& self, const Tensor& index, int width) {
    Tape::get().flush_for({&self, &index}, {});
    const int64_t rank = batch_rank(index);
    const Tensor shared =
        index.as_strided(index.sizes().slice(rank), index.strides().slice(rank)).contiguous();
    const Tensor result = allocate(index.sizes(), {}, self.scalar_type(), self.device());
    const uint32_t batch = index.numel() / shared.numel(), length = index.size(-1);
    const int64_t threads = shared.numel() / width * ceil_div(batch, kItems);
    kernel("gather.h", "gather", self.scalar_type(), {width, kItems, kThreads})
        .start(self.device(), {ceil_div(threads, kThreads), kThreads}, result.data_ptr(),
               self.const_data_ptr(), shared.const_data_ptr(), batch,
               uint32_t(shared.numel() / length), uint32_t(self.size(-1)), length);
    return result;
  }
};

}  // namespace add2::fuse
