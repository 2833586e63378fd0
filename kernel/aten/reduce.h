// The operators that reduce along the last dimension, as steps: reductions in torch's own order,
// and the pointwise work between them. A row must be short enough to stay on the chip.
//
// torch's order depends on the number of rows, their length and their alignment. A call that it
// would add up in any other way than these is declined.
#pragma once

#include "../defer/tape.h"
#include "pointwise.h"

namespace add2::fuse {

class ReduceLowering {
 public:
  ReduceLowering(const c10::OperatorHandle& op, Arguments arguments, const void* caller)
      : op_(op), arguments_(arguments), caller_(caller) {}

  c10::SmallVector<Tensor, 3> results;

  // native_layer_norm(input, normalized_shape, weight, bias, eps)
  bool layer_norm() {
    // With a bias alone, torch's compiler has contracted some elements and not others.
    if (!is_norm(0, 1, {2, 3}) || (has(3) && !has(2)) || !begin({0, 2, 3})) return false;
    const Operand moments = reduce(order("Moments", 32, 4, 4), {given_[0]}, at::kLong);
    const Operand mean = apply("MeanOfMoments", {moments}, Shape::PerRow, at::kFloat);
    const Operand inverse = inverse_deviation(moments, arguments_[4].toDouble());
    return finish({apply("LayerNorm", {given_[0], mean, inverse, given_[2], given_[3]},
                         Shape::Whole, dtype(), 0),
                   statistic(mean, 1), statistic(inverse, 2)});
  }

  // _fused_rms_norm(input, normalized_shape, weight, eps)
  bool rms_norm() {
    if (!is_norm(0, 1, {2}) || !begin({0, 2})) return false;
    const double epsilon =
        arguments_[3].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
    const Operand inverse =
        inverse_deviation(reduce(order("SumOfSquares", 32, 4, 4), {given_[0]}), epsilon);
    return finish({apply("RmsNorm", {given_[0], inverse, given_[2]}, Shape::Whole, dtype(), 0),
                   statistic(inverse, 1)});
  }

  // native_layer_norm_backward(grad, input, normalized_shape, mean, rstd, weight, bias, wanted)
  bool layer_norm_backward() { return norm_backward(/*mean=*/3, /*inverse=*/4, /*weight=*/5); }

  // _fused_rms_norm_backward(grad, input, normalized_shape, rstd, weight, wanted)
  bool rms_norm_backward() { return norm_backward(/*mean=*/-1, /*inverse=*/3, /*weight=*/4); }

  // _softmax(self, dim, half_to_float), and _log_softmax
  bool softmax() { return any_softmax(Softmax::Plain); }
  bool log_softmax() { return any_softmax(Softmax::Log); }

  // _safe_softmax(self, dim, dtype), which attention calls where it has no kernel of its own
  bool safe_softmax() { return arguments_[2].isNone() && any_softmax(Softmax::Safe); }

  // _softmax_backward_data(grad, output, dim, input_dtype)
  bool softmax_backward() {
    if (!has_rows(0) || !is_like_rows(1) || !is_last(arguments_[2].toInt())) return false;
    if (length() > 1024 || arguments_[3].toScalarType() != dtype() || !begin({0, 1}, 2, -1))
      return false;
    invocation_->is_as_in_float = false;
    const Operand product = apply("Mul", {given_[0], given_[1]}, Shape::Whole, dtype());
    const Operand sum = reduce(order("Sum", 32), {product});
    return finish({apply("SoftmaxBackward", {product, given_[1], sum}, Shape::Whole, dtype(), 0)});
  }

  // sum(self, dims, keepdim, dtype), mean, and amax, which has no dtype
  bool sum() { return fold(Fold::Sum); }
  bool mean() { return fold(Fold::Mean); }
  bool amax() { return fold(Fold::Largest); }

 private:
  enum class Shape { Whole, PerRow, WithoutRow };
  enum class Fold { Sum, Mean, Largest };
  enum class Softmax { Plain, Log, Safe };
  static constexpr int kHidden = -1;

  // ---- The operators' longer parts

  Operand inverse_deviation(const Operand& squares, double epsilon) {
    return apply("InverseDeviation", {squares}, Shape::PerRow, at::kFloat, kHidden,
                 {double(length()), epsilon});
  }

