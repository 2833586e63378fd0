// sum and mean over any axes, and amax over the last, in the order of torch's Reduce.cuh.
#include "../verify/probes.h"
#include "add2/device/pack.h"
#include "grids.h"
#include "lowerings.h"
#include "rows.h"

namespace add2::fuse::lower {
namespace {

enum class Fold { Sum, Mean, Largest };

// A dense tensor's dimensions in the order of its memory, merged into three. If the last is kept,
// the sum runs down the middle one. Otherwise it runs over the first and the last.
struct Axes {
  at::DimVector sizes;
  bool keeps_last;

  int64_t outputs() const { return keeps_last ? sizes[0] * sizes[2] : sizes[1]; }
  int64_t terms() const { return c10::multiply_integers(sizes) / outputs(); }
};

// How torch shapes its blocks for a reduction.
struct Blocks {
  // `input_vector` is the number of terms that a thread loads at once from long rows.
  Blocks(const Axes& axes, int input_vector, Processors processors) {
    const int64_t terms = axes.terms(), outputs = axes.outputs();
    const bool down = axes.keeps_last;
    output_vector = down ? std::min<int64_t>(axes.sizes[2] & -axes.sizes[2], 4) : 1;
    vector = !down && axes.sizes[0] == 1 && terms >= 128 ? input_vector : 1;
    const int64_t most = 512 / output_vector;
    const int64_t along =
        floor_power(std::min(down ? outputs / output_vector : terms / vector, most));
    height = std::min(floor_power(std::min(down ? terms : outputs, most)),
                      most / std::min<int64_t>(along, 32));
    width = std::min(along, most / height);
    const int64_t threads = down ? 1 : width;
    shares = ceil_div(terms, threads) >= std::min<int64_t>(16 * height, 256);

    const int64_t each = ceil_div(terms, threads * height),
                  across = ceil_div(outputs / output_vector, down ? width : 1);
    const int64_t resident = processors.count * (processors.threads_each / (width * height));
    if (!shares || each < 256 || across > resident) return;
    const int64_t filling = ceil_div(resident, across), fewest = ceil_div(each, 256);
    stack = std::max(std::min(filling, ceil_div(each, 16)), fewest);
    limit = stack == filling ? 1 : stack == fewest ? 2 : 3;
  }

  int64_t vector, output_vector, width, height;
  bool shares;        // The threads along the height share one result.
  int64_t stack = 1;  // So many blocks do.
  int limit = 0;      // Which of its bounds the stack has met.
};

int input_vector(const Tensor& x, Fold kind) {
  return kind != Fold::Largest && x.element_size() == 2 ? 8 : 4;
}

bool fold_short_rows(Lowering& l, Fold kind, at::IntArrayRef dims) {
  using Shape = ShortRows::Shape;
  const Tensor& x = l.tensor(0);
  ShortRows rows(l, 0);
  if (dims.size() != 1 || (dims[0] != -1 && dims[0] != x.dim() - 1) || !rows.are_short())
    return false;
  for (int64_t d = 0; d < x.dim() - 1; ++d) {
    if (x.size(d) > 1 && x.stride(d) < rows.length()) return false;
  }
  const int64_t count = x.numel() / rows.length();
  const Blocks blocks({{1, count, rows.length()}, /*keeps_last=*/false}, input_vector(x, kind), {});
  // What torch does with the ragged ends of a row is not followed here.
  if (!rows.is_aligned(0, blocks.vector, /*even_if_copied=*/true) ||
      !rows.begin({0}, 1, std::vector<int64_t>{-1}))
    return false;
  rows.invocation->gains_alone = rows.invocation->is_as_in_float = false;

  const bool keeps_dim = l.arguments[2].toBool();
  const auto reduced = [&](const char* name, const Operand& terms) {
    const int vector = blocks.vector;
    Operand total = rows.reduce(rows.order(name, blocks.width, blocks.shares ? blocks.height : 1,
                                           vector, std::max(vector, 4)),
                                {terms});
    if (!keeps_dim) total.layout.sizes.pop_back(), total.layout.strides.pop_back();
    return total;
  };
  const Shape shape = keeps_dim ? Shape::PerRow : Shape::WithoutRow;
  const at::ScalarType dtype = rows.dtype();
  if (kind == Fold::Sum)
    return l.finish({rows.apply(nullptr, {reduced("Sum", rows.given[0])}, shape, dtype, 0)});
  if (kind == Fold::Mean) {
    const float share = float(count) / float(x.numel());
    return l.finish(
        {rows.apply("Scaled", {reduced("Sum", rows.given[0])}, shape, dtype, 0, {share})});
  }
  const char* const keeping = spelled("WithPayload<{}>", {spelled(dtype)});
  const Operand terms = rows.add(Pointwise{keeping, dtype, at::kFloat, {{0}}}, {rows.given[0]},
                                 Shape::Whole, at::kFloat);
  const char* const largest = dtype == at::kBFloat16 ? "LargestBFloat16" : "Largest";
  return l.finish({rows.add(Pointwise{keeping, at::kFloat, dtype, {{0}}}, {reduced(largest, terms)},
                            shape, dtype, 0)});
}

// Nothing if the kept dimensions are out of order in memory, or the two kinds take turns too often.
std::optional<Axes> axes_of(const Tensor& x, uint64_t reduced) {
  at::DimVector order;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (x.size(d) > 1) order.push_back(d);
  }
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return x.stride(a) < x.stride(b); });
  if (order.empty()) return std::nullopt;
  Axes axes{{1, 1, 1}, !(reduced >> order[0] & 1)};
  int64_t place = 2, last_kept = x.dim();
  for (size_t i = 0; i < order.size(); ++i) {
    const bool is_reduced = reduced >> order[i] & 1;
    if (i > 0 && is_reduced != (reduced >> order[i - 1] & 1) && --place < 0) return std::nullopt;
    if (!is_reduced && std::exchange(last_kept, order[i]) < order[i]) return std::nullopt;
    axes.sizes[place] *= x.size(order[i]);
  }
  return axes;
}

