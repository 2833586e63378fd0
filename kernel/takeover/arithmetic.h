// The rows that compute. Each says which calls have torch's bits.
#pragma once

#include "../add.h"
#include "add2/functors/activations.h"
#include "add2/functors/arithmetic.h"
#include "mapping.h"

namespace add2::takeover {

// Which of two float64 NaNs a GPU keeps was up to the compiler of this very torch.
inline bool has_plain_nans(const Offer& offer, at::ScalarType common) {
  return !c10::isComplexType(common) && (common != at::kDouble || offer.device.is_cpu());
}

inline bool can_store(const Offer& offer, at::ScalarType common) {
  return engine_dtype(common) && (!offer.out || c10::canCast(common, offer.out->scalar_type()));
}

// On the CPU, torch has rules of its own for a number, or one element, with a 16-bit tensor.
inline bool rounds_as_cuda(const Offer& offer, at::ScalarType common, const Tensor& a,
                           const Tensor& b) {
  return offer.device.is_cuda() || may_round_as_cuda(a) || !c10::isReducedFloatingType(common) ||
         (span_of(a) > 1 && span_of(b) > 1);
}

inline Taken add(const Offer& offer, const Tensor& self, const Tensor& other,
                 const at::Scalar& alpha) {
  const Argument inputs[] = {{"self", self}, {"other", other}};
  const at::ScalarType common = common_dtype(inputs);
  if (!can_store(offer, common) || !rounds_as_cuda(offer, common, self, other)) return std::nullopt;
  if (offer.device.is_cuda() ? common == at::kComplexDouble
                             : !may_round_as_cuda(self) &&
                                   (alpha.isBoolean() || !(alpha.equal(1) || alpha.equal(-1)))) {
    return std::nullopt;
  }
  const Mapping mapping(offer, inputs, common);
  return mapping.run(AddOperator::functor(mapping.call(), alpha));
}

inline Taken sub(const Offer& offer, const Tensor& self, const Tensor& other,
                 const at::Scalar& alpha) {
  if (self.scalar_type() == at::kBool || other.scalar_type() == at::kBool || alpha.isBoolean())
    return std::nullopt;
  return add(offer, self, other, -alpha);
}

inline Taken rsub(const Offer& offer, const Tensor& self, const Tensor& other,
                  const at::Scalar& alpha) {
  return sub(offer, other, self, alpha);
}

inline Taken rsub_number(const Offer& offer, const Tensor& self, const at::Scalar& other,
                         const at::Scalar& alpha) {
  const Tensor number = at::native::wrapped_scalar_tensor(other);
  return is_plain(number) ? sub(offer, number, self, alpha) : std::nullopt;
}

inline Taken mul(const Offer& offer, const Tensor& self, const Tensor& other) {
  const Argument inputs[] = {{"self", self}, {"other", other}};
  const at::ScalarType common = common_dtype(inputs);
  if (!can_store(offer, common) || !has_plain_nans(offer, common) ||
      !rounds_as_cuda(offer, common, self, other)) {
    return std::nullopt;
  }
  return Mapping(offer, inputs, common).run(Mul{});
}

inline Taken div(const Offer& offer, const Tensor& self, const Tensor& other) {
  const at::ScalarType common =
      common_dtype({{"self", self}, {"other", other}}, Promotion::IntegersToFloat);
  if (!can_store(offer, common) || !has_plain_nans(offer, common) ||
      !rounds_as_cuda(offer, common, self, other) || self.device() != offer.device) {
    return std::nullopt;
  }
  if (!may_round_as_cuda(self) || !other.is_cpu() || other.dim() > 0) {
    const Argument inputs[] = {{"self", self}, {"other", other}};
    return Mapping(offer, inputs, common).run(Div{}, Work::Heavy);
  }
  // torch's CUDA kernel multiplies by the reciprocal of a number, which it takes in double.
  check_memory("div", {"other", other});
  const double divisor =
      Scalar::at(other.const_data_ptr(), *engine_dtype(other.scalar_type())).as<double>();
  const Tensor reciprocal = at::native::wrapped_scalar_tensor(1 / divisor);
  const Argument inputs[] = {{"self", self}, {"other", reciprocal}};
  return Mapping(offer, inputs, common).run(Mul{});
}

// For operators whose tensors all have one dtype and device.
inline bool are_alike(const Offer& offer, c10::ArrayRef<Argument> inputs) {
  const at::ScalarType dtype = inputs[0].tensor.scalar_type();
  const auto is_alike = [&](const Tensor& x) {
    return x.scalar_type() == dtype && x.device() == offer.device;
  };
  return (!offer.out || is_alike(*offer.out)) &&
         std::all_of(inputs.begin(), inputs.end(),
                     [&](auto& input) { return is_alike(input.tensor); });
}

inline Taken neg(const Offer& offer, const Tensor& self) {
  const Argument inputs[] = {{"self", self}};
  if (!are_alike(offer, inputs) || !has_plain_nans(offer, self.scalar_type())) return std::nullopt;
  return Mapping(offer, inputs, self.scalar_type()).run(Neg{});
}

inline Taken addcmul(const Offer& offer, const Tensor& self, const Tensor& a, const Tensor& b,
                     const at::Scalar& value) {
  const Argument inputs[] = {{"self", self}, {"tensor1", a}, {"tensor2", b}};
  const at::ScalarType common = common_dtype(inputs);
  const bool has_number = std::any_of(inputs, inputs + 3, [&](auto& x) {
    return x.tensor.device() != offer.device || is_wrapped_number(x.tensor);
  });
  if (has_number || !may_round_as_cuda(self) || !can_store(offer, common) ||
      !has_plain_nans(offer, common)) {
    return std::nullopt;
  }
  return Mapping(offer, inputs, common)
      .run(Addcmul{{}, checked_scalar("addcmul", "value", value, common)}, Work::Heavy);
}

template <class Op>
Taken activate(const Offer& offer, c10::ArrayRef<Argument> inputs, const Op& op = {}) {
  const Tensor& first = inputs[0].tensor;
  if (!may_round_as_cuda(first) || !are_alike(offer, inputs) ||
      !has_plain_nans(offer, first.scalar_type())) {
    return std::nullopt;
  }
  return Mapping(offer, inputs, first.scalar_type()).run(op, Work::Heavy);
}

template <class Op>
Taken activation(const Offer& offer, const Tensor& self) {
  return activate<Op>(offer, {{"self", self}});
}

template <class Op>
Taken gradient_from_output(const Offer& offer, const Tensor& grad, const Tensor& output) {
  return activate(offer, {{"grad", grad}, {"output", output}},
                  Op{{}, *engine_dtype(grad.scalar_type())});
}

inline Taken silu_backward(const Offer& offer, const Tensor& grad, const Tensor& self) {
  return activate<SiluBackward>(offer, {{"grad", grad}, {"self", self}});
}

inline Taken gelu(const Offer& offer, const Tensor& self, std::string_view approximate) {
  if (approximate == "none") return activation<Gelu>(offer, self);
  return approximate == "tanh" ? activation<GeluTanh>(offer, self) : std::nullopt;
}

inline Taken gelu_backward(const Offer& offer, const Tensor& grad, const Tensor& self,
                           std::string_view approximate) {
  const Argument inputs[] = {{"grad", grad}, {"self", self}};
  if (approximate == "none") return activate<GeluBackward>(offer, inputs);
  return approximate == "tanh" ? activate<GeluTanhBackward>(offer, inputs) : std::nullopt;
}

}  // namespace add2::takeover
