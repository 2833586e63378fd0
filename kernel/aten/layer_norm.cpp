// layer_norm and rms_norm, forward and backward.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "add2/cuda/rowwise.h"
#include "add2/device/chains.h"
#include "add2/device/pack.h"
#include "lowerings.h"
#include "rows.h"

namespace add2::fuse::lower {
namespace {

using Shape = ShortRows::Shape;

// Whether torch takes its vectorised kernel, over the last dimension alone.
bool is_vectorised(const Lowering& l, const ShortRows& rows, int input,
                   std::initializer_list<int> weights) {
  const auto suits = [&](int i) {
    return !l.has(i) ||
           (l.tensor(i).sizes() == at::IntArrayRef(rows.length()) && l.tensor(i).is_contiguous() &&
            l.tensor(i).scalar_type() == rows.dtype() && rows.is_aligned(i, 4));
  };
  return rows.are_short() && l.arguments[input + 1].toDimVector() == at::DimVector{rows.length()} &&
         rows.is_aligned(input, 4) && std::all_of(weights.begin(), weights.end(), suits);
}

const char* norm_order(const char* kind) { return ShortRows::order(kind, 32, 4, 4); }

Operand inverse_deviation(ShortRows& rows, const Operand& squares, double epsilon) {
  return rows.apply("InverseDeviation", {squares}, Shape::PerRow, at::kFloat, ShortRows::kHidden,
                    {double(rows.length()), epsilon});
}

// A copy, so that the norm itself never loads it: torch could not be asked to check that.
Operand statistic(ShortRows& rows, const Operand& hidden, int output) {
  const Operand copy = rows.apply(nullptr, {hidden}, Shape::PerRow, at::kFloat, output);
  rows.invocation->statistics.push_back(copy.node);
  return copy;
}

// The numbers of the arguments of
// native_layer_norm_backward(grad, input, normalized_shape, mean, rstd, weight, bias, wanted) and
// _fused_rms_norm_backward(grad, input, normalized_shape, rstd, weight, wanted).
struct NormArguments {
  static constexpr int kGrad = 0, kInput = 1, kShape = 2;
  bool centres;
  int mean = centres ? 3 : -1, inverse = 3 + centres, weight = 4 + centres;
};

// The input's gradient alone, which fuses with the work before and after it.
bool input_gradient(Lowering& l, NormArguments args) {
  ShortRows rows(l, args.kInput);
  if (!is_vectorised(l, rows, args.kInput, {args.weight}) || !rows.is_like_rows(args.kGrad) ||
      !rows.is_aligned(args.kGrad, 4) || !l.has(args.weight) || !rows.is_statistic(args.inverse) ||
      (args.centres && !rows.is_statistic(args.mean)) ||
      !rows.begin({args.kGrad, args.kInput, args.mean, args.inverse, args.weight}))
    return false;
  const Operand &grad = rows.given[args.kGrad], &x = rows.given[args.kInput];
  const Operand &inverse = rows.given[args.inverse], &weight = rows.given[args.weight];
  const Operand centred =
      args.centres ? rows.apply("Difference", {x, rows.given[args.mean]}, Shape::Whole, at::kFloat)
                   : x;
  const Operand weighted = rows.apply("Mul", {grad, weight}, Shape::Whole, at::kFloat);
  const Operand product = rows.apply("Mul", {weighted, centred}, Shape::Whole, at::kFloat);
  const Operand second = rows.reduce(norm_order("ScaledSum"), {product, inverse});
  const Operand sum = args.centres ? rows.reduce(norm_order("Sum"), {weighted}) : Operand();
  l.finish({rows.apply("NormBackward", {grad, centred, inverse, weight, second, sum}, Shape::Whole,
                       rows.dtype(), 0, {double(rows.length())})});
  return l.results.resize(2 + args.centres), true;
}

// Another order changes hardly any 16-bit result. So here the terms of each row and each column
// cancel, and what comes out is the rounding errors alone. The first element of a row shows those
// of its sums.
torch::jit::Stack telling_arguments(const Lowering& l, NormArguments args, int64_t fewest_rows) {
  constexpr int64_t kDrawn = 301;
  const Tensor& x = l.tensor(args.kInput);
  const int64_t length = x.size(-1), turns = ceil_div(fewest_rows, 2 * kDrawn);
  const auto drawn = [&](int64_t columns, at::ScalarType dtype, int which) {
    return probe_values({kDrawn, columns}, dtype, which, /*has_edges=*/false).to(x.device());
  };
  const auto mirrored = [&](int which, int sign) {
    const Tensor values = drawn(length, x.scalar_type(), which);
    values.select(1, 0).zero_(), values.select(1, -1).zero_();
    return values.add(values.flip(1), sign);
  };
  const Tensor grad = mirrored(0, -1);
  torch::jit::Stack stack = l.arguments.vec();
  stack[args.kGrad] = at::cat({grad, -grad}).repeat({turns, 1});
  stack[args.kInput] = mirrored(1, 1).repeat({2 * turns, 1});
  for (int i = 3; i <= args.inverse; ++i) stack[i] = drawn(1, at::kFloat, i).repeat({2 * turns, 1});
  stack[args.weight] = mirrored(2, 1)[0];
  return stack;
}

bool suits_one_pass(const Lowering& l, NormArguments args, bool wants_bias) {
  const Tensor& x = l.tensor(args.kInput);
  if (!x.is_cuda() || is_small(x) || x.numel() >= INT32_MAX / 2 ||
      !l.is_vector(args.weight, x, -1) || (wants_bias && !l.is_vector(args.weight + 1, x, -1)))
    return false;
  const int64_t length = x.size(-1), rows = x.numel() / length;
  const auto is_like_rows = [&](const Tensor& given) {
    return is_recordable(given) && given.device() == x.device() && given.dtype() == x.dtype() &&
           given.sizes() == x.sizes() &&
           (!given.is_contiguous() || is_aligned(given, cuda::kPackBytes));
  };
  const auto is_statistic = [&](const Tensor& given) {
    return is_dense_float(given) && given.device() == x.device() &&
           given.scalar_type() == at::kFloat && given.numel() == rows;
  };
  return l.arguments[args.kShape].toDimVector() == at::DimVector{length} && length % 4 == 0 &&
         cuda::kShortestRow <= length && length <= cuda::kLongestRow &&
         rows >= cuda::Chains::kFewestRows && is_like_rows(x) &&
         is_like_rows(l.tensor(args.kGrad)) &&
         is_aligned(l.tensor(args.weight), cuda::kPackBytes) && is_statistic(l.tensor(3)) &&
         is_statistic(l.tensor(args.inverse));
}

// The weights' gradients are sums down the columns. One grid reduction makes them, and the input's.
bool all_gradients(Lowering& l, NormArguments args, bool wants_bias) {
  using cuda::Chains;
  if (!suits_one_pass(l, args, wants_bias)) return false;
  const Tensor& x = l.tensor(args.kInput);
  const at::ScalarType dtype = x.scalar_type();
  const int64_t length = x.size(-1), rows = x.numel() / length;
  const int processors = Processors::of(x.device()).count;
  const Chains chains = Chains::of(rows, length, processors);
  const bool are_few = chains.count == Chains::kFew;
  // The fewest rows that are added up in the same way: by few chains, or by many with one tile
  // each, or with more.
  const int64_t fewest =
      are_few ? Chains::kFewestRows
      : chains.count == chains.tiles
          ? Chains::kManyRows
          : std::max<int64_t>(Chains::kManyRows, (chains.count << chains.tile_bits) + 1);
  if (!l.is_verified({length, fewest, wants_bias},
                     [&] { return telling_arguments(l, args, fewest); }))
    return false;

  const auto dense = [&](int i) {
    return l.tensor(i).is_contiguous() ? l.tensor(i)
                                       : recorded([&] { return l.tensor(i).contiguous(); });
  };
  const auto [grad, input, mean, inverse, weight] =
      l.read(dense(args.kGrad), dense(args.kInput), l.tensor(3), l.tensor(args.inverse),
             l.tensor(args.weight));
  // A block waits for its columns between two rows, and so takes as many packs as it can hold.
  const int packed = cuda::kPackBytes / x.element_size();
  const cuda::RowShape shape =
      cuda::row_shape(length, length % packed ? 4 : packed, /*streams=*/1, /*reduces=*/true);
  const auto crew =
      cuda::Crew::of(chains, length, x.element_size(), shape.block_threads(), processors);
  // Up to 2.14, torch rounds the sums of many chains before it adds them.
  const bool rounds = !are_few && ADD2_TORCH <= 214;
  const auto made = l.reduce(
      {spelled("norm_gradients<{}, {}, {}, {}, {}, {}, {}>",
               {spelled(dtype), args.centres, length, shape.width, shape.threads, shape.packs,
                shape.sure}),
       chains.count * crew.blocks, shape.block_threads()},
      {},
      {Layout::dense(dtype, x.sizes()), grad, input, mean, inverse, weight,
       Layout::dense(rounds ? dtype : at::kFloat, {1 + args.centres, chains.count, length}), rows,
       int64_t{rounds}, int64_t{chains.count}, int64_t{chains.tile_bits}, int64_t{chains.tiles},
       int64_t{crew.blocks}, int64_t{crew.columns}});

  if (are_few) {
    const Word vector = Layout::dense(dtype, {length});
    const auto totals =
        l.reduce({spelled("pair_off_chains<{}>", {spelled(dtype)}), ceil_div(2 * length, 64), 64},
                 {}, {vector, wants_bias ? vector : Value(), made[1], length});
    l.finish({made[0], totals[0], wants_bias ? totals[1] : Value()});
  } else {
    l.finish({made[0], made[1]});
    const Tensor sums = l.results.pop_back_val();
    const auto total = [&](int i) { return recorded([&] { return sums[i].sum(0).to(dtype); }); };
    l.results.append({total(0), wants_bias ? total(1) : Tensor()});
  }
  return l.results.resize(2 + args.centres), true;
}

bool norm_backward(Lowering& l, NormArguments args) {
  const c10::List<bool> wanted = l.arguments.back().toBoolList();
  const bool wants_bias = args.centres && wanted[2];
  if (!wanted[0]) return false;
  return wanted[1] ? all_gradients(l, args, wants_bias) : !wants_bias && input_gradient(l, args);
}

}  // namespace

// native_layer_norm(input, normalized_shape, weight, bias, eps)
bool layer_norm(Lowering& l) {
  ShortRows rows(l, 0);
  // With a bias alone, torch's compiler has contracted some elements and not others.
  if (!is_vectorised(l, rows, 0, {2, 3}) || (l.has(3) && !l.has(2)) || !rows.begin({0, 2, 3}))
    return false;
  const Operand moments = rows.reduce(norm_order("Moments"), {rows.given[0]}, at::kLong);
  const Operand mean = rows.apply("MeanOfMoments", {moments}, Shape::PerRow, at::kFloat);
  const Operand inverse = inverse_deviation(rows, moments, l.arguments[4].toDouble());
  return l.finish(
      {rows.apply("LayerNorm", {rows.given[0], mean, inverse, rows.given[2], rows.given[3]},
                  Shape::Whole, rows.dtype(), 0),
       statistic(rows, mean, 1), statistic(rows, inverse, 2)});
}

// _fused_rms_norm(input, normalized_shape, weight, eps)
bool rms_norm(Lowering& l) {
  ShortRows rows(l, 0);
  if (!is_vectorised(l, rows, 0, {2}) || !rows.begin({0, 2})) return false;
  const double epsilon =
      l.arguments[3].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
  const Operand squares = rows.reduce(norm_order("SumOfSquares"), {rows.given[0]});
  const Operand inverse = inverse_deviation(rows, squares, epsilon);
  return l.finish({rows.apply("RmsNorm", {rows.given[0], inverse, rows.given[2]}, Shape::Whole,
                              rows.dtype(), 0),
                   statistic(rows, inverse, 1)});
}

bool layer_norm_backward(Lowering& l) { return norm_backward(l, {/*centres=*/true}); }
bool rms_norm_backward(Lowering& l) { return norm_backward(l, {/*centres=*/false}); }

}  // namespace add2::fuse::lower