Value sum_rows(Lowering& l, const Value& terms, const Blocks& blocks, KernelPolicy sink) {
  const int64_t rows = terms.layout.sizes[1], shares = blocks.shares;
  const int threads = blocks.width * blocks.height;
  const auto first = [&](const char* type, c10::SmallVector<Word, 6> words) {
    words.append({blocks.width, blocks.height, shares, blocks.stack});
    return l.reduce(
        {spelled("row_sums<Op, {}, {}>", {type, blocks.vector}),
         shares ? rows * blocks.stack : ceil_div(rows, blocks.height), threads, int(blocks.vector)},
        {terms}, words)[0];
  };
  if (blocks.stack == 1) return first(sink.type, {sink.words[0], sink.words[1]});
  const Value partials = first("Partials", {Layout::dense(at::kFloat, {rows, blocks.stack})});
  return l.reduce(
      {spelled("row_stacks<{}>", {sink.type}), rows, threads}, {},
      {partials, sink.words[0], sink.words[1], blocks.width, blocks.height, blocks.stack})[0];
}

bool fold_by_grid(Lowering& l, Fold kind, at::IntArrayRef dims, at::ScalarType gives) {
  constexpr int64_t kFewestTerms = 8;
  const Tensor& x = l.tensor(0);
  // torch splits a call whose offsets need more than 32 bits.
  if (!is_gpu_float(x) || is_small(x) || !x.is_non_overlapping_and_dense() ||
      x.nbytes() >= INT32_MAX || !is_aligned(x, cuda::kPackBytes) ||
      (gives != x.scalar_type() && gives != at::kFloat) || x.dim() >= 64)
    return false;
  uint64_t reduced = dims.empty() ? ~uint64_t{0} : 0;
  for (const int64_t dim : dims) {
    if (dim < -x.dim() || dim >= x.dim()) return false;
    const uint64_t bit = uint64_t{1} << (dim + x.dim()) % x.dim();
    if (std::exchange(reduced, reduced | bit) & bit) return false;
  }
  const std::optional<Axes> axes = axes_of(x, reduced);
  // torch adds up stored rows at the memory's limit.
  if (!axes || axes->terms() < kFewestTerms ||
      (!axes->keeps_last && !LazyTensor::of(x) && mode == Mode::None))
    return false;

  const auto blocks_for = [&](at::IntArrayRef sizes) {
    return Blocks({at::DimVector(sizes), axes->keeps_last}, input_vector(x, kind),
                  Processors::of(x.device()));
  };
  const auto regime_of = [&](at::IntArrayRef sizes) -> Lowering::Regime {
    const Blocks b = blocks_for(sizes);
    return {axes->keeps_last, int(gives),
            b.vector,         widest_pack(x, sizes[2]),
            b.width,          b.height,
            b.shares,         b.limit,
            b.stack > 1,      sizes[0] > 1,
            sizes[1] > 1,     Axes{at::DimVector(sizes), axes->keeps_last}.terms() >= kFewestTerms};
  };
  const Blocks blocks = blocks_for(axes->sizes);
  const ColumnOrder order{blocks.shares ? blocks.height : 1, blocks.stack,
                          widest_pack(x, axes->sizes[2])};
  const auto probe = [&] {
    const std::vector<int64_t> own =
        axes->keeps_last ? std::vector<int64_t>{1} : std::vector<int64_t>{0, 2};
    return torch::jit::Stack{cancelling_values(smallest_alike(axes->sizes, regime_of), x, 0, own),
                             own, false, gives};
  };
  if ((axes->keeps_last && order.height > order.kTallest) ||
      !l.is_verified(regime_of(axes->sizes), probe))
    return false;

  at::DimVector sizes;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (!(reduced >> d & 1) || l.arguments[2].toBool())
      sizes.push_back(reduced >> d & 1 ? 1 : x.size(d));
  }
  const double factor = kind == Fold::Mean ? float(axes->outputs()) / float(x.numel()) : 1;
  const Word totals[] = {Layout::dense(gives, sizes), factor};
  const KernelPolicy sink{spelled("ScaledTotals<{}>", {spelled(gives)}), totals};
  const Value terms = viewed(l.read(x)[0], axes->sizes);
  return l.finish({axes->keeps_last
                       ? reduce_columns(l, order, terms, {"PlainSum", {int64_t{0}}}, 1, sink)[0]
                       : sum_rows(l, terms, blocks, sink)});
}

// sum(self, dims, keepdim, dtype), mean, and amax, which has no dtype
bool fold(Lowering& l, Fold kind) {
  const at::DimVector dims =
      l.arguments[1].isNone() ? at::DimVector() : l.arguments[1].toDimVector();
  if (kind == Fold::Largest) return fold_short_rows(l, kind, dims);
  const at::ScalarType own = l.tensor(0).scalar_type();
  const at::ScalarType gives = l.arguments[3].toOptional<at::ScalarType>().value_or(own);
  return (gives == own && fold_short_rows(l, kind, dims)) || fold_by_grid(l, kind, dims, gives);
}

}  // namespace

bool sum(Lowering& l) { return fold(l, Fold::Sum); }
bool mean(Lowering& l) { return fold(l, Fold::Mean); }
bool amax(Lowering& l) { return fold(l, Fold::Largest); }

}  // namespace add2::fuse::lower
