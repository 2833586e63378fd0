// group_norm of a contiguous tensor, forward and backward. Grid reductions make a few factors for
// each plane, and the rest is pointwise.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "add2/device/pack.h"
#include "add2/device/row_shape.h"
#include "grids.h"
#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

// Both operators have the arguments N, C, HxW and groups in a row, from `first` on.
struct Groups {
  static std::optional<Groups> of(const Lowering& l, const Tensor& x, int first) {
    if (!is_dense_float(x) || x.dim() < 3 || is_small(x, /*millions=*/1) || x.numel() >= INT32_MAX)
      return std::nullopt;
    const int64_t area = l.arguments[first + 2].toInt(), count = l.arguments[first + 3].toInt();
    if (count < 1 || x.size(1) % count || area < 2 || l.arguments[first].toInt() != x.size(0) ||
        l.arguments[first + 1].toInt() != x.size(1) || x.size(0) * x.size(1) * area != x.numel())
      return std::nullopt;
    return Groups{x, x.size(0), count, x.size(1) / count, area};
  }

  // Factor i of a [factors, batch, channels] table, as it broadcasts against x. Each factor is
  // dense, so that a kernel which writes a channels-last image can load it in packs.
  Value factor(const Value& table, int i) const {
    at::DimVector sizes(x.dim(), 1);
    sizes[0] = batch, sizes[1] = x.size(1);
    return viewed(table, sizes, {}, i * batch * x.size(1));
  }

  const Tensor& x;
  int64_t batch, count, channels, area;  // The channels of one group.
};

}  // namespace

// native_group_norm(input, weight, bias, N, C, HxW, groups, eps)
bool group_norm(Lowering& l) {
  const Tensor& x = l.tensor(0);
  const std::optional<Groups> groups = Groups::of(l, x, 3);
  if (!groups || !l.is_vector(1, x, 1) || !l.is_vector(2, x, 1)) return false;
  const int64_t length = groups->channels * groups->area, count = groups->batch * groups->count;
  // The statistics gain from prefetching in long groups, and from spreading few groups over the
  // GPU. With many short ones they take up to 1.5 times torch's time on an H100.
  constexpr int64_t kLongGroup = 16384, kFewGroups = 256;
  if (length < 512 || length >= INT32_MAX / 2 ||
      (minds_speed() && length < kLongGroup && count > kFewGroups))
    return false;
  // From 2.16 on, torch's threads take vectors where they can.
  const int packed = cuda::kPackBytes / x.element_size();
  const int vector =
      ADD2_TORCH >= 216 && length % packed == 0 && is_aligned(x, cuda::kPackBytes) ? packed : 1;
  const auto probe = [&] {
    const int64_t area = vector > 1 ? 20'008 : 20'011;
    return torch::jit::Stack{values_like(x, {2, 24, area}, 0),
                             values_like(x, {24}, 1),
                             values_like(x, {24}, 2),
                             2,
                             24,
                             area,
                             8,
                             1e-5};
  };
  if (!l.is_verified({vector}, probe)) return false;

  const auto [input, weight, bias] = l.read(x, l.tensor(1), l.tensor(2));
  const char* const type = spelled(x.scalar_type());
  const Value parts =
      l.reduce({spelled("group_moments<{}, {}>", {type, vector}), count * cuda::kGroupWarps, 32},
               {}, {Layout::dense(at::kFloat, {count, cuda::kGroupWarps, 3}), input, length})[0];
  const Layout statistic = Layout::dense(x.scalar_type(), {groups->batch, groups->count});
  const auto made =
      l.reduce({spelled("group_scales<{}>", {type}), count, 32}, {},
               {statistic, statistic, Layout::dense(at::kFloat, {2, groups->batch, x.size(1)}),
                parts, weight, bias, groups->count, groups->channels, l.arguments[7].toDouble()});
  return l.finish({l.map("ScaleAndShift", Layout::dense(x.scalar_type(), x.sizes()),
                         {input, groups->factor(made[2], 0), groups->factor(made[2], 1)}),
                   made[0], made[1]});
}

// native_group_norm_backward(grad, input, mean, rstd, weight, N, C, HxW, groups, wanted)
bool group_norm_backward(Lowering& l) {
  // torch has other kernels for larger batches, and for groups of more channels.
  constexpr int64_t kLargestBatch = 128, kMostChannels = 511;
  if (!l.has(0) || !l.arguments[9].isBoolList()) return false;
  const Tensor &grad = l.tensor(0), &x = l.tensor(1);
  const c10::List<bool> wanted = l.arguments[9].toBoolList();
  const std::optional<Groups> groups = Groups::of(l, x, 5);
  const auto is_like = [&](const Tensor& given, int64_t numel) {
    return is_dense_float(given) && given.dtype() == x.dtype() && given.device() == x.device() &&
           given.numel() == numel;
  };
  if (!groups || !wanted[0] || groups->batch > kLargestBatch || groups->channels > kMostChannels ||
      !l.is_vector(4, x, 1) || !is_like(grad, x.numel()) || !is_aligned(grad, cuda::kPackBytes) ||
      !is_aligned(x, cuda::kPackBytes) || !is_like(l.tensor(2), groups->batch * groups->count) ||
      !is_like(l.tensor(3), groups->batch * groups->count))
    return false;
  const int threads = groups->area < 512 ? 32 : 512;
  const PlaneOrder order{threads, threads, threads == 32 ? 1 : widest_pack(x, groups->area)};
  const auto probe = [&] {
    const int64_t area = threads == 32 ? 301 : 2048 + order.width;
    const Tensor values = spread_values({5, 120, area}, x, 0);
    return torch::jit::Stack{cancelling_values(values.sizes(), x, 1, 2),
                             values + values.flip(2),
                             values_like(x, {5, 3}, 2),
                             values_like(x, {5, 3}, 3),
                             values_like(x, {120}, 4),
                             5,
                             120,
                             area,
                             3,
                             std::array{true, true, true}};
  };
  if (!l.is_verified({threads, order.width}, probe)) return false;

  const auto [terms, input, mean, inverse, weight] =
      l.read(grad, x, l.tensor(2), l.tensor(3), l.tensor(4));
  const int64_t planes = groups->batch * x.size(1);
  const Value sums = reduce_planes(
      l, order,
      {viewed(terms, {1, planes, groups->area}), viewed(input, {1, planes, groups->area})},
      {"CentredSums<float>", {Value()}}, {"Partials", {Layout::dense(at::kFloat, {planes, 3})}})[0];
  const Layout vector = Layout::dense(x.scalar_type(), {x.size(1)});
  const auto made =
      l.reduce({spelled("group_gradients<{}>", {spelled(x.scalar_type())}),
                groups->batch * groups->count, 32},
               {},
               {vector, vector, Layout::dense(at::kFloat, {3, groups->batch, x.size(1)}), sums,
                mean, inverse, weight, groups->batch, groups->count, groups->channels,
                double(1.f / float(groups->channels * groups->area))});
  return l.finish({l.map("GroupNormBackward", Layout::dense(x.scalar_type(), x.sizes()),
                         {viewed(terms, x.sizes()), input, groups->factor(made[2], 0),
                          groups->factor(made[2], 1), groups->factor(made[2], 2)}),
                   wanted[1] ? made[0] : Value(), wanted[2] ? made[1] : Value()});
}

}  // namespace add2::fuse::lower
