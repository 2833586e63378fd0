// The operators whose rows are too long to stay on the chip: softmax over a vocabulary, and
// group_norm. A kernel of ours finds their statistics at once, and the rest is pointwise. That is
// how a language model's loss comes to store neither its logits in float32 nor its
// log-probabilities.
#pragma once

#include "spelling.h"

namespace add2::fuse {

class LongRows : public Spelling {
 public:
  using Spelling::Spelling;

  // _softmax(self, dim, half_to_float), and _log_softmax
  bool softmax() { return any_softmax(/*is_log=*/false); }
  bool log_softmax() { return any_softmax(/*is_log=*/true); }

  // native_group_norm(input, weight, bias, N, C, HxW, groups, eps)
  bool group_norm() {
    const Tensor& x = tensor(0);
    if (!x.is_cuda() || !is_dense_float(x) || !is_weight(1, x) || !is_weight(2, x) || x.dim() < 3)
      return false;
    const int64_t groups = arguments_[6].toInt(), area = arguments_[5].toInt();
    if (groups < 1 || x.size(1) % groups || area < 2 || x.size(0) * x.size(1) * area != x.numel())
      return false;
    const int64_t length = x.size(1) / groups * area;
    if (length < 512 || length >= INT32_MAX / 2 || x.numel() <= cuda::tuning::kCompiledAbove)
      return false;
    // From 2.16 on, torch's threads take vectors where they can.
    const int packed = cuda::kPackBytes / x.element_size();
    const int vector =
        ADD2_TORCH >= 216 && length % packed == 0 && x.storage_offset() % packed == 0 ? packed : 1;
    const auto run = [&](Arguments arguments) { return normalise_groups(arguments, vector); };
    const auto probe = [&] {
      const int64_t own_area = vector > 1 ? 20'008 : 20'011;
      const Tensor image = values_like(x, {2, 24, own_area}, 0);
      return torch::jit::Stack{
          image, values_like(x, {24}, 1), values_like(x, {24}, 2), 2, 24, own_area, 8, 1e-5};
    };
    return run_if_trusted({vector}, run, probe);
  }

  // gather(self, dim, index, sparse_grad)
  bool gather() {
    const Tensor &self = tensor(0), &index = tensor(2);
    if (!is_long_promise(self) || !is_last(1, self) || !is_column_of(index, self)) return false;
    return finish(picked(self, index));
  }

  // nll_loss_forward(self, target, weight, reduction, ignore_index). The sum over the rows is
  // torch's own, of a matrix with one column.
  bool nll_loss() {
    if (!is_long_promise(tensor(0)) || !are_targets(1, tensor(0))) return false;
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
    if (!is_long_promise(self) || !are_targets(2, self)) return false;
    Tape::get().make_way({&tensor(0), &tensor(2), &tensor(6)}, {});
    const Targets targets(tensor(2), arguments_[5].toInt());
    const Tensor shares =
        at::nll_loss_backward(tensor(0), self.new_empty({self.size(0), 1}), targets.of_one_column,
                              {}, arguments_[4].toInt(), Targets::kIgnored, tensor(6));
    return finish(one_hot(targets.classes.unsqueeze(1), shares, self.size(1)));
  }

  // gather_backward(grad, self, dim, index, sparse_grad)
  bool gather_backward() {
    const Tensor &grad = tensor(0), &self = tensor(1), &index = tensor(3);
    if (!is_long_promise(self) || !is_last(2, self) || !is_column_of(index, self) ||
        arguments_[4].toBool())
      return false;
    if (!is_recordable(grad) || grad.sizes() != index.sizes()) return false;
    Tape::get().make_way({&grad, &index}, {});
    return finish(
        one_hot(index.contiguous(), grad.contiguous() + 0, self.size(-1)));  // As 0 + -0 is 0.
  }