  // A copy, so that the norm itself never loads it: torch could not be asked to check that.
  Operand statistic(const Operand& hidden, int output) {
    const Operand copy = apply(nullptr, {hidden}, Shape::PerRow, at::kFloat, output);
    invocation_->statistics.push_back(copy.node);
    return copy;
  }

  // For the input's gradient alone. See norm_gradients.h.
  bool norm_backward(int mean, int inverse, int weight) {
    const c10::List<bool> wanted = arguments_.back().toBoolList();
    if (!wanted[0] || std::count(wanted.begin(), wanted.end(), true) > 1) return false;
    if (!is_norm(1, 2, {weight}) || !is_like_rows(0) || !is_aligned(0, 4)) return false;
    if (!has(weight) || !is_statistic(inverse) || (mean >= 0 && !is_statistic(mean))) return false;
    if (!begin({0, 1, mean, inverse, weight})) return false;
    const Operand &grad = given_[0], &x = given_[1];
    const Operand centred =
        mean < 0 ? x : apply("Difference", {x, given_[mean]}, Shape::Whole, at::kFloat);
    const Operand weighted = apply("Mul", {grad, given_[weight]}, Shape::Whole, at::kFloat);
    const Operand product = apply("Mul", {weighted, centred}, Shape::Whole, at::kFloat);
    const Operand second = reduce(order("ScaledSum", 32, 4, 4), {product, given_[inverse]});
    const Operand sum = mean < 0 ? Operand() : reduce(order("Sum", 32, 4, 4), {weighted});
    finish({apply("NormBackward", {grad, centred, given_[inverse], given_[weight], second, sum},
                  Shape::Whole, dtype(), 0, {double(length())})});
    results.resize(wanted.size());
    return true;
  }

  bool any_softmax(Softmax kind) {
    if (!has_rows(0) || !is_last(arguments_[1].toInt())) return false;
    const bool is_safe = kind == Softmax::Safe, widens = !is_safe && arguments_[2].toBool();
    if (widens ? dtype() != at::kHalf || length() > 1024 : length() > kLongestShortSoftmax)
      return false;
    if (!begin({0}, 1, -1)) return false;
    const Operand peak = reduce(
        order("Peak", 32),
        {is_safe ? apply("NanAsInfinity", {given_[0]}, Shape::Whole, at::kFloat) : given_[0]});
    const Operand shifted = apply("Difference", {given_[0], peak}, Shape::Whole, at::kFloat);
    const Operand part = apply("Exp", {shifted}, Shape::Whole, at::kFloat);
    const Operand sum = reduce(order("Sum", 32, length() > 2048 ? 32 : 1), {part});
    const at::ScalarType gives = widens ? at::kFloat : dtype();
    if (kind == Softmax::Log)
      return finish({apply("LogShare", {shifted, sum}, Shape::Whole, gives, 0)});
    return finish(
        {apply("Share", {part, sum, is_safe ? peak : Operand()}, Shape::Whole, gives, 0)});
  }

