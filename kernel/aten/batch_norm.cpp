// Batch norm, where torch runs its own kernels. What it gives to cuDNN is another operator.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "add2/device/pack.h"
#include "grids.h"
#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

// An input that is contiguous, or whose channels come last, as the three dimensions of its terms.
class Channels {
 public:
  // Nothing for any other layout, and for one that torch could take for either.
  static std::optional<Channels> of(const Tensor& x) {
    if (!is_gpu_float(x) || x.dim() < 2 || x.dim() > 5 || x.size(1) < 2 ||
        x.numel() >= INT32_MAX / 2 || !is_aligned(x, cuda::kPackBytes) ||
        is_small(x, /*millions=*/1))
      return std::nullopt;
    const int64_t count = x.numel() / x.size(1), area = count / x.size(0);
    const auto has_strides = [&](const auto& strides) {
      return x.strides() == at::IntArrayRef(strides);
    };
    // Our kernels count in floats.
    if (count < 2 || count > 1 << 24 || (area == 1 && x.dim() > 2)) return std::nullopt;
    if (x.dim() > 2 && has_strides(c10::contiguous_strides(x.sizes())))
      return Channels(x, {x.size(0), x.size(1), area}, /*are_last=*/false);
    // torch has yet another kernel for a video whose channels come last.
    const bool are_last =
        x.dim() == 2 ? has_strides(c10::contiguous_strides(x.sizes()))
                     : x.dim() == 4 && has_strides(c10::get_channels_last_strides_2d(x.sizes()));
    if (!are_last) return std::nullopt;
    return Channels(x, {1, count, x.size(1)}, /*are_last=*/true);
  }

  bool are_last() const { return are_last_; }
  int64_t count() const { return x_.numel() / x_.size(1); }
  bool has_kernel() const {
    return !are_last_ || column_order(sizes_).height <= ColumnOrder::kTallest;
  }
  Layout layout() const { return Layout::dense(x_.scalar_type(), x_.sizes(), x_.strides()); }

  // A vector over the channels, as it broadcasts against the input.
  Value broadcast(const Value& vector, int64_t offset = 0) const {
    at::DimVector sizes(x_.dim() - 1, 1);
    sizes[0] = x_.size(1);
    return viewed(vector, sizes, {}, offset);
  }

  Lowering::Regime regime(at::ScalarType of_parameters) const {
    Lowering::Regime all = regime_of(sizes_);
    return all.append({int(of_parameters), x_.dim()}), all;
  }

  // `make(sizes, reduced dimensions)` gives terms. Returns them as a smaller input of this regime.
  Tensor probe(c10::function_ref<Tensor(at::IntArrayRef, at::IntArrayRef)> make) const {
    const at::DimVector sizes =
        smallest_alike(sizes_, [&](at::IntArrayRef x) { return regime_of(x); });
    return with_rank(are_last_ ? make(sizes, {1})[0] : make(sizes, {0, 2}));
  }

  c10::SmallVector<Value, 3> reduce(Lowering& l, c10::SmallVector<Value, 2> terms,
                                    KernelPolicy source, KernelPolicy sink) const {
    for (Value& term : terms) term = viewed(term, sizes_);
    return are_last_
               ? reduce_columns(l, column_order(sizes_), terms, source, /*state_floats=*/3, sink)
               : reduce_planes(l, plane_order(sizes_), terms, source, sink);
  }

 private:
  Channels(const Tensor& x, at::DimVector sizes, bool are_last)
      : x_(x), sizes_(sizes), are_last_(are_last) {}

  // torch chooses its kernel by the rank too.
  Tensor with_rank(Tensor terms) const {
    if (are_last_ && x_.dim() == 4)
      return terms.view({1, terms.size(0), 1, -1}).permute({0, 3, 1, 2});
    while (terms.dim() < x_.dim()) terms = terms.unsqueeze(2);
    return terms;
  }

  ColumnOrder column_order(at::IntArrayRef sizes) const {
    const int64_t across = std::min<int64_t>(floor_power(sizes[2]), 32);
    const int64_t height = std::min(floor_power(ceil_div(sizes[1], 16)), 512 / across);
    const int64_t stack = std::min<int64_t>(ceil_div(sizes[1], 16 * height), 128);
    return {height, stack < 8 ? 1 : stack, widest_pack(x_, sizes[2])};
  }

  // A channel has one block. With few channels, narrow packs give that block more threads.
  PlaneOrder plane_order(at::IntArrayRef sizes) const {
    const int widest = sizes[1] < 256 ? 2 : 4;
    return {512, clamped(1 << ceil_log2(std::min<int64_t>(sizes[2], 512)), 32, 512),
            std::min(widest_pack(x_, sizes[2]), widest)};
  }

