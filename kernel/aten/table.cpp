#include "table.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include "add2/torch/scalars.h"
#include "lowerings.h"

namespace add2::fuse {
namespace {

namespace choices {

bool alpha(Choice& call) {
  const at::Scalar scale = call.arguments[2].toScalar();
  // torch subtracts by adding with -alpha. Unlike a float zero, an integer one stays positive then.
  if (scale.isIntegral(/*includeBool=*/true) && scale.equal(0)) return false;
  return !call.is_on_cpu || scale.equal(1) || scale.equal(-1);
}

// torch's CUDA kernel multiplies by the reciprocal of a number, which it takes in double.
bool div(Choice& call) {
  Pointwise& formula = call.formula;
  const bool rounds = call.arguments.size() > 2 && call.arguments[2].isString();
  if (rounds || std::holds_alternative<Number>(formula.inputs[0].source)) return false;
  if (call.is_on_cpu || std::holds_alternative<int>(formula.inputs[1].source)) return true;
  const c10::IValue& other = call.arguments[1];
  const double divisor =
      (other.isTensor() ? number_in(other.toTensor()) : other.toScalar()).toDouble();
  formula.functor = "Mul";
  formula.inputs[1].source = Number(1 / divisor, at::toOpMathType(formula.common));
  return true;
}

// torch refuses to divide two integers here.
bool addcdiv(Choice& call) {
  return call.arguments[1].toTensor().is_floating_point() ||
         call.arguments[2].toTensor().is_floating_point();
}

bool pow(Choice& call) {
  Pointwise& formula = call.formula;
  if (call.arguments[1].isTensor()) {
    call.is_contiguous = !call.arguments[0].isTensor();
    return !call.is_on_cpu && !(call.is_contiguous && call.arguments[0].toScalar().equal(1));
  }
  const double exponent = call.arguments[1].toScalar().toDouble();
  const double rounded = round_to(*engine_dtype(formula.common), exponent);
  if (exponent == 0 || (call.is_on_cpu && exponent != 1 && exponent != 2)) return false;
  const char* const simpler = exponent == 0.5    ? "Sqrt"
                              : exponent == -0.5 ? "Rsqrt"
                              : exponent == -1   ? "Reciprocal"
                              : rounded == 2     ? "Power<2>"
                              : rounded == 3     ? "Power<3>"
                              : rounded == -2    ? "Power<-2>"
                                                 : nullptr;
  formula.is_costly = !simpler && exponent != 1;
  formula.functor = formula.is_costly ? "PowByNumber" : simpler;
  if (!formula.is_costly) formula.members.clear();
  return true;
}

bool is_nan(const c10::IValue& bound) { return bound.isDouble() && std::isnan(bound.toDouble()); }

bool clamp_min(Choice& call) {
  if (call.arguments[1].isTensor()) call.formula.functor = "Maximum";
  return !is_nan(call.arguments[1]);
}

bool clamp_max(Choice& call) {
  if (call.arguments[1].isTensor()) call.formula.functor = "Minimum";
  return !is_nan(call.arguments[1]);
}

bool clamp(Choice& call) {
  const c10::IValue &low = call.arguments[1], &high = call.arguments[2];
  const bool by_tensors = low.isTensor() || high.isTensor();
  call.formula.functor = high.isNone()  ? (by_tensors ? "Maximum" : "ClampMin")
                         : low.isNone() ? (by_tensors ? "Minimum" : "ClampMax")
                                        : (by_tensors ? "ClampByTensors" : "Clamp");
  return !(low.isNone() && high.isNone()) && !is_nan(low) && !is_nan(high);
}

bool lerp(Choice& call) {
  if (call.arguments[2].isTensor()) call.formula.functor = "LerpByTensor";
  return true;
}

bool gelu(Choice& call) {
  const bool is_backward = call.formula.inputs.size() == 2;
  const std::string_view kind = call.arguments[call.formula.inputs.size()].toStringView();
  if (kind == "tanh") call.formula.functor = is_backward ? "GeluTanhBackward" : "GeluTanh";
  return kind == "tanh" || kind == "none";
}

// The last argument only says where `self` came from.
bool leaky_relu_backward(Choice& call) { return !call.arguments[3].toBool(); }

bool elu_backward(Choice& call) {
  if (call.arguments[4].toBool()) call.formula.functor = "EluBackward<true>";
  return !call.arguments[4].toBool() || call.arguments[1].toScalar().toDouble() >= 0;
}

// The scale is an operand that keeps its precision, and the mask is not broadcast. The result has
// the memory format that the gradient suggests.
bool dropout_backward(Choice& call) {
  const Tensor &grad = call.arguments[0].toTensor(), &mask = call.arguments[1].toTensor();
  const at::MemoryFormat format = grad.suggest_memory_format();
  call.formula.inputs.push_back({call.formula.members.pop_back_val(), /*is_uncast=*/true});
  call.is_contiguous = format == at::MemoryFormat::Contiguous;
  return grad.sizes() == mask.sizes() &&
         (call.is_contiguous ||
          (grad.is_contiguous(format) && !grad.is_contiguous() && mask.is_contiguous(format)));
}

bool masked_fill(Choice& call) {
  call.is_contiguous = true;
  return !call.arguments[2].isTensor() &&
         at::is_expandable_to(call.arguments[1].toTensor().sizes(),
                              call.arguments[0].toTensor().sizes());
}

// torch casts by copying, and the copy's strides would count.
bool where(Choice& call) {
  return std::all_of(call.arguments.begin() + 1, call.arguments.begin() + 3, [&](auto& value) {
    return value.toTensor().scalar_type() == call.formula.common ||
           value.toTensor().is_non_overlapping_and_dense();
  });
}

}  // namespace choices

const Rule kRules[] = {
    {"add", "Add", 2, kArithmetic | kAnyDType | kHasListForm, choices::alpha},
    {"sub", "Sub", 2, kArithmetic | kIntegers | kHasListForm, choices::alpha},
    {"rsub", "Rsub", 2, kArithmetic | kIntegers | kFollowsLastFirst, choices::alpha},
    {"mul", "Mul", 2, kArithmetic | kAnyDType | kHasListForm},
    {"div", "Div", 2, kArithmetic | kHasListForm, choices::div},
    {"pow", "Pow", 1, kPromotes | kExactOnCpus | kCostly | kHasListForm, choices::pow},
    {"neg", "Neg", 1, kIntegers | kExactOnCpus | kHasListForm},
    {"abs", "Abs", 1, kIntegers | kExactOnCpus | kHasListForm},
    {"sign", "Sign", 1, kIntegers | kExactOnCpus | kHasListForm},
    {"sgn", "Sign", 1, kIntegers | kExactOnCpus},
    {"reciprocal", "Reciprocal", 1, kExactOnCpus | kHasListForm},
    {"floor", "Floor", 1, kExactOnCpus | kHasListForm},
    {"ceil", "Ceil", 1, kExactOnCpus | kHasListForm},
    {"trunc", "Trunc", 1, kExactOnCpus | kHasListForm},
    {"round", "Round", 1, kExactOnCpus | kHasListForm},
    {"addcmul", "Addcmul", 3, kPromotes | kHasListForm},
    {"addcdiv", "Addcdiv", 3, kPromotes | kHasListForm, choices::addcdiv},
    {"lerp", "Lerp", 2, kHasListForm, choices::lerp},

    {"eq", "Equal", 2, kComparison},
    {"ne", "NotEqual", 2, kComparison},
    {"lt", "Less", 2, kComparison},
    {"le", "LessEqual", 2, kComparison},
    {"gt", "Greater", 2, kComparison},
    {"ge", "GreaterEqual", 2, kComparison},
    {"isnan", "IsNan", 1, kComparison},
    {"logical_not", "LogicalNot", 1, kComparison},
    {"logical_and", "LogicalAnd", 2, kComparison},
    {"logical_or", "LogicalOr", 2, kComparison},
    {"logical_xor", "LogicalXor", 2, kComparison},
    {"bitwise_not", "BitwiseNot", 1, kBitwise},
    {"bitwise_and", "BitwiseAnd", 2, kBitwise},
    {"bitwise_or", "BitwiseOr", 2, kBitwise},
    {"bitwise_xor", "BitwiseXor", 2, kBitwise},

    {"where", "Where", 3, kAnyDType | kPromotes | kExactOnCpus, choices::where},
    {"masked_fill", "MaskedFill", 3, kAnyDType | kExactOnCpus, choices::masked_fill},
    {"maximum", "Maximum", 2, kIntegers | kPromotes | kHasListForm},
    {"minimum", "Minimum", 2, kIntegers | kPromotes | kHasListForm},
    {"clamp", "Clamp", 1, kIntegers | kPromotes, choices::clamp},
    {"clamp_min", "ClampMin", 1, kIntegers | kPromotes | kHasListForm, choices::clamp_min},
    {"clamp_max", "ClampMax", 1, kIntegers | kPromotes | kHasListForm, choices::clamp_max},

    {"sqrt", "Sqrt", 1, kHasListForm},
    {"rsqrt", "Rsqrt", 1, kHasListForm},
    {"exp", "Exp", 1, kCostly | kHasListForm},
    {"exp2", "Exp2", 1, kCostly},
    {"expm1", "Expm1", 1, kCostly | kHasListForm},
    {"log", "Log", 1, kCostly | kHasListForm},
    {"log2", "Log2", 1, kCostly},
    {"log10", "Log10", 1, kCostly},
    {"log1p", "Log1p", 1, kCostly | kHasListForm},
    {"sin", "Sin", 1, kCostly},
    {"cos", "Cos", 1, kCostly},
    {"tan", "Tan", 1, kCostly},
    {"asin", "Asin", 1, kCostly},
    {"acos", "Acos", 1, kCostly},
    {"atan", "Atan", 1, kCostly},
    {"atan2", "Atan2", 2, kPromotes | kCostly},
    {"sinh", "Sinh", 1, kCostly},
    {"cosh", "Cosh", 1, kCostly},
    {"asinh", "Asinh", 1, kCostly},
    {"acosh", "Acosh", 1, kCostly},
    {"atanh", "Atanh", 1, kCostly},
    {"erf", "Erf", 1, kCostly},
    {"erfc", "Erfc", 1, kCostly},

    {"relu", "Relu", 1, kIntegers},
    {"threshold_backward", "ThresholdBackward", 3, kExactOnCpus | kFollowsLastFirst},
    {"hardtanh", "Clamp", 1, kFollowsFirstAlone, choices::clamp},
    {"hardtanh_backward", "HardtanhBackward", 2},
    {"hardsigmoid", "Hardsigmoid", 1},
    {"hardsigmoid_backward", "HardsigmoidBackward", 2},
    {"hardswish", "Hardswish", 1},
    {"hardswish_backward", "HardswishBackward", 2},
    {"leaky_relu", "LeakyRelu", 1},
    {"leaky_relu_backward", "LeakyReluBackward", 2, kFollowsLastFirst,
     choices::leaky_relu_backward},
    {"elu", "Elu", 1, kCostly},
    {"elu_backward", "EluBackward<false>", 1, kCostly, choices::elu_backward},
    {"softplus", "Softplus", 1, kCostly},
    {"softplus_backward", "SoftplusBackward", 2, kCostly},
    {"mish", "Mish", 1, kCostly},
    {"mish_backward", "MishBackward", 2, kCostly},
    {"sigmoid", "ExactSigmoid", 1, kCostly | kHasListForm},
    {"sigmoid_backward", "ExactSigmoidBackward", 2},
    {"tanh", "Tanh", 1, kCostly | kHasListForm},
    {"tanh_backward", "TanhBackward", 2},
    {"silu", "Silu", 1, kCostly},
    {"silu_backward", "SiluBackward", 2, kCostly},
    {"gelu", "Gelu", 1, kCostly, choices::gelu},
    {"gelu_backward", "GeluBackward", 2, kCostly, choices::gelu},
    {"native_dropout_backward", "Dropped", 2, 0, choices::dropout_backward},

    {"_to_copy", lower::cast},
    {"clone", lower::clone},
    {"copy_", lower::copy},
    {"fill_.Scalar", lower::fill},
    {"zero_", lower::fill},
    {"scalar_tensor", lower::scalar_tensor},
    {"cat", lower::cat},
    {"stack", lower::stack},
    {"constant_pad_nd", lower::pad},
    {"roll", lower::roll},
    {"select_backward", lower::select_backward},
    {"slice_backward", lower::slice_backward},
    {"_foreach_copy_", lower::foreach},
    {"_foreach_zero_", lower::foreach},

    {"native_dropout", lower::dropout},
    {"uniform_", lower::uniform},
    {"normal_", lower::normal},
    {"bernoulli_.float", lower::bernoulli},
    {"rand", nullptr, kCallsOthers},
    {"randn", nullptr, kCallsOthers},
    {"rand_like", nullptr, kCallsOthers},
    {"randn_like", nullptr, kCallsOthers},

    {"gather", lower::gather},
    {"gather_backward", lower::gather_backward, kAboveAutograd},
    {"index_select", lower::index_select},
    {"embedding", nullptr, kCallsOthers},
    {"nll_loss_forward", lower::nll_loss},
    {"nll_loss_backward", lower::nll_loss_backward},

    {"sum.dim_IntList", lower::sum},
    {"sum", nullptr, kCallsOthers},
    {"mean.dim", lower::mean},
    {"mean", nullptr, kCallsOthers},
    {"amax", lower::amax},
    {"_softmax", lower::softmax},
    {"_safe_softmax", lower::safe_softmax},
    {"_softmax_backward_data", lower::softmax_backward},
    {"_log_softmax", lower::log_softmax},
    {"_log_softmax_backward_data", lower::log_softmax_backward},

    {"native_layer_norm", lower::layer_norm},
    {"native_layer_norm_backward", lower::layer_norm_backward},
    {"_fused_rms_norm", lower::rms_norm},
    {"_fused_rms_norm_backward", lower::rms_norm_backward},
    {"native_group_norm", lower::group_norm},
    {"native_group_norm_backward", lower::group_norm_backward},
    {"native_batch_norm", lower::batch_norm},
    {"native_batch_norm_backward", lower::batch_norm_backward},

    {"convolution", lower::convolution},
    {"convolution_backward", lower::convolution_backward},
    {"max_pool2d", lower::max_pool, kAboveAutograd},
};

const Rule* rule_named(std::string_view name, c10::function_ref<bool(const Rule&)> suits) {
  const auto is_it = [&](const Rule& rule) { return rule.name == name && suits(rule); };
  const Rule* const found = std::find_if(std::begin(kRules), std::end(kRules), is_it);
  return found == std::end(kRules) ? nullptr : found;
}

}  // namespace

Rule::Rule(const char* name, const char* functor, int operands, uint32_t traits, Choose choose)
    : name(name),
      lower(lower::pointwise),
      traits(traits),
      functor(functor),
      operands(operands),
      choose(choose) {}

c10::ArrayRef<Rule> rules() { return kRules; }

uint64_t writes_of(const c10::FunctionSchema& schema) {
  uint64_t all = 0;
  const bool is_backward = schema.name().find("backward") != std::string::npos;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    // Batch norm updates its running statistics, though its schema does not say so.
    const bool writes = argument.alias_info()
                            ? argument.alias_info()->isWrite()
                            : argument.name().rfind("running_", 0) == 0 && !is_backward;
    all |= uint64_t{writes} << i;
  }
  return all;
}

