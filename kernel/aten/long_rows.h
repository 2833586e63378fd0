// The operators whose rows are too long to stay on the chip: softmax over a vocabulary, and
// group_norm. A kernel of ours finds their statistics at once, and the rest is pointwise.
#pragma once

#include "decomposition.h"

namespace add2::fuse {

class LongRows : public Decomposition {
 public:
  using Decomposition::Decomposition;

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
    // The statistics gain from prefetching in long groups, and from spreading few groups over the
    // GPU. With many short ones they take up to 1.5 times torch's time on an H100.
    constexpr int64_t kLongGroup = 16384, kFewGroups = 256;
    if (minds_speed() && length < kLongGroup && x.size(0) * groups > kFewGroups) return false;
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

 protected:
  bool is_last(int i, const Tensor& of) const {
    return arguments_[i].toInt() == -1 || arguments_[i].toInt() == of.dim() - 1;
  }

  static at::DimVector with_one_column(at::IntArrayRef sizes) {
    at::DimVector column(sizes);
    return column.back() = 1, column;
  }

  static bool has_long_lazy_rows(const Tensor& x) {
    const auto* const lazy = LazyTensor::of(x);
    if (!lazy || !is_dense_float(x) || x.dim() < 2) return false;
    const Layout& whole = lazy->lazy_storage()->node->step->result;
    return x.size(-1) > kLongestShortSoftmax && x.size(-1) < INT32_MAX &&
           x.numel() == whole.numel() && x.scalar_type() == whole.dtype;
  }

 private:
  static constexpr const char* kHeader = "long_rows.h";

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

  // If x is only lazy, as a cast from 16 bits, the statistics are taken of those. Either way
  // the tensor has its memory.
  static Tensor before_widening(const Tensor& x) {
    if (has_long_lazy_rows(x) && x.scalar_type() == at::kFloat) {
      const NodePointer node = LazyTensor::of(x)->lazy_storage()->node;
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
    Tape::get().flush_for({&x}, {});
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
    kernel(kHeader, "softmax_statistics", stored.scalar_type(), {vector})
        .start(x.device(), {peaks.numel(), 1024}, peaks.data_ptr(), sums.data_ptr(),
               stored.const_data_ptr(), length, ends_in_vectors);
    const Tensor logs = is_log ? sums.log() : Tensor();
    return recorded([&] {
      const Tensor shifted = x.to(at::kFloat) - peaks;
      return (is_log ? shifted - logs : shifted.exp() / sums)
          .to(widens ? at::kFloat : x.scalar_type());
    });
  }

  // ---- group_norm

  static Results normalise_groups(Arguments arguments, int vector) {
    constexpr int kWarps = 16, kMomentsBytes = 12;  // See add2/device/long_rows.h.
    const Tensor &x = arguments[0].toTensor(), &weight = arguments[1].toTensor(),
                 &bias = arguments[2].toTensor();
    Tape::get().flush_for({&x, &weight, &bias}, {});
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
    kernel(kHeader, "group_moments", x.scalar_type(), {vector})
        .start(x.device(), {count * kWarps, 32}, parts.data_ptr(), x.const_data_ptr(),
               int32_t(x.numel() / count));
    kernel(kHeader, "group_scales", x.scalar_type())
        .start(x.device(), {count, 32}, means.data_ptr(), inverses.data_ptr(), a.data_ptr(),
               b.data_ptr(), parts.data_ptr(), weight.const_data_ptr(), bias.const_data_ptr(),
               int32_t(groups), int32_t(channels / groups), float(arguments[7].toDouble()));
    return {recorded([&] { return at::addcmul(b, x, a).to(x.scalar_type()); }), means, inverses};
  }
};

}  // namespace add2::fuse
