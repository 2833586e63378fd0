#include "lowered.h"

#include <ATen/ScalarOps.h>

#include "../add.h"
#include "../aten/lowerings.h"
#include "../capture/recorder.h"
#include "add2/functors/activations.h"
#include "add2/functors/arithmetic.h"
#include "add2/functors/moves.h"
#include "gains.h"

namespace add2::enable {
namespace {

using fuse::Layout;

// The dimension along which a layout has its smallest step, counted from the end; 0 if it has none.
int64_t fastest_dim(at::IntArrayRef sizes, at::IntArrayRef strides) {
  int64_t fastest = 0;
  for (int64_t d = -1; d >= -int64_t(sizes.size()); --d) {
    const bool moves = sizes.end()[d] > 1 && strides.end()[d] != 0;
    if (moves && (fastest == 0 || strides.end()[d] < strides.end()[fastest])) fastest = d;
  }
  return fastest;
}

class PointwiseCall {
 public:
  PointwiseCall(const CallContext& context, const fuse::Lowering& lowering)
      : formula(std::get<fuse::Pointwise>(lowering.step->formula)),
        context_(context),
        lowering_(lowering),
        result_(lowering.target ? Layout::of(*lowering.target) : lowering.step->result) {}

  const fuse::Pointwise& formula;

  Scalar member() const { return Scalar::at(&formula.members[0].bits, formula.members[0].dtype); }

  // `order` has the formula's inputs in the order of the functor's.
  template <class Op>
  Taken run(const Op& op, Work work = Work::Light, std::initializer_list<int> order = {0, 1, 2},
            Elements elements = Elements::Values, std::optional<at::ScalarType> common = {}) const {
    // Which of two float64 NaNs a GPU keeps was up to the compiler of this very torch.
    constexpr bool kFollowsNans =
        std::is_same_v<Op, Add> || std::is_same_v<Op, Copy> || Op::kSelects;
    if (!kFollowsNans && formula.common == at::kDouble && context_.device.is_cuda())
      return std::nullopt;
    const Traits traits = traits_for(work);
    const bool is_large = traits.numel > cuda::tuning::kCompiledAbove;
    if (minds_speed() &&
        (!(context_.device.is_cuda() ? gains_on_gpu(traits) : gains_on_cpu(traits)) ||
         (!is_large && result_.sizes.size() > cuda::kUsualRank)))
      return std::nullopt;
    const Tensor* inputs[Op::kInputs];
    cuda::Key key{engine_dtype(common.value_or(formula.common), elements),
                  {engine_dtype(result_.dtype, elements)}};
    for (int i = 0; i < Op::kInputs; ++i) {
      inputs[i] = tensor_of(formula.inputs[order.begin()[i]]);
      key.stored[1 + i] = inputs[i] ? engine_dtype(inputs[i]->scalar_type(), elements) : key.common;
      if (inputs[i] ? context_.out && may_clobber(*context_.out, *inputs[i])
                    : !Op::kTakesNumbers && context_.device.is_cuda())
        return std::nullopt;
    }
    if (!context_.has_kernel<Op>(key, is_large && (traits.casts || !traits.is_dense)) ||
        !context_.is_trusted())
      return std::nullopt;

    const Tensor result =
        context_.out ? *context_.out
                     : allocate(result_.sizes, result_.strides, result_.dtype, context_.device);
    Plan plan(key.common);
    plan.add_output(result.mutable_data_ptr(), key.stored[0]);
    for (int i = 0; i < Op::kInputs; ++i) {
      if (inputs[i]) {
        plan.add_input(inputs[i]->const_data_ptr(), key.stored[1 + i]);
      } else {
        const auto& number = std::get<fuse::Number>(formula.inputs[order.begin()[i]].source);
        plan.add_constant(
            Scalar::at(&number.bits, engine_dtype(torch_dtype(number.dtype), elements)));
      }
    }
    for (size_t d = result_.sizes.size(); d-- > 0;) {
      plan.add_dim(result_.sizes[d], [&](int k) {
        return k == 0 ? result_.strides[d] : broadcast_stride(*inputs[k - 1], result_.sizes, d);
      });
    }
    plan.simplify();
    context_.launch(plan, op);
    return result;
  }