  // _log_softmax_backward_data(grad, output, dim, input_dtype), of a gradient whose sums are known.
  bool log_softmax_backward() {
    const Tensor &grad = tensor(0), &output = tensor(1);
    if (!is_long_promise(grad) || !is_last(2, grad) || !is_recordable(output) ||
        output.sizes() != grad.sizes())
      return false;
    const Step& step = *PromisedTensor::of(grad)->promise()->node->step;
    if (!step.row_sums.defined() || step.result.sizes.back() != grad.size(-1) ||
        output.scalar_type() != grad.scalar_type())
      return false;
    const Tensor sums = (step.row_sums.to(at::kFloat) + 0).view(with_one_column(grad.sizes()));
    return finish(recorded([&] {
      return at::addcmul(grad, -output.to(at::kFloat).exp(), sums).to(arguments_[3].toScalarType());
    }));
  }

 private:
  bool is_last(int i, const Tensor& of) const {
    return arguments_[i].toInt() == -1 || arguments_[i].toInt() == of.dim() - 1;
  }

  static at::DimVector with_one_column(at::IntArrayRef sizes) {
    at::DimVector column(sizes);
    return column.back() = 1, column;
  }

  static bool is_long_promise(const Tensor& x) {
    const auto* const promised = PromisedTensor::of(x);
    return promised && is_dense_float(x) && x.dim() > 1 && x.size(-1) > kLongestShortSoftmax &&
           x.size(-1) < INT32_MAX && x.numel() == promised->promise()->node->step->result.numel();
  }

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

  static CompiledKernel& kernel(const char* name, at::ScalarType dtype,
                                std::optional<int> vector = {}) {
    static auto& all = *new std::map<std::string, CompiledKernel>;
    const std::string full =
        c10::str("add2::cuda::", name, "<add2::Stored", vector ? c10::str(", ", *vector) : "", ">");
    const std::string source =
        c10::str("#include \"add2/device/long_rows.h\"\nnamespace add2 { using Stored = ",
                 add2::name_of(*engine_dtype(dtype)), "; }\n");
    return all.try_emplace(source + full, source, full).first->second;
  }

  // ---- softmax

  bool any_softmax(bool is_log) {
    const Tensor& x = tensor(0);
    if (!x.is_cuda() || !is_dense_float(x) || x.dim() < 2 || !is_last(1, x) ||
        x.storage_offset() != 0)
      return false;
    const int64_t length = x.size(-1);
    if (length <= kLongestShortSoftmax || length >= INT32_MAX / 2 ||
        x.numel() <= cuda::tuning::kCompiledAbove)
      return false;
    if (arguments_[2].toBool() && x.scalar_type() != at::kHalf) return false;
    const Tensor stored = before_widening(x);
    if (Range(stored, 0).begin % cuda::kPackBytes) return false;
    const at::ScalarType dtype = stored.scalar_type();
    const auto run = [&](Arguments arguments) {
      const Tensor& own = arguments[0].toTensor();
      return Results{long_softmax(own, own.is_same(x) ? stored : own.to(dtype), is_log,
                                  arguments[2].toBool())};
    };
    const auto probe = [&] {
      return torch::jit::Stack{values_like(stored, {9, length}, 0).to(x.scalar_type()), -1,
                               arguments_[2]};
    };
    return run_if_trusted({int(dtype), length, arguments_[2].toBool()}, run, probe);
  }

  // If x is only promised, as a cast from 16 bits, the statistics are taken of those. Either way
  // the tensor has its memory.
  static Tensor before_widening(const Tensor& x) {
    if (is_long_promise(x) && x.scalar_type() == at::kFloat) {
      const NodePointer node = PromisedTensor::of(x)->promise()->node;
      if (const View* const copied = node->step->copied()) {
        const View source = *copied;
        Layout widened = source.layout;
        widened.dtype = at::kFloat, widened.offset = 0;
        if (c10::isReducedFloatingType(source.layout.dtype) && widened.is_same(node->step->result))
          return Layout{source.layout.dtype, at::DimVector(x.sizes()), at::DimVector(x.strides()),
                        source.layout.offset}
              .on(Tape::get().storage_of(source.node));
      }
    }
    Tape::get().make_way({&x}, {});
    return x;
  }

