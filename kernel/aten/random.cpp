// Dropout and the random fills of a GPU, with torch's very numbers. See add2/functors/random.h.
//
// A call reserves its part of the generator's stream when it is recorded, and not when it is run.
// So the generator is always where torch would have left it.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "add2/device/index_map.h"
#include "add2/device/pack.h"
#include "add2/functors/random.h"
#include "add2/torch/scalars.h"
#include "lowerings.h"

#ifdef ADD2_WITH_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

namespace add2::fuse::lower {
namespace {

constexpr int64_t kRandomBlock = 256;

// torch's grid has a thread for each element, until it fills the GPU.
int64_t most_threads(at::Device device) {
  const Processors processors = Processors::of(device);
  return processors.count * (processors.threads_each / kRandomBlock) * kRandomBlock;
}

// The members of a RandomStream. A thread draws `run` numbers at a time.
std::array<Number, 5> reserve([[maybe_unused]] const std::optional<at::Generator>& given,
                              const Tensor& x, [[maybe_unused]] int64_t run) {
  const int64_t threads =
      std::min(ceil_div(x.numel(), kRandomBlock) * kRandomBlock, most_threads(x.device()));
  int64_t seed = 0, offset = 0, graph_offset = -1;
#ifdef ADD2_WITH_CUDA
  const CurrentStream on_its_device(x.device());
  auto* const generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      given, at::cuda::detail::getDefaultCUDAGenerator(x.get_device()));
  const std::lock_guard lock(generator->mutex_);
  const at::PhiloxCudaState state =
      generator->philox_cuda_state(run * ceil_div(x.numel(), run * threads));
  seed = state.seed_.val, offset = state.offset_.val;
  if (state.captured_) graph_offset = state.offset_intragraph_;
#endif
  const auto number = [](int64_t value) { return Number(value, at::kLong); };
  return {number(seed), number(offset), number(graph_offset), number(threads),
          number(bit_cast<int64_t>(cuda::Divisor::of(threads)))};
}

bool may_draw_for(const Tensor& x) {
  return is_recordable(x) && x.is_cuda() && x.is_non_overlapping_and_dense() &&
         x.numel() < INT32_MAX / 8 && (is_gpu_float(x) || x.scalar_type() == at::kBool);
}

// A probe's length is an odd multiple of `vector`. A large one takes several rounds of the grid.
int64_t probe_length(const Tensor& x, int64_t vector) {
  const int64_t most = most_threads(x.device());
  return vector *
         (x.numel() > most ? most * ceil_div(8, vector) * (vector > 4 ? 2 : 1) + 1001 : 4001);
}

// A fill whose last argument is its generator. `probe` has the numbers for its check.
bool draw_into(Lowering& l, const char* functor, std::initializer_list<double> numbers,
               std::initializer_list<c10::IValue> probe) {
  const Tensor& self = *l.target;
  const auto given = l.generator ? l.generator : l.arguments.back().toOptional<at::Generator>();
  if (!may_draw_for(self) || (given && (!given->defined() || given->device().type() != at::kCUDA)))
    return false;
  const auto arguments = [&] {
    torch::jit::Stack stack{at::empty({probe_length(self, 1)}, self.options())};
    stack.insert(stack.end(), probe), stack.emplace_back();
    return stack;
  };
  const auto torchs = [&](torch::jit::Stack& stack, const at::Generator& generator) {
    stack.back() = generator;
    l.overload.op.callBoxed(stack);
  };
  if (!l.is_verified_against({self.numel() > most_threads(self.device())}, arguments, torchs))
    return false;

  Pointwise formula{functor, at::kFloat, at::kFloat, {{Position(), /*is_uncast=*/true}}};
  for (const double number : numbers) formula.inputs.push_back({Number(number, at::kFloat)});
  for (const Number& number : reserve(given, self, 4))
    formula.inputs.push_back({number, /*is_uncast=*/true});
  // Each element takes a whole call of Philox.
  formula.is_costly = formula.is_never_recomputed = true;
  l.kind = Invocation::Kind::Primitive;
  return l.write(std::move(formula), self.sizes());
}

}  // namespace