  // Whether every operand is one stretch of memory with its elements in the same order.
  bool is_dense() const {
    return result_.is_dense() && all_operands([&](const Tensor& x) {
             return x.sizes() == at::IntArrayRef(result_.sizes) &&
                    (x.strides() == at::IntArrayRef(result_.strides) ||
                     Layout{result_.dtype, result_.sizes, at::DimVector(x.strides()),
                            result_.offset}
                         .is_same(result_));
           });
  }

  const Tensor* tensor_of(const fuse::Input& input) const {
    const int* const operand = std::get_if<int>(&input.source);
    return operand ? lowering_.operands[*operand].second : nullptr;
  }

 private:
  template <class Predicate>
  bool all_operands(const Predicate& holds) const {
    return std::all_of(lowering_.operands.begin(), lowering_.operands.end(),
                       [&](auto& x) { return holds(*x.second); });
  }

  // Among the full-size inputs that lie across the result; 0 if there are none.
  int64_t shortest_transposed_side() const {
    const int64_t along = fastest_dim(result_.sizes, result_.strides);
    int64_t shortest = 0;
    for (const auto& [argument, x] : lowering_.operands) {
      const int64_t across =
          x->numel() == result_.numel() ? fastest_dim(x->sizes(), x->strides()) : 0;
      if (across == along || across == 0) continue;
      const int64_t side = std::min(x->size(across), result_.sizes.end()[along]);
      shortest = shortest ? std::min(shortest, side) : side;
    }
    return shortest;
  }

  Traits traits_for(Work work) const {
    const int64_t numel = result_.numel();
    const bool is_dense = this->is_dense();
    const bool has_common_dtype =
        std::all_of(formula.inputs.begin(), formula.inputs.end(), [&](const fuse::Input& input) {
          const Tensor* const x = tensor_of(input);
          return !x || x->dim() == 0 || input.is_uncast || x->scalar_type() == formula.common;
        });
    // A dense masked_fill counts as a cast, since torch would first copy its input.
    const bool casts = !has_common_dtype || result_.dtype != formula.common ||
                       (formula.functor && !strcmp(formula.functor, "MaskedFill"));
    const bool has_whole_parts =
        is_dense || (result_.is_dense() && all_operands([&](const Tensor& x) {
                       return x.numel() == 1 ||
                              (x.numel() == numel && x.is_non_overlapping_and_dense());
                     }));
    return {work,
            int(formula.inputs.size()),
            numel,
            int64_t(c10::elementSize(formula.common)),
            casts,
            is_dense,
            has_whole_parts,
            is_dense ? 0 : shortest_transposed_side()};
  }

