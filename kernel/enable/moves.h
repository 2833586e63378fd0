// The rules that move or select elements one for one.
#pragma once

#include <ATen/ScalarOps.h>

#include "arithmetic.h"

namespace add2::enable {

// Also `to`, `contiguous`, `clone` and `reshape`, which end here.
inline Taken copy(const CallContext& context, const Tensor& self, const Tensor& source,
                  bool /*non_blocking*/) {
  const at::ScalarType to = self.scalar_type(), from = source.scalar_type();
  if (self.device() != source.device() || source.dim() > self.dim() || is_wrapped_number(source))
    return std::nullopt;
  // A float that does not fit an integer gives whatever the compiler made of it.
  if (to != from && (self.is_complex() || source.is_complex() || !c10::canCast(from, to)))
    return std::nullopt;
  const Tensor expanded = source.sizes() == self.sizes() ? Tensor() : source.expand(self.sizes());
  const Argument inputs[] = {{"source", expanded.defined() ? expanded : source}};
  const Mapping mapping(context, inputs,
                        from == at::kFloat && c10::isReducedFloatingType(to) ? from : to);
  if (to != from) return mapping.run(Copy{});
  // torch has memcpy for a dense one.
  return minds_speed() && mapping.is_dense() ? std::nullopt
                                             : mapping.run(Copy{}, Work::Light, Elements::Bits);
}

inline Taken where(const CallContext& context, const Tensor& condition, const Tensor& self,
                   const Tensor& other) {
  const Argument inputs[] = {{"condition", condition, /*is_number=*/false, /*is_mask=*/true},
                             {"self", self},
                             {"other", other}};
  if (condition.scalar_type() != at::kBool || condition.device() != context.device ||
      !are_alike(context, {inputs + 1, 2}) || is_wrapped_number(condition)) {
    return std::nullopt;
  }
  return Mapping(context, inputs, self.scalar_type()).run(Where{}, Work::Selecting, Elements::Bits);
}

// On the host, and narrowed as torch narrows it. Nothing if torch may object to it.
inline Taken one_element(const at::Scalar& value, at::ScalarType dtype) {
  // The conversion below would turn a 16-bit float that is too large into an infinity.
  if (c10::isReducedFloatingType(dtype) && !fits(value, dtype)) return std::nullopt;
  try {
    return at::detail::scalar_tensor_static(value, dtype, at::kCPU);
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

inline Taken masked_fill(const CallContext& context, const Tensor& self, const Tensor& mask,
                         const at::Scalar& value) {
  if (mask.scalar_type() != at::kBool || mask.device() != self.device() || self.dim() == 0 ||
      !at::is_expandable_to(mask.sizes(), self.sizes())) {
    return std::nullopt;
  }
  const Taken filler = one_element(value, self.scalar_type());
  if (!filler) return std::nullopt;
  // The mask counts as a cast, so a dense call is taken too: torch would first copy `self`.
  const Argument inputs[] = {{"mask", mask}, {"value", *filler}, {"self", self}};
  // A new result is contiguous, whatever the inputs are.
  const Tensor result =
      context.out ? *context.out : allocate(self.sizes(), {}, self.scalar_type(), self.device());
  return Mapping({context.rule, context.device, &result, context.in_place}, inputs,
                 self.scalar_type())
      .run(Where{}, Work::Selecting, Elements::Bits);
}

inline Taken masked_fill_by_tensor(const CallContext& context, const Tensor& self,
                                   const Tensor& mask, const Tensor& value) {
  if (value.dim() > 0 || !value.is_cpu()) return std::nullopt;
  return masked_fill(context, self, mask, value.item());
}

}  // namespace add2::enable
