// The layers of a convolutional network.
//
// cuDNN's kernels work on images whose channels come last, and it transposes any other on the way
// in and out. Here those two copies are steps, so they join the pointwise work on either side.
// Between two convolutions they cancel. The program still sees the strides that eager gives.
#pragma once

#include "decomposition.h"

namespace add2::fuse {

class ConvolutionLayers : public Decomposition {
 public:
  using Decomposition::Decomposition;

  // convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
  bool convolution() {
    const Tensor &x = tensor(0), &weight = tensor(1);
    if (!is_planar(x) || !is_planar(weight) || !c10::isReducedFloatingType(x.scalar_type()) ||
        weight.dtype() != x.dtype() || weight.device() != x.device() || weight.dim() != x.dim() ||
        weight.size(1) != x.size(1) || (has_bias() && !is_weight(2, weight, /*dim=*/0)))
      return false;
    const at::Context& context = at::globalContext();
    const at::DimVector stride = arguments_[3].toDimVector(),
                        dilation = arguments_[5].toDimVector();
    const int64_t terms = weight.numel() / weight.size(0);
    if (arguments_[6].toBool() || arguments_[8].toInt() != 1 || dilation.empty() ||
        dilation.back() < 1 || terms < kFewestTerms || !context.userEnabledCuDNN() || is_small(x))
      return false;
    // Only a large one is worth a transposition. One that is a matrix product in either layout
    // never is.
    const bool is_product = terms == x.size(1) && c10::multiply_integers(stride) == 1;
    if ((is_product || is_small(x, /*millions=*/8)) && !comes_channels_last(x)) return false;

    // cuDNN chooses a kernel for each layout by all of this, and torch keeps it for the thread.
    // The two mostly add in one order.
    std::vector<int64_t> regime{has_bias(), context.deterministicCuDNN(),
                                context.deterministicAlgorithms(),
                                context.allowTF32CuDNN(at::Float32Op::CONV), thread_number()};
    for (const at::DimVector& part : {at::DimVector(x.sizes()), at::DimVector(weight.sizes()),
                                      stride, arguments_[4].toDimVector(), dilation}) {
      regime.push_back(part.size());
      regime.insert(regime.end(), part.begin(), part.end());
    }
    const auto probe = [&] { return telling_arguments(4 * weight.size(-1) * dilation.back()); };
    if (!run_if_trusted(regime, convolve_channels_last, probe, /*is_expected=*/true)) return false;
    if (log) log->left.push_back({name_of(op_), Log::Left::Reason::NotPointwise});
    return true;
  }

  // max_pool2d(self, kernel_size, stride, padding, dilation, ceil_mode)
  bool max_pool() {
    constexpr int64_t kProbed = 32, kWidest = 5;
    const Tensor& x = tensor(0);
    if (!is_planar(x) || x.dim() != 4 || is_small(x)) return false;
    std::vector<int64_t> regime;
    for (int i = 1; i <= 4; ++i) {
      at::DimVector sizes = arguments_[i].toDimVector();
      if (sizes.empty()) sizes = arguments_[1].toDimVector();
      if (sizes.empty() || sizes.front() != sizes.back() || sizes.size() > 2 || sizes[0] > kWidest)
        return false;
      regime.push_back(sizes[0]);
    }
    const auto is_even = [&](int dim) { return x.size(dim) % 2 == 0 && x.size(dim) > 2; };
    const bool halves = regime == std::vector<int64_t>{2, 2, 0, 1} && is_even(2) && is_even(3);
    if (!halves && !comes_channels_last(x)) return false;
    regime.insert(regime.end(), {halves, arguments_[5].toBool()});
    const auto probe = [&] {
      const auto values = [&](int which) {
        return probe_values({2, 3, kProbed, kProbed}, x.scalar_type(), which);
      };
      torch::jit::Stack stack = arguments_.vec();
      stack[0] = at::stack({values(0), values(1)}, -1).flatten(-2).to(x.device());
      return stack;
    };
    return run_if_trusted(regime, halves ? pool_pairs : pool_channels_last, probe);
  }

