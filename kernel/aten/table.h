// The pointwise operators that are recorded. A rule serves all of a name's overloads, in place and
// out= too.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include "../ir/graph.h"
#include "add2/torch/scalars.h"

namespace add2::fuse {

enum Trait : uint32_t {
  // Its dtypes, besides the floating ones. With kBits it has no floating ones.
  kIntegers = 1 << 0,
  kBools = 1 << 1,
  kAnyDType = kIntegers | kBools,
  kBits = 1 << 2,
  kPromotes = 1 << 3,  // Its tensors may differ in dtype.
  kGivesBool = 1 << 4,
  kKeepsPrecision = 1 << 5,  // On a GPU, a number is not rounded to the common dtype.
  // torch's CPU kernel rounds once, and exactly. The rest use vector libraries, or differ between a
  // loop's body and its tail.
  kExactOnCpus = 1 << 6,
  kCostly = 1 << 7,
  // The result's strides follow the operands in order, unless it says otherwise.
  kFollowsLastFirst = 1 << 8,
  kFollowsFirstAlone = 1 << 9,

  kArithmetic = kPromotes | kKeepsPrecision | kExactOnCpus,
  kComparison = kAnyDType | kPromotes | kGivesBool | kExactOnCpus,
  kBitwise = kAnyDType | kBits | kPromotes | kExactOnCpus,
};

// What a rule may change about a call, by the values of its arguments.
struct Choice {
  const Arguments arguments;
  const bool is_on_cpu;
  Pointwise& formula;
  bool is_contiguous = false;  // The result, whatever the operands are.
};

struct Rule {
  const char* name;
  const char* functor;
  // Tensors are operands. So are the numbers among this many arguments; later ones are members.
  int operands;
  uint32_t traits = 0;
  bool (*choose)(Choice&) = nullptr;  // False leaves the call to torch.
};

namespace choices {

inline bool alpha(Choice& call) {
  const at::Scalar scale = call.arguments[2].toScalar();
  return !call.is_on_cpu || scale.equal(1) || scale.equal(-1);
}

// torch's CUDA kernel multiplies by the reciprocal of a number, which it takes in double.
inline bool div(Choice& call) {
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
inline bool addcdiv(Choice& call) {
  return call.arguments[1].toTensor().is_floating_point() ||
         call.arguments[2].toTensor().is_floating_point();
}

inline bool pow(Choice& call) {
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

inline bool is_nan(const c10::IValue& bound) {
  return bound.isDouble() && std::isnan(bound.toDouble());
}

inline bool clamp_min(Choice& call) {
  if (call.arguments[1].isTensor()) call.formula.functor = "Maximum";
  return !is_nan(call.arguments[1]);
}

inline bool clamp_max(Choice& call) {
  if (call.arguments[1].isTensor()) call.formula.functor = "Minimum";
  return !is_nan(call.arguments[1]);
}

inline bool clamp(Choice& call) {
  const c10::IValue &low = call.arguments[1], &high = call.arguments[2];
  const bool by_tensors = low.isTensor() || high.isTensor();
  call.formula.functor = high.isNone()  ? (by_tensors ? "Maximum" : "ClampMin")
                         : low.isNone() ? (by_tensors ? "Minimum" : "ClampMax")
                                        : (by_tensors ? "ClampByTensors" : "Clamp");
  return !(low.isNone() && high.isNone()) && !is_nan(low) && !is_nan(high);
}

inline bool lerp(Choice& call) {
  if (call.arguments[2].isTensor()) call.formula.functor = "LerpByTensor";
  return true;
}

inline bool gelu(Choice& call) {
  const bool is_backward = call.formula.inputs.size() == 2;
  const std::string_view kind = call.arguments[call.formula.inputs.size()].toStringView();
  if (kind == "tanh") call.formula.functor = is_backward ? "GeluTanhBackward" : "GeluTanh";
  return kind == "tanh" || kind == "none";
}

// The last argument only says where `self` came from.
inline bool leaky_relu_backward(Choice& call) { return !call.arguments[3].toBool(); }

inline bool masked_fill(Choice& call) {
  call.is_contiguous = true;
  return !call.arguments[2].isTensor() &&
         at::is_expandable_to(call.arguments[1].toTensor().sizes(),
                              call.arguments[0].toTensor().sizes());
}

// torch casts by copying, and the copy's strides would count.
inline bool where(Choice& call) {
  return std::all_of(call.arguments.begin() + 1, call.arguments.begin() + 3, [&](auto& value) {
    return value.toTensor().scalar_type() == call.formula.common ||
           value.toTensor().is_non_overlapping_and_dense();
  });
}

}  // namespace choices

inline const Rule kRules[] = {
    {"add", "Add", 2, kArithmetic | kAnyDType, choices::alpha},
    {"sub", "Sub", 2, kArithmetic | kIntegers, choices::alpha},
    {"rsub", "Rsub", 2, kArithmetic | kIntegers | kFollowsLastFirst, choices::alpha},
    {"mul", "Mul", 2, kArithmetic | kAnyDType},
    {"div", "Div", 2, kArithmetic, choices::div},
    {"pow", "Pow", 1, kPromotes | kExactOnCpus | kCostly, choices::pow},
    {"neg", "Neg", 1, kIntegers | kExactOnCpus},
    {"abs", "Abs", 1, kIntegers | kExactOnCpus},
    {"sign", "Sign", 1, kIntegers | kExactOnCpus},
    {"sgn", "Sign", 1, kIntegers | kExactOnCpus},
    {"reciprocal", "Reciprocal", 1, kExactOnCpus},
    {"floor", "Floor", 1, kExactOnCpus},
    {"ceil", "Ceil", 1, kExactOnCpus},
    {"trunc", "Trunc", 1, kExactOnCpus},
    {"round", "Round", 1, kExactOnCpus},
    {"addcmul", "Addcmul", 3, kPromotes},
    {"addcdiv", "Addcdiv", 3, kPromotes, choices::addcdiv},
    {"lerp", "Lerp", 2, 0, choices::lerp},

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
    {"maximum", "Maximum", 2, kIntegers | kPromotes},
    {"minimum", "Minimum", 2, kIntegers | kPromotes},
    {"clamp", "Clamp", 1, kIntegers | kPromotes, choices::clamp},
    {"clamp_min", "ClampMin", 1, kIntegers | kPromotes, choices::clamp_min},
    {"clamp_max", "ClampMax", 1, kIntegers | kPromotes, choices::clamp_max},

    {"sqrt", "Sqrt", 1},
    {"rsqrt", "Rsqrt", 1},
    {"exp", "Exp", 1, kCostly},
    {"exp2", "Exp2", 1, kCostly},
    {"expm1", "Expm1", 1, kCostly},
    {"log", "Log", 1, kCostly},
    {"log2", "Log2", 1, kCostly},
    {"log10", "Log10", 1, kCostly},
    {"log1p", "Log1p", 1, kCostly},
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
    {"hardsigmoid", "Hardsigmoid", 1},
    {"hardswish", "Hardswish", 1},
    {"leaky_relu", "LeakyRelu", 1},
    {"leaky_relu_backward", "LeakyReluBackward", 2, kFollowsLastFirst,
     choices::leaky_relu_backward},
    {"elu", "Elu", 1, kCostly},
    {"softplus", "Softplus", 1, kCostly},
    {"mish", "Mish", 1, kCostly},
    {"sigmoid", "ExactSigmoid", 1, kCostly},
    {"sigmoid_backward", "ExactSigmoidBackward", 2},
    {"tanh", "Tanh", 1, kCostly},
    {"tanh_backward", "TanhBackward", 2},
    {"silu", "Silu", 1, kCostly},
    {"silu_backward", "SiluBackward", 2, kCostly},
    {"gelu", "Gelu", 1, kCostly, choices::gelu},
    {"gelu_backward", "GeluBackward", 2, kCostly, choices::gelu},
};

}  // namespace add2::fuse
