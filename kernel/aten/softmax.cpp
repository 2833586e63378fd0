// softmax and log_softmax along the last dimension, forward and backward. A short row stays on the
// chip. A long one has a grid reduction for its statistics, and the rest is pointwise.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "add2/device/pack.h"
#include "lowerings.h"
#include "rows.h"

namespace add2::fuse::lower {
namespace {

enum class Softmax { Plain, Log, Safe };

// Past these lengths, torch's forward and backward passes deal a row out in vectors.
constexpr int64_t kLongestShortSoftmax = 9216, kLongestShortGradient = 1024;

// torch stages a row in shared memory if it fits beside a float for each warp.
bool is_staged(const Tensor& x, int threads) {
  const int64_t bytes = x.size(-1) * x.element_size();
  return bytes < (48 << 10) - threads / 8 && bytes % cuda::kPackBytes == 0;
}

// One number for each row of x.
Value per_row(const Value& table, const Tensor& x, int64_t offset = 0) {
  at::DimVector sizes(x.sizes());
  sizes.back() = 1;
  return viewed(table, sizes, {}, offset);
}

bool has_long_rows(const Tensor& x, int64_t longest_short) {
  return is_dense_float(x) && x.dim() >= 2 && x.size(-1) > longest_short &&
         x.size(-1) < INT32_MAX / 2 && is_aligned(x, cuda::kPackBytes) &&
         !is_small(x, /*millions=*/1);
}

bool short_softmax(Lowering& l, Softmax kind, bool widens) {
  using Shape = ShortRows::Shape;
  ShortRows rows(l, 0);
  if (!rows.are_short() || rows.length() > (widens ? 1024 : kLongestShortSoftmax) ||
      !rows.begin({0}, 1, -1))
    return false;
  const Operand& x = rows.given[0];
  const bool is_safe = kind == Softmax::Safe;
  const Operand peak =
      rows.reduce(rows.order("Peak", 32),
                  {is_safe ? rows.apply("NanAsInfinity", {x}, Shape::Whole, at::kFloat) : x});
  const Operand shifted = rows.apply("Difference", {x, peak}, Shape::Whole, at::kFloat);
  const Operand part = rows.apply("Exp", {shifted}, Shape::Whole, at::kFloat);
  const Operand sum = rows.reduce(rows.order("Sum", 32, rows.length() > 2048 ? 32 : 1), {part});
  const at::ScalarType gives = widens ? at::kFloat : rows.dtype();
  if (kind == Softmax::Log)
    return l.finish({rows.apply("LogShare", {shifted, sum}, Shape::Whole, gives, 0)});
  return l.finish(
      {rows.apply("Share", {part, sum, is_safe ? peak : Operand()}, Shape::Whole, gives, 0)});
}

// If x is pending as a cast from 16 bits, those are returned, which spares the floats their memory.
Value before_widening(const Value& x) {
  const Step* const step = x.node->step.get();
  const View* const source = step ? step->copied() : nullptr;
  if (!source || x.layout.dtype != at::kFloat ||
      !c10::isReducedFloatingType(source->layout.dtype) || x.layout.numel() != step->result.numel())
    return x;
  Layout widened = source->layout;
  widened.dtype = at::kFloat, widened.offset = 0;
  const uintptr_t base = source->node->step ? 0 : uintptr_t(source->node->storage.data());
  const bool is_aligned = (base + source->layout.begin()) % cuda::kPackBytes == 0;
  if (!is_aligned || !widened.is_same(step->result)) return x;
  step->note_gain();
  return viewed(*source, x.layout.sizes);
}

bool long_softmax(Lowering& l, Softmax kind, bool widens) {
  const Tensor& x = l.tensor(0);
  // With nothing before or after it, ours has nothing on torch's kernel.
  if (l.is_alone || kind == Softmax::Safe || !has_long_rows(x, kLongestShortSoftmax) ||
      x.storage_offset() != 0)
    return false;
  const int64_t length = x.size(-1), rows = x.numel() / length;
  Tape::get().run({});  // Or a pending write could change which dtype the kernels read.
  const LazyTensor* const lazy = LazyTensor::of(x);
  const at::ScalarType stored =
      lazy ? before_widening({Tape::to_compute(*lazy), Layout::of(x)}).layout.dtype
           : x.scalar_type();
  const auto probe = [&] {
    const Tensor values = probe_values({9, length}, stored, 0).to(x.device());
    if (stored == x.scalar_type()) return torch::jit::Stack{values, -1, widens};
    // The kernels are to read the 16 bits here too, so the cast must be pending.
    const Overload cast(c10::Dispatcher::singleton().findSchemaOrThrow("aten::_to_copy", ""));
    const torch::jit::Stack arguments{values, at::kFloat, {}, {}, {}, false, {}};
    Lowering widening(cast, arguments, nullptr);
    widening.record();
    return torch::jit::Stack{widening.results[0], -1, widens};
  };
  if (!l.is_verified({int(stored), length, widens}, probe)) return false;

  const Value input = before_widening(l.read(x)[0]);
  const int vector = cuda::kPackBytes / x.element_size();
  const Value statistics = l.reduce(
      {spelled("softmax_statistics<{}, {}>", {spelled(input.layout.dtype), vector}), rows, 1024},
      {}, {Layout::dense(at::kFloat, {2, rows}), input, length, int64_t{is_staged(x, 1024)}})[0];
  return l.finish({l.map(kind == Softmax::Log ? "LogSoftmax" : "Softmax",
                         Layout::dense(widens ? at::kFloat : x.scalar_type(), x.sizes()),
                         {input, per_row(statistics, x), per_row(statistics, x, rows)})});
}

bool any_softmax(Lowering& l, Softmax kind) {
  const Tensor& x = l.tensor(0);
  const bool widens = kind != Softmax::Safe && l.arguments[2].toBool();
  if (!l.is_last_dim(1, x) || (widens && x.scalar_type() != at::kHalf)) return false;
  return short_softmax(l, kind, widens) || long_softmax(l, kind, widens);
}

// ---- _softmax_backward_data(grad, output, dim, input_dtype), and _log_softmax_backward_data

bool short_gradient(Lowering& l, bool is_log) {
  using Shape = ShortRows::Shape;
  ShortRows rows(l, 0);
  if (!rows.are_short() || !rows.is_like_rows(1) || rows.length() > kLongestShortGradient ||
      l.arguments[3].toScalarType() != rows.dtype() || !rows.begin({0, 1}, 2, -1))
    return false;
  // For softmax, torch first stores a rounded product, in a pass of its own.
  rows.invocation->is_as_in_float = is_log, rows.invocation->gains_alone = !is_log;
  const Operand &grad = rows.given[0], &output = rows.given[1];
  const Operand terms =
      is_log ? grad : rows.apply("Mul", {grad, output}, Shape::Whole, rows.dtype());
  const Operand sum = rows.reduce(rows.order("Sum", 32), {terms});
  return l.finish({rows.apply(is_log ? "LogSoftmaxBackward" : "SoftmaxBackward",
                              {terms, output, sum}, Shape::Whole, rows.dtype(), 0)});
}

// The sums of a one-hot gradient's rows are its values. Undefined for any other gradient.
Tensor known_sums(const Tensor& grad) {
  const LazyTensor* const lazy = LazyTensor::of(grad);
  const Step* const step = lazy ? lazy->lazy_storage()->node->step.get() : nullptr;
  if (!step || !step->row_sums.defined() || !grad.is_contiguous() ||
      !step->result.is_same(Layout::dense(step->result.dtype, step->result.sizes)) ||
      step->result.sizes.back() != grad.size(-1) || step->result.numel() != grad.numel() ||
      step->result.dtype != grad.scalar_type())
    return {};
  // A sum starts from 0, and 0 + -0 is 0.
  return recorded(
      [&, values = step->row_sums] { return values.to(at::kFloat).add(0).contiguous(); });
}

bool long_gradient(Lowering& l, bool is_log) {
  const Tensor &grad = l.tensor(0), &output = l.tensor(1);
  const at::ScalarType gives = l.arguments[3].toScalarType();
  if (!has_long_rows(output, kLongestShortGradient) || !is_gpu_float(grad) ||
      grad.sizes() != output.sizes() || grad.dtype() != output.dtype() ||
      grad.device() != output.device() || grad.numel() >= INT32_MAX ||
      (gives != grad.scalar_type() && !(gives == at::kHalf && grad.scalar_type() == at::kFloat)) ||
      (grad.is_contiguous() && !is_aligned(grad, cuda::kPackBytes)))
    return false;
  // torch's one kernel beats our two, unless those spare a tensor its memory.
  if (is_log && minds_speed() && !LazyTensor::of(grad) && !LazyTensor::of(output)) return false;
  const int64_t length = grad.size(-1), rows = grad.numel() / length;
  const auto probe = [&] {
    const Tensor scores = values_like(grad, {9, length}, 1), symmetric = scores + scores.flip(1);
    return torch::jit::Stack{cancelling_values({9, length}, grad, 2, 1),
                             is_log ? symmetric.log_softmax(-1) : symmetric.softmax(-1), -1, gives};
  };
  if (!l.is_verified({length, int(gives)}, probe)) return false;

  const Tensor sums = is_log ? known_sums(grad) : Tensor();
  auto [terms, result, sum] = l.read(recorded([&] { return grad.contiguous(); }), output, sums);
  if (!is_log)
    terms = l.map("Mul", Layout::dense(grad.scalar_type(), grad.sizes()), {terms, result});
  if (!sum.node) {
    const int vector = cuda::kPackBytes / grad.element_size();
    const int threads = 1 << ceil_log2(std::min<int64_t>(length / vector, 1024) / 2);
    sum = l.reduce({spelled("gradient_sums<Op, {}, {}>", {vector, is_staged(grad, threads)}), rows,
                    threads, vector},
                   {viewed(terms, {1, rows, length})}, {Layout::dense(at::kFloat, {rows})})[0];
  }
  return l.finish({l.map(is_log ? "LogSoftmaxBackward" : "SoftmaxBackward",
                         Layout::dense(gives, grad.sizes()), {terms, result, per_row(sum, grad)})});
}

bool any_gradient(Lowering& l, bool is_log) {
  return l.is_last_dim(2, l.tensor(0)) && (short_gradient(l, is_log) || long_gradient(l, is_log));
}

}  // namespace

// _softmax(self, dim, half_to_float), and _log_softmax
bool softmax(Lowering& l) { return any_softmax(l, Softmax::Plain); }
bool log_softmax(Lowering& l) { return any_softmax(l, Softmax::Log); }

// _safe_softmax(self, dim, dtype), which attention calls where it has no kernel of its own
bool safe_softmax(Lowering& l) { return l.arguments[2].isNone() && any_softmax(l, Softmax::Safe); }

bool softmax_backward(Lowering& l) { return any_gradient(l, /*is_log=*/false); }
bool log_softmax_backward(Lowering& l) { return any_gradient(l, /*is_log=*/true); }

}  // namespace add2::fuse::lower