  bool fold(Fold kind) {
    if (!has_rows(0) || !arguments_[1].isIntList()) return false;
    const at::DimVector dims = arguments_[1].toDimVector();
    if (dims.size() != 1 || !is_last(dims[0])) return false;
    if (kind != Fold::Largest &&
        arguments_[3].toOptional<at::ScalarType>().value_or(dtype()) != dtype())
      return false;
    for (int64_t d = 0; d < x_->dim() - 1; ++d) {
      if (x_->size(d) > 1 && x_->stride(d) < length()) return false;
    }

    // How torch shapes a block. Where it shares a row among blocks, rows are far longer than ours.
    const int64_t rows = x_->numel() / length();
    const int vector = length() < 128                                     ? 1
                       : kind != Fold::Largest && x_->element_size() == 2 ? 8
                                                                          : 4;
    const auto power = [](int64_t n) {
      return 1 << (ceil_log2(std::min<int64_t>(n, 512) + 1) - 1);
    };
    const int steps = power(length() / vector);
    const int height = std::min(power(rows), 512 / std::min(steps, 32));
    const int width = std::min(steps, 512 / height);
    const bool is_shared = ceil_div(length(), width) >= std::min(16 * height, 256);
    // What torch does with the ragged ends of a row is not followed.
    if (!is_aligned(0, vector, /*even_if_copied=*/true) || !begin({0}, 1, std::vector<int64_t>{-1}))
      return false;
    invocation_->gains_alone = invocation_->is_as_in_float = false;

    const auto reduced = [&](const char* name, const Operand& terms) {
      Operand total =
          reduce(order(name, width, is_shared ? height : 1, vector, std::max(vector, 4)), {terms});
      if (!arguments_[2].toBool()) total.layout.sizes.pop_back(), total.layout.strides.pop_back();
      return total;
    };
    const Shape shape = arguments_[2].toBool() ? Shape::PerRow : Shape::WithoutRow;
    if (kind == Fold::Sum)
      return finish({apply(nullptr, {reduced("Sum", given_[0])}, shape, dtype(), 0)});
    if (kind == Fold::Mean) {
      const float share = float(rows) / float(x_->numel());
      return finish({apply("Scaled", {reduced("Sum", given_[0])}, shape, dtype(), 0, {share})});
    }
    const char* const keeping = dtype() == at::kHalf    ? "WithPayload<Half>"
                                : dtype() == at::kFloat ? "WithPayload<float>"
                                                        : "WithPayload<BFloat16>";
    const Operand terms =
        add(Pointwise{keeping, dtype(), at::kFloat, {{0}}}, {given_[0]}, Shape::Whole, at::kFloat);
    const char* const largest = dtype() == at::kBFloat16 ? "LargestBFloat16" : "Largest";
    return finish({add(Pointwise{keeping, at::kFloat, dtype(), {{0}}}, {reduced(largest, terms)},
                       shape, dtype(), 0)});
  }

  // ---- Questions about the arguments

  bool has(int i) const {
    return i >= 0 && arguments_[i].isTensor() && arguments_[i].toTensor().defined();
  }
  const Tensor& tensor(int i) const { return arguments_[i].toTensor(); }
  int64_t length() const { return x_->size(-1); }
  at::ScalarType dtype() const { return x_->scalar_type(); }
  bool is_last(int64_t dim) const { return dim == -1 || dim == x_->dim() - 1; }

  // Argument i then stands for the call's shape and dtype.
  bool has_rows(int i) {
    x_ = &tensor(i);
    if (!is_recordable(*x_) || x_->dim() < 2) return false;
    if (!x_->is_cuda() && !is_only_planning && !(cpu_plays_gpu && dtype() == at::kFloat))
      return false;
    return (dtype() == at::kFloat || c10::isReducedFloatingType(dtype())) && x_->stride(-1) == 1 &&
           cuda::kShortestRow <= length() && length() <= cuda::kLongestRow &&
           span_of(*x_) * x_->element_size() < INT32_MAX && x_->numel() < INT32_MAX;
  }

  bool is_like_rows(int i) const {
    return tensor(i).sizes() == x_->sizes() && tensor(i).scalar_type() == dtype() &&
           tensor(i).stride(-1) == 1;
  }

  bool is_statistic(int i) const {
    const Tensor& given = tensor(i);
    return given.scalar_type() == at::kFloat && given.is_contiguous() && given.dim() == x_->dim() &&
           given.sizes().slice(0, given.dim() - 1) == x_->sizes().slice(0, given.dim() - 1) &&
           given.size(-1) == 1;
  }

  // Whether each row starts at a multiple of so many elements, as torch's kernel would get it.
  bool is_aligned(int i, int64_t elements, bool even_if_copied = false) const {
    const Tensor& given = tensor(i);
    if (!is_recordable(given) || length() % elements) return false;
    if (!given.is_contiguous() && !even_if_copied) return true;
    for (int64_t d = 0; d < given.dim() - 1; ++d) {
      if (given.size(d) > 1 && given.stride(d) % elements) return false;
    }
    const int64_t start = LazyTensor::of(given) ? given.storage_offset()
                                                : Range(given, 0).begin / given.element_size();
    return start % elements == 0;
  }