Overload::Overload(const c10::OperatorHandle& op) : op(op), writes(writes_of(op.schema())) {
  constexpr std::string_view kListPrefix = "_foreach_";
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].alias_info() && arguments[i].alias_info()->isWrite()) target = i;
    if (arguments[i].name() == "mask" || arguments[i].name() == "condition") masks |= 1 << i;
  }
  std::string name = name_of(op);
  const std::string& overload = op.schema().overload_name();
  const auto is_other = [](const Rule& x) { return !x.functor; };
  rule = rule_named(overload.empty() ? name : name + "." + overload, is_other);
  if (!rule && overload == "generator")
    rule = rule_named(name, [](const Rule& x) { return bool(x.traits & kCallsOthers); });
  if (rule) {
    lower = rule->lower;
    return;
  }

  if (name.back() == '_') name.pop_back();
  const bool is_list = name.rfind(kListPrefix, 0) == 0;
  const auto is_plain = [](const c10::Argument& x) {
    return x.type()->kind() == c10::TypeKind::TensorType ||
           x.type()->kind() == c10::TypeKind::NumberType;
  };
  rule = rule_named(name.substr(is_list ? kListPrefix.size() : 0), [&](const Rule& x) {
    if (is_list) return x.traits & kHasListForm && target <= 0;
    return x.functor && (x.choose || std::all_of(arguments.begin(), arguments.end(), is_plain));
  });
  if (rule) lower = is_list ? lower::foreach : rule->lower;
}

}  // namespace add2::fuse
