// The rules that compute. Each says which calls have torch's bits.
#pragma once

#include "../add.h"
#include "add2/functors/activations.h"
#include "add2/functors/arithmetic.h"
#include "mapping.h"

namespace add2::enable {

// Which of two float64 NaNs a GPU keeps was up to the compiler of this very torch.
inline bool has_plain_nans(const CallContext& context, at::ScalarType common) {
  return !c10::isComplexType(common) && (common != at::kDouble || context.device.is_cpu());
}

inline bool can_store(const CallContext& context, at::ScalarType common) {
  return engine_dtype(common) && (!context.out || c10::canCast(common, context.out->scalar_type()));
}

// On the CPU, torch has rules of its own for a number, or one element, with a 16-bit tensor.
inline bool rounds_as_cuda(const CallContext& context, at::ScalarType common, const Tensor& a,
                           const Tensor& b) {
  return context.device.is_cuda() || may_round_as_cuda(a) || !c10::isReducedFloatingType(common) ||
         (span_of(a) > 1 && span_of(b) > 1);
}

inline Taken add(const CallContext& context, const Tensor& self, const Tensor& other,
                 const at::Scalar& alpha) {
  const Argument inputs[] = {{"self", self}, {"other", other}};
  const at::ScalarType common = common_dtype(inputs);
  if (!can_store(context, common) || !rounds_as_cuda(context, common, self, other))
    return std::nullopt;
  if (context.device.is_cuda() ? common == at::kComplexDouble
                               : !may_round_as_cuda(self) &&
                                     (alpha.isBoolean() || !(alpha.equal(1) || alpha.equal(-1)))) {
    return std::nullopt;
  }
  const Mapping mapping(context, inputs, common);
  return mapping.run(AddOperator::functor(mapping.call(), alpha));
}

inline Taken sub(const CallContext& context, const Tensor& self, const Tensor& other,
                 const at::Scalar& alpha) {
  if (self.scalar_type() == at::kBool || other.scalar_type() == at::kBool || alpha.isBoolean())
    return std::nullopt;
  return add(context, self, other, -alpha);
}

inline Taken rsub(const CallContext& context, const Tensor& self, const Tensor& other,
                  const at::Scalar& alpha) {
  return sub(context, other, self, alpha);
}

inline Taken rsub_number(const CallContext& context, const Tensor& self, const at::Scalar& other,
                         const at::Scalar& alpha) {
  const Tensor number = at::native::wrapped_scalar_tensor(other);
  return is_plain(number) ? sub(context, number, self, alpha) : std::nullopt;
}

inline Taken mul(const CallContext& context, const Tensor& self, const Tensor& other) {
  const Argument inputs[] = {{"self", self}, {"other", other}};
  const at::ScalarType common = common_dtype(inputs);
  if (!can_store(context, common) || !has_plain_nans(context, common) ||
      !rounds_as_cuda(context, common, self, other)) {
    return std::nullopt;
  }
  return Mapping(context, inputs, common).run(Mul{});
}

inline Taken div(const CallContext& context, const Tensor& self, const Tensor& other) {
  const at::ScalarType common =
      common_dtype({{"self", self}, {"other", other}}, Promotion::IntegersToFloat);
  if (!can_store(context, common) || !has_plain_nans(context, common) ||
      !rounds_as_cuda(context, common, self, other) || self.device() != context.device) {
    return std::nullopt;
  }
  if (!may_round_as_cuda(self) || !other.is_cpu() || other.dim() > 0) {
    const Argument inputs[] = {{"self", self}, {"other", other}};
    return Mapping(context, inputs, common).run(Div{}, Work::Heavy);
  }
  // torch's CUDA kernel multiplies by the reciprocal of a number, which it takes in double.
  check_memory("div", {"other", other});
  const double divisor =
      Scalar::at(other.const_data_ptr(), *engine_dtype(other.scalar_type())).as<double>();
  const Tensor reciprocal = at::native::wrapped_scalar_tensor(1 / divisor);
  const Argument inputs[] = {{"self", self}, {"other", reciprocal}};
  return Mapping(context, inputs, common).run(Mul{});
}

// For operators whose tensors all have one dtype and device.
inline bool are_alike(const CallContext& context, c10::ArrayRef<Argument> inputs) {
  const at::ScalarType dtype = inputs[0].tensor.scalar_type();
  const auto is_alike = [&](const Tensor& x) {
    return x.scalar_type() == dtype && x.device() == context.device;
  };
  return (!context.out || is_alike(*context.out)) &&
         std::all_of(inputs.begin(), inputs.end(),
                     [&](auto& input) { return is_alike(input.tensor); });
}

inline Taken neg(const CallContext& context, const Tensor& self) {
  const Argument inputs[] = {{"self", self}};
  if (!are_alike(context, inputs) || !has_plain_nans(context, self.scalar_type()))
    return std::nullopt;
  return Mapping(context, inputs, self.scalar_type()).run(Neg{});
}

inline Taken addcmul(const CallContext& context, const Tensor& self, const Tensor& a,
                     const Tensor& b, const at::Scalar& value) {
  const Argument inputs[] = {{"self", self}, {"tensor1", a}, {"tensor2", b}};
  const at::ScalarType common = common_dtype(inputs);
  const bool has_number = std::any_of(inputs, inputs + 3, [&](auto& x) {
    return x.tensor.device() != context.device || is_wrapped_number(x.tensor);
  });
  if (has_number || !may_round_as_cuda(self) || !can_store(context, common) ||
      !has_plain_nans(context, common)) {
    return std::nullopt;
  }
  return Mapping(context, inputs, common)
      .run(Addcmul{{}, checked_scalar("addcmul", "value", value, common)}, Work::Heavy);
}

template <class Op>
Taken activate(const CallContext& context, c10::ArrayRef<Argument> inputs, const Op& op = {}) {
  const Tensor& first = inputs[0].tensor;
  if (!may_round_as_cuda(first) || !are_alike(context, inputs) ||
      !has_plain_nans(context, first.scalar_type())) {
    return std::nullopt;
  }
  return Mapping(context, inputs, first.scalar_type()).run(op, Work::Heavy);
}

template <class Op>
Taken activation(const CallContext& context, const Tensor& self) {
  return activate<Op>(context, {{"self", self}});
}

template <class Op>
Taken gradient_from_output(const CallContext& context, const Tensor& grad, const Tensor& output) {
  return activate(context, {{"grad", grad}, {"output", output}},
                  Op{{}, *engine_dtype(grad.scalar_type())});
}

inline Taken silu_backward(const CallContext& context, const Tensor& grad, const Tensor& self) {
  return activate<SiluBackward>(context, {{"grad", grad}, {"self", self}});
}

inline Taken gelu(const CallContext& context, const Tensor& self, std::string_view approximate) {
  if (approximate == "none") return activation<Gelu>(context, self);
  return approximate == "tanh" ? activation<GeluTanh>(context, self) : std::nullopt;
}

inline Taken gelu_backward(const CallContext& context, const Tensor& grad, const Tensor& self,
                           std::string_view approximate) {
  const Argument inputs[] = {{"grad", grad}, {"self", self}};
  if (approximate == "none") return activate<GeluBackward>(context, inputs);
  return approximate == "tanh" ? activate<GeluTanhBackward>(context, inputs) : std::nullopt;
}

}  // namespace add2::enable