  // Whether torch takes its vectorised kernel, over the last dimension alone.
  bool is_norm(int input, int shape, std::initializer_list<int> weights) {
    if (!has_rows(input) || arguments_[shape].toDimVector() != at::DimVector{length()})
      return false;
    return is_aligned(input, 4) && std::all_of(weights.begin(), weights.end(), [&](int i) {
             return !has(i) ||
                    (tensor(i).sizes() == at::IntArrayRef(length()) && tensor(i).is_contiguous() &&
                     tensor(i).scalar_type() == dtype() && is_aligned(i, 4));
           });
  }

  // ---- Making the steps

  // See add2/device/orders.h. Equal orders have one address, which is part of a kernel's key.
  static const char* order(const char* kind, int width, int height = 1, int vector = 1,
                           int accumulators = 1) {
    static auto& all = *new std::map<std::tuple<std::string_view, int, int, int, int>, std::string>;
    std::string& text = all[{kind, width, height, vector, accumulators}];
    if (text.empty())
      text = c10::str("cuda::Order<cuda::", kind, ", ", width, ", ", height, ", ", vector, ", ",
                      accumulators, ">");
    return text.c_str();
  }

  // `tensors` become operands. Argument `changed` is given a value that suits any rank.
  bool begin(std::initializer_list<int> tensors, int changed = -1, c10::IValue value = {}) {
    Tape::Tensors operands;
    for (const int i : tensors) {
      if (!has(i)) continue;
      if (!is_recordable(tensor(i)) || tensor(i).device() != x_->device()) return false;
      operands.emplace_back(i, &tensor(i));
    }
    invocation_ = invocation_of(op_, arguments_, /*target=*/-1);
    invocation_->is_rowwise = invocation_->gains_alone = invocation_->is_as_in_float = true;
    if (changed >= 0) invocation_->arguments[changed] = std::move(value);
    Tape::get().prepare(operands, current_stream(x_->device()));
    for (const auto& [i, operand] : operands) given_[i] = Tape::get().read(*operand, i);
    return true;
  }

  // Operands without a node are left out. A step that is one of the operator's results has every
  // argument, since torch may have to make it.
  Operand add(decltype(Step::formula) formula, c10::ArrayRef<Operand> operands, Shape shape,
              at::ScalarType gives, int output = kHidden) {
    Layout result{gives, at::DimVector(x_->sizes())};
    if (shape == Shape::PerRow) result.sizes.back() = 1;
    if (shape == Shape::WithoutRow) result.sizes.pop_back();
    result.strides = at::DimVector(c10::contiguous_strides(result.sizes));
    std::unique_ptr<Step> step(
        new Step{std::move(formula), result, current_stream(x_->device()), invocation_});
    step->output = output, step->caller = caller_;
    for (const Operand& operand : operands) {
      if (operand.node) step->operands.push_back(operand);
    }
    for (const Operand& argument : given_) {
      const auto is_it = [&](const Operand& x) {
        return x.node && x.argument == argument.argument;
      };
      if (output != kHidden && argument.node &&
          std::none_of(operands.begin(), operands.end(), is_it))
        step->operands.push_back(argument);
    }
    return {{Tape::get().add(std::move(step)), std::move(result)}, /*argument=*/-1};
  }

  Operand apply(const char* functor, c10::ArrayRef<Operand> operands, Shape shape,
                at::ScalarType gives, int output = kHidden,
                std::initializer_list<double> members = {}) {
    Pointwise formula{functor, at::kFloat, at::kFloat};
    for (const Operand& operand : operands) {
      if (operand.node)
        formula.inputs.push_back({int(formula.inputs.size()), operand.layout.dtype == at::kLong});
    }
    for (const double member : members) formula.members.emplace_back(member, at::kFloat);
    return add(std::move(formula), operands, shape, gives, output);
  }

  // A pair of floats travels as an int64.
  Operand reduce(const char* order, c10::ArrayRef<Operand> operands,
                 at::ScalarType gives = at::kFloat) {
    return add(Reduction{order}, operands, Shape::PerRow, gives);
  }

  bool finish(std::initializer_list<Operand> outputs) {
    for (const Operand& output : outputs) results.push_back(Tape::get().make_lazy(output.node));
    return true;
  }

  const c10::OperatorHandle& op_;
  Arguments arguments_;
  const void* caller_;
  const Tensor* x_ = nullptr;
  std::shared_ptr<Invocation> invocation_;
  std::array<Operand, 6> given_ = {};
};

}  // namespace add2::fuse