  // native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps), where the
  // statistics are given. A small one would pay more for being decomposed than it gains.
  bool batch_norm() {
    const Tensor& x = tensor(0);
    if (arguments_[5].toBool() || !x.is_cuda() || x.dim() != 4 || !is_recordable(x)) return false;
    if (!is_weight(1, x) || !is_weight(2, x) || !is_weight(3, x) || !is_weight(4, x)) return false;
    const at::MemoryFormat format = x.suggest_memory_format();
    const int64_t small = (LazyTensor::of(x) ? 1 : 4) * cuda::tuning::kCompiledAbove;
    if (!x.is_contiguous(format) || x.size(1) == 1 || x.size(2) == 1 || x.size(3) == 1 ||
        x.numel() <= small || x.numel() >= INT32_MAX || x.size(0) == 1)
      return false;
    const auto probe = [&] {
      const auto column = [&](int which) { return values_like(x, {24}, which); };
      const Tensor image = values_like(x, {2, 24, 16, 16}, 0).contiguous(format);
      return torch::jit::Stack{image,           column(1), column(2), column(3),
                               column(4).abs(), false,     0.1,       1e-5};
    };
    return run_if_trusted({int(format)}, normalise_channels, probe);
  }

 private:
  // A check could hardly tell two orders of fewer apart.
  static constexpr int64_t kFewestTerms = 16;

  // As good as a new tensor's, for all that cuDNN cares.
  static constexpr int kAlignment = 32;

  // A new thread may get the id of one that has ended, but it gets none of that thread's plans.
  static int64_t thread_number() {
    static std::atomic<int64_t> count{0};
    static thread_local const int64_t number = ++count;
    return number;
  }

  bool has_bias() const { return arguments_[2].isTensor() && tensor(2).defined(); }

  // Whether it has yet to be computed, from an image whose channels come last.
  static bool comes_channels_last(const Tensor& x) {
    const auto* const lazy = LazyTensor::of(x);
    if (!lazy) return false;
    for (const NodePointer& node : steps_behind(lazy->lazy_storage()->node)) {
      for (const Operand& input : node->step->operands) {
        const Layout& layout = input.layout;
        if (int64_t(layout.sizes.size()) == x.dim() && layout.strides[1] == 1 &&
            layout.strides.back() > 1 && layout.numel() >= x.numel())
          return true;
      }
    }
    return false;
  }

  static at::MemoryFormat channels_last(const Tensor& x) {
    return x.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
  }

  // Whether it is an image, or a video, whose channels come first.
  static bool is_planar(const Tensor& x) {
    return (x.dim() == 4 || x.dim() == 5) && is_dense_float(x) && is_aligned(x, kAlignment) &&
           x.size(1) > 1 && x.numel() < INT32_MAX &&
           x.suggest_memory_format() == at::MemoryFormat::Contiguous;
  }

  static Tensor per_channel(const Tensor& values, const Tensor& image) {
    at::DimVector sizes(image.dim() - 1, 1);
    sizes[0] = -1;
    return values.view(sizes);
  }

  // Another order of a sum changes very few 16-bit results. So every other filter is here its own
  // negative when read backwards, and the image is level over long stretches. The terms then
  // cancel, and what comes out is the rounding errors alone.
  torch::jit::Stack telling_arguments(int64_t stretch) const {
    const Tensor &x = tensor(0), &weight = tensor(1);
    const auto drawn = [&](at::IntArrayRef sizes, int which) {
      return probe_values(sizes, x.scalar_type(), which, /*has_edges=*/false).to(x.device());
    };
    const Tensor filters = drawn(weight.sizes(), 1),
                 cancelling = filters.flatten(1).slice(0, 0, {}, 2);
    cancelling.sub_(cancelling.flip(1));
    at::DimVector sizes(x.dim(), 1);
    sizes[0] = x.size(0), sizes[1] = x.size(1), sizes.back() = ceil_div(x.size(-1), stretch);
    const Tensor levels = drawn(sizes, 0);
    const Tensor stretched = (levels + levels.flip(1)).repeat_interleave(stretch, -1);
    const Tensor images =
        at::empty(x.sizes(), x.options()).copy_(stretched.narrow(-1, 0, x.size(-1)));

    // Sums of negative zeros, subnormals, an infinity and a NaN.
    if (filters.size(0) > 1) filters[1].abs_().neg_();
    const int64_t band = x.size(-2) / 4;
    images[0].narrow(-2, 0, band).zero_();
    images[0].narrow(-2, band, band).mul_(x.scalar_type() == at::kHalf ? 0x1p-18 : 0x1p-128);
    images.view(-1)[0].fill_(INFINITY), images.view(-1)[-1].fill_(NAN);

    torch::jit::Stack stack = arguments_.vec();
    stack[0] = images, stack[1] = filters;
    if (has_bias()) {
      stack[2] = drawn({weight.size(0)}, 2);
      stack[2].toTensor().slice(0, 0, {}, 2).zero_();
    }
    return stack;
  }