// native_dropout(input, p, train). Its mask is a step, and so a backward pass can draw it again.
bool dropout(Lowering& l) {
  const Tensor& x = l.tensor(0);
  const double p = l.arguments[1].toDouble();
  if (!may_draw_for(x) || !x.is_floating_point() || !(0 < p && p < 1) ||
      !is_aligned(x, cuda::kPackBytes) || !l.arguments[2].toOptional<bool>().value_or(true))
    return false;
  const int64_t vector =
      std::min<int64_t>(x.numel() & -x.numel(), cuda::kPackBytes / x.element_size());
  // Single elements are counted in their logical order. From 2.16 on, pairs use other words.
  if ((vector == 1 && !x.is_contiguous()) || (vector == 2 && ADD2_TORCH >= 216)) return false;
  const auto probe = [&] {
    const Tensor values = spread_values({probe_length(x, vector)}, x, 0);
    values.narrow(0, 0, 4001).copy_(values_like(x, {4001}, 0));
    return torch::jit::Stack{values, 0.15, true};
  };
  const auto torchs = [](torch::jit::Stack& stack, const at::Generator& generator) {
    const auto [result, mask] =
        at::_fused_dropout(stack[0].toTensor(), 1 - stack[1].toDouble(), generator);
    stack = {result, mask.view(at::kBool)};
  };
  if (!l.is_verified_against({vector, x.numel() > most_threads(x.device())}, probe, torchs))
    return false;

  const Value input = l.read(x)[0];
  const float keep = 1 - p;
  const auto [seed, offset, graph_offset, threads, by_threads] =
      reserve(l.generator, x, ADD2_TORCH >= 216 ? std::max<int64_t>(vector, 4) : 4);
  const Value mask =
      l.map(spelled("DropoutMask<{}>", {vector}), Layout::dense(at::kBool, x.sizes(), x.strides()),
            {Position(), Number(int32_t(RandomStream::words_below(keep)), at::kInt), seed, offset,
             graph_offset, threads, by_threads},
            /*is_costly=*/true);
  return l.finish({l.map("Dropped", Layout::dense(x.scalar_type(), x.sizes(), x.strides()),
                         {input, mask, Number(1 / keep, at::kFloat)}),
                   mask});
}

// uniform_(self, from, to, generator). torch rounds the bounds and their distance to the dtype.
bool uniform(Lowering& l) {
  const at::ScalarType dtype = l.target->scalar_type();
  const double from = l.arguments[1].toDouble(), to = l.arguments[2].toDouble();
  if (!is_gpu_float(*l.target) || !(from <= to) || !std::isfinite(to - from) ||
      !fits(from, dtype) || !fits(to, dtype) || !fits(to - from, dtype))
    return false;
  const auto narrowed = [&](float x) { return round_to(*engine_dtype(dtype), x); };
  const float low = narrowed(from), high = narrowed(to);
  return draw_into(l, spelled("UniformBetween<{}>", {spelled(dtype)}),
                   {low, high, narrowed(high - low)}, {-0.3, 1.7});
}

// normal_(self, mean, std, generator)
bool normal(Lowering& l) {
  const double mean = l.arguments[1].toDouble(), deviation = l.arguments[2].toDouble();
  return is_gpu_float(*l.target) && deviation >= 0 && fits(mean, at::kFloat) &&
         fits(deviation, at::kFloat) && draw_into(l, "Normal", {mean, deviation}, {0.3, 1.7});
}

// bernoulli_(self, p, generator)
bool bernoulli(Lowering& l) {
  const double p = l.arguments[1].toDouble();
  return 0 <= p && p <= 1 && draw_into(l, "Bernoulli", {p}, {0.3});
}

}  // namespace add2::fuse::lower