  static Tensor long_softmax(const Tensor& x, const Tensor& stored, bool is_log, bool widens) {
    constexpr int64_t kStagedBytes = 49'024;  // Up to here torch stages a row in shared memory.
    const int32_t length = x.size(-1), vector = cuda::kPackBytes / x.element_size();
    const bool ends_in_vectors = length * x.element_size() < kStagedBytes && length % vector == 0;
    const auto column = [&] {
      return allocate(with_one_column(x.sizes()), {}, at::kFloat, x.device());
    };
    const Tensor peaks = column(), sums = column();
    kernel("softmax_statistics", stored.scalar_type(), vector)
        .start(x.device(), {peaks.numel(), 1024}, peaks.data_ptr(), sums.data_ptr(),
               stored.const_data_ptr(), length, ends_in_vectors);
    const Tensor logs = is_log ? sums.log() : Tensor();
    return recorded([&] {
      const Tensor shifted = x.to(at::kFloat) - peaks;
      return (is_log ? shifted - logs : shifted.exp() / sums)
          .to(widens ? at::kFloat : x.scalar_type());
    });
  }

  // ---- Picking one element of each row

  struct Targets {
    static constexpr int64_t kIgnored = -1;

    Targets(const Tensor& given, int64_t ignored) {
      Tape::get().make_way({&given}, {});
      const Tensor is_ignored = given == ignored;
      classes = given.masked_fill(is_ignored, 0);
      of_one_column = at::zeros_like(given).masked_fill_(is_ignored, kIgnored);
    }

    Tensor classes, of_one_column;
  };

  // Undefined unless the promise is pointwise throughout. Its steps are then run on the picked
  // elements of their inputs. An index that is out of range is torch's error, in `gather`.
  static Tensor picked(const Tensor& promised, const Tensor& index) {
    Tape::get().make_way({&index}, {});
    if (!PromisedTensor::of(promised)) return {};
    const NodePointer root = Tape::get().due(*PromisedTensor::of(promised));
    const Tensor column = picked(*root, promised.size(-1), index.contiguous());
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
    if (const auto* promised = PromisedTensor::of(rows))
      promised->promise()->node->step->row_sums = values;
    return rows;
  }

  // ---- group_norm

  static Results normalise_groups(Arguments arguments, int vector) {
    constexpr int kWarps = 16, kMomentsBytes = 12;  // See add2/device/long_rows.h.
    const Tensor &x = arguments[0].toTensor(), &weight = arguments[1].toTensor(),
                 &bias = arguments[2].toTensor();
    Tape::get().make_way({&x, &weight, &bias}, {});
    const int64_t batch = x.size(0), channels = x.size(1), groups = arguments[6].toInt(),
                  count = batch * groups;
    const auto make = [&](at::IntArrayRef sizes, at::ScalarType dtype) {
      return allocate(sizes, {}, dtype, x.device());
    };
    const Tensor parts = make({count, kWarps, kMomentsBytes}, at::kByte);
    const Tensor means = make({batch, groups}, x.scalar_type()),
                 inverses = make({batch, groups}, x.scalar_type());
    at::DimVector per_channel(x.dim(), 1);
    per_channel[0] = batch, per_channel[1] = channels;
    const Tensor a = make(per_channel, at::kFloat), b = make(per_channel, at::kFloat);
    kernel("group_moments", x.scalar_type(), vector)
        .start(x.device(), {count * kWarps, 32}, parts.data_ptr(), x.const_data_ptr(),
               int32_t(x.numel() / count));
    kernel("group_scales", x.scalar_type())
        .start(x.device(), {count, 32}, means.data_ptr(), inverses.data_ptr(), a.data_ptr(),
               b.data_ptr(), parts.data_ptr(), weight.const_data_ptr(), bias.const_data_ptr(),
               int32_t(groups), int32_t(channels / groups), float(arguments[7].toDouble()));
    return {recorded([&] { return at::addcmul(b, x, a).to(x.scalar_type()); }), means, inverses};
  }
};

}  // namespace add2::fuse