  Lowering::Regime regime_of(at::IntArrayRef sizes) const {
    if (!are_last_) {
      const PlaneOrder order = plane_order(sizes);
      return {false, order.line, order.width, sizes[2] > 512, sizes[0] * order.line > 512};
    }
    const ColumnOrder order = column_order(sizes);
    return {true, order.height, order.width, order.stack > 1, order.stack == 128};
  }

  const Tensor& x_;
  at::DimVector sizes_;
  bool are_last_;
};

// The numbers of the arguments of
// native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps).
enum NormArgument {
  kWeight = 1,
  kBias,
  kRunningMean,
  kRunningVariance,
  kTraining,
  kMomentum,
  kEpsilon
};

torch::jit::Stack forward_probe(const Lowering& l, const Tensor& x) {
  torch::jit::Stack stack = l.arguments.vec();
  stack[0] = x, stack[kMomentum] = 0.1, stack[kEpsilon] = 1e-5;
  for (int i = kWeight; i <= kRunningVariance; ++i) {
    if (l.has(i)) stack[i] = values_like(l.tensor(i), {x.size(1)}, i);
  }
  if (l.has(kRunningVariance)) stack[kRunningVariance].toTensor().abs_();
  return stack;
}

bool with_running_statistics(Lowering& l, const Channels& channels) {
  const Tensor& x = l.tensor(0);
  // torch's one kernel for the result is near the limit, unless ours can be joined with other work.
  if (!l.has(kRunningMean) || (!l.is_alone && !LazyTensor::of(x) && is_small(x, /*millions=*/4)))
    return false;
  const auto probe = [&] {
    const auto format =
        channels.are_last() ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
    return forward_probe(l, values_like(x, {2, 24, 16, 16}, 0).contiguous(format));
  };
  if (!l.is_verified({-1, channels.are_last(), int(l.tensor(kWeight).scalar_type())}, probe))
    return false;
  const auto [input, weight, bias, mean, variance] = l.read(
      x, l.tensor(kWeight), l.tensor(kBias), l.tensor(kRunningMean), l.tensor(kRunningVariance));
  const Number epsilon(l.arguments[kEpsilon].toDouble(), at::kFloat);
  const Layout vector = Layout::dense(at::kFloat, {x.size(1)});
  return l.finish({l.map("BatchNormOfVariance", channels.layout(),
                         {input, channels.broadcast(mean), channels.broadcast(variance),
                          channels.broadcast(weight), channels.broadcast(bias), epsilon}),
                   l.map(nullptr, vector, {mean}),
                   l.map("InverseOfVariance", vector, {variance, epsilon})});
}

bool with_batch_statistics(Lowering& l, const Channels& channels) {
  const Tensor &x = l.tensor(0), &running_mean = l.optional(kRunningMean),
               &running_variance = l.optional(kRunningVariance);
  const at::ScalarType of_parameters = l.tensor(kWeight).scalar_type();
  const auto probe = [&] {
    return forward_probe(
        l, channels.probe([&](auto sizes, auto) { return spread_values(sizes, x, 0); }));
  };
  Lowering::Regime regime = channels.regime(of_parameters);
  regime.push_back(running_mean.defined());
  if (!channels.has_kernel() || !l.is_verified(regime, probe)) return false;
  if (running_mean.defined()) {
    const TensorRefs written{&running_mean, &running_variance};
    Tape::get().flush_for(written, written);
    if (Range(running_mean).meets(Range(running_variance))) return false;
    // The result would wait on a storage that its own statistics write to.
    for (const Tensor* const read : {&x, &l.tensor(kWeight), &l.tensor(kBias)}) {
      for (const Tensor* const statistic : written) {
        if (storage_of(*read).is_alias_of(storage_of(*statistic))) return false;
      }
    }
  }

  const auto [input, weight, bias] = l.read(x, l.tensor(kWeight), l.tensor(kBias));
  const Layout vector = Layout::dense(at::kFloat, {x.size(1)});
  const int64_t count = channels.count();
  const auto statistics = channels.reduce(
      l, {input}, {channels.are_last() ? "ChannelsLastMoments" : "ContiguousMoments", {int64_t{0}}},
      {spelled("BatchStatistics<{}>", {spelled(of_parameters)}),
       {vector, vector, Written{&running_mean}, Written{&running_variance},
        l.arguments[kMomentum].toDouble(), l.arguments[kEpsilon].toDouble(),
        double(count) / (count - 1), count}});
  return l.finish(
      {l.map("BatchNorm", channels.layout(),
             {input, channels.broadcast(statistics[0]), channels.broadcast(statistics[1]),
              channels.broadcast(weight), channels.broadcast(bias)}),
       statistics[0], statistics[1]});
}