  const CallContext& context_;
  const fuse::Lowering& lowering_;
  const Layout result_;
};

// ---- The table's functors, as the kernels that are built

template <int Sign, int First>
Taken add_scaled(const PointwiseCall& call) {
  Scalar alpha = call.member();
  if (Sign < 0) {
    visit(call.formula.members[0].dtype, [&](auto tag) {
      using T = Compute<typename decltype(tag)::type>;
      if constexpr (Neg::kSupports<T>) alpha = Scalar(Neg{}(alpha.as<T>()));
    });
  }
  return call.run(Add{{}, alpha}, Work::Light, {First, 1 - First});
}

template <class Op, Work work>
Taken stateless(const PointwiseCall& call) {
  return call.run(Op{}, work);
}

template <class Op>
Taken rounding_to_dtype(const PointwiseCall& call) {
  return call.run(Op{{}, *engine_dtype(call.formula.common)}, Work::Heavy);
}

// Also `to`, `contiguous`, `clone` and `reshape`, which end here.
Taken copy(const PointwiseCall& call) {
  const at::ScalarType to = call.formula.common,
                       from = call.tensor_of(call.formula.inputs[0])->scalar_type();
  if (to != from) {
    const bool narrows = from == at::kFloat && c10::isReducedFloatingType(to);
    return call.run(Copy{}, Work::Light, {0}, Elements::Values, narrows ? from : to);
  }
  // torch has memcpy for a dense one.
  return minds_speed() && call.is_dense() ? std::nullopt
                                          : call.run(Copy{}, Work::Light, {0}, Elements::Bits);
}

template <int... Order>
Taken select(const PointwiseCall& call) {
  const auto is_cast = [&](const fuse::Input& input) {
    return !input.is_uncast && call.tensor_of(input) &&
           call.tensor_of(input)->scalar_type() != call.formula.common;
  };
  if (std::any_of(call.formula.inputs.begin(), call.formula.inputs.end(), is_cast))
    return std::nullopt;
  return call.run(Where{}, Work::Selecting, {Order...}, Elements::Bits);
}

using Built = Taken (*)(const PointwiseCall&);

const std::pair<std::string_view, Built> kBuilt[] = {
    {"Add", add_scaled<1, 0>},
    {"Mul", stateless<Mul, Work::Light>},
    {"Sub", add_scaled<-1, 0>},
    {"Rsub", add_scaled<-1, 1>},
    {"Div", stateless<Div, Work::Heavy>},
    {"Neg", stateless<Neg, Work::Light>},
    {"Addcmul",
     [](const PointwiseCall& call) { return call.run(Addcmul{{}, call.member()}, Work::Heavy); }},
    {"Where", select<0, 1, 2>},
    {"MaskedFill", select<1, 2, 0>},
    {"Silu", stateless<Silu, Work::Heavy>},
    {"SiluBackward", stateless<SiluBackward, Work::Heavy>},
    {"Gelu", stateless<Gelu, Work::Heavy>},
    {"GeluBackward", stateless<GeluBackward, Work::Heavy>},
    {"GeluTanh", stateless<GeluTanh, Work::Heavy>},
    {"GeluTanhBackward", stateless<GeluTanhBackward, Work::Heavy>},
    {"ExactSigmoid", stateless<ExactSigmoid, Work::Heavy>},
    {"ExactSigmoidBackward", rounding_to_dtype<ExactSigmoidBackward>},
    {"Tanh", stateless<Tanh, Work::Heavy>},
    {"TanhBackward", rounding_to_dtype<TanhBackward>},
};

}  // namespace

Taken run_pointwise(const CallContext& context, const fuse::Overload& overload,
                    fuse::Arguments arguments) {
  if (fuse::is_cpu_scalar_operand(*overload.rule, arguments)) {
    torch::jit::Stack with_number = arguments.vec();
    with_number[1] = at::native::wrapped_scalar_tensor(arguments[1].toTensor().item());
    return run_pointwise(context, overload, with_number);
  }
  fuse::Lowering lowering(overload, arguments, nullptr);
  lowering.rounds_as_gpu = settings.coverage == Coverage::Everything;
  if (!lowering.lower()) return std::nullopt;
  const PointwiseCall call(context, lowering);
  if (!call.formula.functor) return copy(call);
  const std::string_view functor = call.formula.functor;
  const auto built = std::find_if(std::begin(kBuilt), std::end(kBuilt),
                                  [&](auto& x) { return x.first == functor; });
  return built == std::end(kBuilt) ? std::nullopt : built->second(call);
}

bool run_scheduled(const fuse::Overload& overload, torch::jit::Stack& stack) {
  // torch's norms along rows would copy such an input too.
  const Tensor& first = stack[0].toTensor();
  const bool is_norm =
      overload.lower == fuse::lower::layer_norm || overload.lower == fuse::lower::rms_norm;
  if (is_norm && first.dim() > 1 && first.stride(-1) != 1) stack[0] = first.contiguous();
  return fuse::run_alone(overload, stack);
}

}  // namespace add2::enable