  // If the program still holds x, as for a residual sum, that becomes a copy of the copy. It would
  // otherwise be stored as well.
  static Tensor stored_channels_last(const Tensor& x) {
    if (const Tensor original = original_of(x); original.defined()) return original;
    const auto* const lazy = LazyTensor::of(x);
    const bool can_follow = lazy && !lazy->lazy_storage()->is_saved &&
                            x.nbytes() == lazy->lazy_storage()->storage.nbytes() &&
                            (!x.is_inference() || c10::InferenceMode::is_enabled());
    const Tensor copy = recorded([&] { return x.contiguous(channels_last(x)); });
    if (can_follow && !copy.is_same(x)) recorded([&] { return x.copy_(copy); });
    Tape::get().flush_for({&copy}, {});
    return copy;
  }

  // Undefined unless x is lazy as a copy of a whole image whose channels come last.
  static Tensor original_of(const Tensor& x) {
    const auto* const lazy = LazyTensor::of(x);
    if (!lazy || !Tape::get().last_writes().empty()) return {};
    const Step& step = *Tape::to_compute(*lazy)->step;
    const View* const source = step.copied();
    if (!source || source->node->step || !step.result.is_same(Layout::of(x))) return {};
    const Tensor original = source->layout.on(source->node->storage);
    const bool fits = original.dtype() == x.dtype() && original.sizes() == x.sizes() &&
                      original.is_contiguous(channels_last(x)) && is_aligned(original, kAlignment);
    return fits ? original : Tensor();
  }

  static Results convolve_channels_last(Arguments arguments) {
    const Tensor& weight = arguments[1].toTensor();
    const Tensor x = stored_channels_last(arguments[0].toTensor());
    Tape::get().flush_for({&weight}, {});
    const auto sizes = [&](int i) { return arguments[i].toDimVector(); };
    const Tensor y = at::convolution(x, weight.contiguous(channels_last(x)), {}, sizes(3), sizes(4),
                                     sizes(5), /*transposed=*/false, sizes(7), /*groups=*/1);
    const Tensor bias = arguments[2].toOptional<Tensor>().value_or(Tensor());
    return recorded([&] {
      const Tensor planar = y.clone(at::MemoryFormat::Contiguous);
      return Results{bias.defined() ? planar.add_(per_channel(bias, y)) : planar};
    });
  }

  static Results pool_channels_last(Arguments arguments) {
    const auto sizes = [&](int i) { return arguments[i].toDimVector(); };
    const Tensor y = at::max_pool2d(stored_channels_last(arguments[0].toTensor()), sizes(1),
                                    sizes(2), sizes(3), sizes(4), arguments[5].toBool());
    return {recorded([&] { return y.clone(at::MemoryFormat::Contiguous); })};
  }

  // Of equals torch keeps the first, and of NaNs the last.
  static Results pool_pairs(Arguments arguments) {
    Tensor pooled = arguments[0].toTensor();
    for (const int dim : {3, 2}) {
      pooled = recorded([&] {
        const Tensor a = pooled.slice(dim, 0, {}, 2), b = pooled.slice(dim, 1, {}, 2);
        return at::where((b > a) | b.isnan(), b, a);
      });
    }
    return {pooled};
  }

  static Results normalise_channels(Arguments arguments) {
    const auto given = [&](int i) -> const Tensor& { return arguments[i].toTensor(); };
    const auto column = [&](const Tensor& values) { return per_channel(values, given(0)); };
    return recorded([&] {
      const Tensor mean = given(3).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true),
                   inverse = (given(4).to(at::kFloat) + arguments[7].toDouble()).rsqrt();
      const Tensor scaled = (given(0) - column(mean)) * column(given(1));
      return Results{
          at::addcmul(column(given(2)), scaled, column(inverse)).to(given(0).scalar_type()), mean,
          inverse};
    });
  }
};

}  // namespace add2::fuse