// The weights have the input's dtype, or are floats.
bool has_parameters(const Lowering& l, const Tensor& x, int weight,
                    std::initializer_list<int> optional) {
  if (!l.is_vector(weight, x, 1) && !l.is_vector(weight, x, 1, at::kFloat)) return false;
  return std::all_of(optional.begin(), optional.end(), [&](int i) {
    return !l.has(i) || l.is_vector(i, x, 1, l.tensor(weight).scalar_type());
  });
}

}  // namespace

bool batch_norm(Lowering& l) {
  const std::optional<Channels> channels = Channels::of(l.tensor(0));
  if (!channels ||
      !has_parameters(l, l.tensor(0), kWeight, {kBias, kRunningMean, kRunningVariance}) ||
      !l.has(kBias) || l.has(kRunningMean) != l.has(kRunningVariance))
    return false;
  return l.arguments[kTraining].toBool() ? with_batch_statistics(l, *channels)
                                         : with_running_statistics(l, *channels);
}

// native_batch_norm_backward(grad, input, weight, running_mean, running_var, mean, rstd, training,
//                            eps, wanted)
bool batch_norm_backward(Lowering& l) {
  const Tensor &grad = l.tensor(0), &x = l.tensor(1);
  const c10::List<bool> wanted = l.arguments[9].toBoolList();
  const std::optional<Channels> channels = Channels::of(x);
  if (!channels || !channels->has_kernel() || !l.arguments[7].toBool() || !wanted[0] ||
      !has_parameters(l, x, 2, {3, 4}) || !l.is_vector(5, x, 1, at::kFloat) ||
      !l.is_vector(6, x, 1, at::kFloat) || !is_gpu_float(grad) || grad.sizes() != x.sizes() ||
      grad.dtype() != x.dtype() || grad.device() != x.device())
    return false;
  // torch has another kernel if only the input's channels come last.
  const bool is_alike = grad.strides() == x.strides() && is_aligned(grad, cuda::kPackBytes);
  if (!is_alike && channels->are_last()) return false;
  const at::ScalarType of_parameters = l.tensor(2).scalar_type();
  const auto probe = [&] {
    const Tensor input = channels->probe([&](auto sizes, auto dims) {
      const Tensor values = spread_values(sizes, x, 0);
      return values + values.flip(dims);
    });
    const auto vector = [&](int i) { return values_like(l.tensor(i), {input.size(1)}, i); };
    return torch::jit::Stack{channels->probe([&](auto sizes, auto dims) {
                               return cancelling_values(sizes, x, 1, dims);
                             }),
                             input,
                             vector(2),
                             {},
                             {},
                             vector(5),
                             vector(6),
                             true,
                             1e-5,
                             std::array{true, true, true}};
  };
  if (!l.is_verified(channels->regime(of_parameters), probe)) return false;

  const Tensor dense =
      is_alike ? grad : recorded([&] { return grad.clone(at::MemoryFormat::Contiguous); });
  const auto [terms, input, weight, mean, inverse] =
      l.read(dense, x, l.tensor(2), l.tensor(5), l.tensor(6));
  const bool are_last = channels->are_last(), rounds = !are_last && ADD2_TORCH <= 214;
  const int64_t count = x.size(1);
  // torch divides in double for one layout, and in float for the other.
  const float share = are_last ? 1.0 / channels->count() : 1.f / float(channels->count());
  const Layout vector = Layout::dense(of_parameters, {count});
  const auto made = channels->reduce(
      l, {terms, input},
      {spelled("CentredSums<{}>", {spelled(rounds ? x.scalar_type() : at::kFloat)}), {mean}},
      {spelled("BatchGradients<{}, {}>", {spelled(of_parameters), are_last}),
       {vector, vector, Layout::dense(at::kFloat, {3, count}), inverse, weight, count,
        double(share)}});
  const auto factor = [&](int i) { return channels->broadcast(made[2], i * count); };
  return l.finish(
      {l.map(are_last ? "ChannelsLastBatchNormBackward" : "BatchNormBackward", channels->layout(),
             {terms, input, channels->broadcast(mean), factor(0), factor(1), factor(2),
              Number(share, at::kFloat)}),
       wanted[1] ? made[0] : Value(), wanted[2] ? made[1] : Value()});
}

}  // namespace add2::fuse::lower
