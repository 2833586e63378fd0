// The layers of a convolutional network.
//
// cuDNN's kernels work on images whose channels come last, and it transposes any other on the way
// in and out. Here those two copies are steps, so they join the pointwise work on either side.
// Between two convolutions they cancel. The program still sees the strides that eager gives.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "lowerings.h"

namespace add2::fuse::lower {
namespace {

// A check could hardly tell two orders of fewer apart.
constexpr int64_t kFewestTerms = 16;

// As good as a new tensor's, for all that cuDNN cares.
constexpr int kAlignment = 32;

// A new thread may get the id of one that has ended, but it gets none of that thread's plans.
int64_t thread_number() {
  static std::atomic<int64_t> count{0};
  static thread_local const int64_t number = ++count;
  return number;
}

// Whether it has yet to be computed, from an image whose channels come last. A check's probe stands
// for such a tensor.
bool comes_channels_last(const Tensor& x) {
  if (mode == Mode::Comparing) return true;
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

at::MemoryFormat channels_last(const Tensor& x) {
  return x.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

// Whether it is an image, or a video, whose channels come first.
bool is_planar(const Tensor& x) {
  return (x.dim() == 4 || x.dim() == 5) && (x.is_cuda() || cpu_plays_gpu) && is_recordable(x) &&
         x.is_contiguous() && x.is_floating_point() && x.scalar_type() != at::kDouble &&
         is_aligned(x, kAlignment) && x.size(1) > 1 && x.numel() < INT32_MAX &&
         x.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

// An image of one pixel is in both formats. A call on its "copy" would be lowered again, for ever.
bool can_be_transposed(const Tensor& x) {
  return is_planar(x) && !x.is_contiguous(channels_last(x));
}

Tensor per_channel(const Tensor& values, const Tensor& image) {
  at::DimVector sizes(image.dim() - 1, 1);
  sizes[0] = -1;
  return values.view(sizes);
}

// Another order of a sum changes very few 16-bit results. So every other filter is here its own
// negative when read backwards, and the image is level over long stretches. The terms then
// cancel, and what comes out is the rounding errors alone.
torch::jit::Stack telling_images(const Lowering& l, int64_t stretch) {
  const Tensor &x = l.tensor(0), &weight = l.tensor(1);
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

  torch::jit::Stack stack = l.arguments.vec();
  stack[0] = images, stack[1] = filters;
  if (l.has(2)) {
    stack[2] = drawn({weight.size(0)}, 2);
    stack[2].toTensor().slice(0, 0, {}, 2).zero_();
  }
  return stack;
}

// Undefined unless x is lazy as a copy of a whole image whose channels come last.
Tensor original_of(const Tensor& x) {
  const auto* const lazy = LazyTensor::of(x);
  if (!lazy || !Tape::get().last_writes().empty()) return {};
  const Step& step = *Tape::to_compute(*lazy)->step;
  const View* const source = step.copied();
  if (!source || source->node->step || !step.result.is_same(Layout::of(x))) return {};
  const Tensor original = source->layout.on(source->node->storage);
  const bool fits = original.dtype() == x.dtype() && original.sizes() == x.sizes() &&
                    original.is_contiguous(channels_last(x)) && is_aligned(original, kAlignment);
  if (fits) step.note_gain();
  return fits ? original : Tensor();
}

// If the program still holds x, as for a residual sum, that becomes a copy of the copy. It would
// otherwise be stored as well.
Tensor stored_channels_last(const Tensor& x) {
  if (const Tensor original = original_of(x); original.defined()) return original;
  const auto* const lazy = LazyTensor::of(x);
  const bool can_follow = lazy && !lazy->lazy_storage()->is_saved &&
                          x.nbytes() == storage_of(x).nbytes() &&
                          (!x.is_inference() || c10::InferenceMode::is_enabled());
  const Tensor copy = recorded([&] { return x.contiguous(channels_last(x)); });
  if (can_follow && !copy.is_same(x)) recorded([&] { return x.copy_(copy); });
  return copy;
}

bool is_bias(const Tensor& bias, const Tensor& weight) {
  return is_recordable(bias) && bias.dtype() == weight.dtype() &&
         bias.device() == weight.device() && bias.sizes() == at::IntArrayRef(weight.size(0));
}

// Of equals torch keeps the first, and of NaNs the last.
Tensor pool_pairs(Tensor pooled) {
  for (const int dim : {3, 2}) {
    const Tensor a = pooled.slice(dim, 0, {}, 2), b = pooled.slice(dim, 1, {}, 2);
    pooled = at::where((b > a) | b.isnan(), b, a);
  }
  return pooled;
}

// What the forward and the backward operator share. Each has the stride, the padding, the dilation,
// `transposed`, the output's padding and the groups in a row, from argument `first` on.
struct Convolution {
  Convolution(const Lowering& l, int input, int first)
      : x(l.tensor(input)),
        weight(l.tensor(input + 1)),
        stride(l.arguments[first].toDimVector()),
        padding(l.arguments[first + 1].toDimVector()),
        dilation(l.arguments[first + 2].toDimVector()),
        output_padding(l.arguments[first + 4].toDimVector()),
        is_plain(!l.arguments[first + 3].toBool() && l.arguments[first + 5].toInt() == 1) {}

  bool gains_from_channels_last() const {
    if (!is_plain || is_small(x) || !can_be_transposed(x) || !is_planar(weight) ||
        !c10::isReducedFloatingType(x.scalar_type()) || weight.dtype() != x.dtype() ||
        weight.device() != x.device() || weight.dim() != x.dim() || weight.size(1) != x.size(1))
      return false;
    const int64_t terms = weight.numel() / weight.size(0);
    if (dilation.empty() || dilation.back() < 1 || terms < kFewestTerms ||
        !at::globalContext().userEnabledCuDNN())
      return false;
    // Only a large one is worth a transposition. One that is a matrix product in either layout
    // never is.
    const bool is_product = terms == x.size(1) && c10::multiply_integers(stride) == 1;
    return !(is_product || is_small(x, /*millions=*/8)) || comes_channels_last(x);
  }

  // cuDNN chooses a kernel for each layout by all of this, and torch keeps it for the thread.
  // The two mostly add in one order.
  Lowering::Regime regime(int64_t options) const {
    const at::Context& context = at::globalContext();
    Lowering::Regime all{options, context.deterministicCuDNN(), context.deterministicAlgorithms(),
                         context.allowTF32CuDNN(at::Float32Op::CONV), thread_number()};
    for (const at::IntArrayRef part : std::initializer_list<at::IntArrayRef>{
             x.sizes(), weight.sizes(), stride, padding, dilation}) {
      all.push_back(part.size());
      all.append(part.begin(), part.end());
    }
    return all;
  }

  const Tensor &x, &weight;
  const at::DimVector stride, padding, dilation, output_padding;
  const bool is_plain;
};

// The input's gradient is a sum over the filters, and the weight's a sum over the batch. The terms
// of both cancel here.
torch::jit::Stack telling_gradients(const Lowering& l) {
  const auto symmetric = [](Tensor values, int dim) { return values.add_(values.flip(dim)); };
  torch::jit::Stack stack = l.arguments.vec();
  stack[0] = symmetric(cancelling_values(l.tensor(0).sizes(), l.tensor(0), 0, /*dims=*/0), 1);
  stack[1] = symmetric(spread_values(l.tensor(1).sizes(), l.tensor(1), 1), 0);
  stack[2] = cancelling_values(l.tensor(2).sizes(), l.tensor(2), 2, /*dims=*/0);
  return stack;
}

}  // namespace

// convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
bool convolution(Lowering& l) {
  const Convolution call(l, 0, 3);
  if (!call.gains_from_channels_last() || (l.has(2) && !is_bias(l.tensor(2), call.weight)))
    return false;
  const auto probe = [&] {
    return telling_images(l, 4 * call.weight.size(-1) * call.dilation.back());
  };
  if (!l.is_verified(call.regime(l.has(2)), probe, /*is_expected=*/true)) return false;
  const Tensor input = stored_channels_last(call.x);
  return l.finish({recorded([&] {
    const Tensor y = at::convolution(input, call.weight.contiguous(channels_last(input)), {},
                                     call.stride, call.padding, call.dilation, /*transposed=*/false,
                                     call.output_padding, /*groups=*/1);
    const Tensor planar = y.clone(at::MemoryFormat::Contiguous);
    return l.has(2) ? planar.add_(per_channel(l.tensor(2), y)) : planar;
  })});
}

// convolution_backward(grad, input, weight, bias_sizes, stride, ..., groups, wanted)
bool convolution_backward(Lowering& l) {
  constexpr int64_t kFewestSamples = 2;  // The probe's terms cancel between the samples.
  const Tensor& grad = l.tensor(0);
  const Convolution call(l, 1, 4);
  const c10::List<bool> wanted = l.arguments[10].toBoolList();
  const bool of_input = wanted[0], of_weight = wanted[1], of_bias = wanted[2];
  if (!call.gains_from_channels_last() || !is_planar(grad) || grad.dtype() != call.x.dtype() ||
      grad.device() != call.x.device() || grad.dim() != call.x.dim() ||
      grad.size(0) < kFewestSamples || grad.size(1) < kFewestTerms || !(of_input || of_weight) ||
      !l.is_verified(
          call.regime(of_input + 2 * of_weight + 4 * of_bias), [&] { return telling_gradients(l); },
          /*is_expected=*/true))
    return false;
  const Tensor input = stored_channels_last(call.x);
  return recorded([&] {
    const at::MemoryFormat format = channels_last(input);
    const auto [to_input, to_weight, none] = at::convolution_backward(
        grad.contiguous(format), input, call.weight.contiguous(format), std::nullopt, call.stride,
        call.padding, call.dilation,
        /*transposed=*/false, call.output_padding, /*groups=*/1, {of_input, of_weight, false});
    const auto planar = [](const Tensor& x) {
      return x.defined() ? x.clone(at::MemoryFormat::Contiguous) : x;
    };
    const at::DimVector but_channels =
        grad.dim() == 4 ? at::DimVector{0, 2, 3} : at::DimVector{0, 2, 3, 4};
    return l.finish(
        {planar(to_input), planar(to_weight), of_bias ? grad.sum(but_channels) : Tensor()});
  });
}

// max_pool2d(self, kernel_size, stride, padding, dilation, ceil_mode)
bool max_pool(Lowering& l) {
  constexpr int64_t kProbed = 32, kWidest = 5;
  const Tensor& x = l.tensor(0);
  if (!can_be_transposed(x) || x.dim() != 4 || is_small(x)) return false;
  Lowering::Regime regime;
  for (int i = 1; i <= 4; ++i) {
    at::DimVector sizes = l.arguments[i].toDimVector();
    if (sizes.empty()) sizes = l.arguments[1].toDimVector();
    if (sizes.empty() || sizes.front() != sizes.back() || sizes.size() > 2 || sizes[0] > kWidest)
      return false;
    regime.push_back(sizes[0]);
  }
  const auto is_even = [&](int dim) { return x.size(dim) % 2 == 0 && x.size(dim) > 2; };
  const bool halves = regime == Lowering::Regime{2, 2, 0, 1} && is_even(2) && is_even(3);
  if (!halves && !comes_channels_last(x)) return false;
  regime.insert(regime.end(), {halves, l.arguments[5].toBool()});
  const auto probe = [&] {
    const auto values = [&](int which) {
      return probe_values({2, 3, kProbed, kProbed}, x.scalar_type(), which);
    };
    torch::jit::Stack stack = l.arguments.vec();
    stack[0] = at::stack({values(0), values(1)}, -1).flatten(-2).to(x.device());
    return stack;
  };
  if (!l.is_verified(regime, probe)) return false;
  const auto sizes = [&](int i) { return l.arguments[i].toDimVector(); };
  return l.finish({recorded([&] {
    if (halves) return pool_pairs(x);
    return at::max_pool2d(stored_channels_last(x), sizes(1), sizes(2), sizes(3), sizes(4),
                          l.arguments[5].toBool())
        .clone(at::MemoryFormat::Contiguous);
  })});
}

}  // namespace add2::fuse::lower
