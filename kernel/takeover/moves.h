// The rows that move or select elements one for one.
#pragma once

#include <ATen/ScalarOps.h>

#include "arithmetic.h"

namespace add2::takeover {

// A target with gaps is written an element at a time. torch does that up to an eighth faster where
// the elements lie far apart, where there are few, and where short rows of wide ones wait for
// memory.
inline bool torch_fills_gaps_faster(const Tensor& target, const Tensor& source) {
  constexpr int64_t kFewElements = 128;
  if (!has_gaps(target)) return false;
  if (target.numel() <= kFewElements || smallest_step(target) >= cuda::tuning::kScatteredStep)
    return true;
  const int64_t along = fastest_dim(target), size = target.element_size();
  return size >= 4 && target.numel() * size >= cuda::tuning::kBackwardsBytes &&
         target.size(along) * size < cuda::tuning::kShortestRowPacks * cuda::kPackBytes &&
         along == fastest_dim(source);
}

// Also `to`, `contiguous`, `clone` and `reshape`, which end here.
inline Taken copy(const Offer& offer, const Tensor& self, const Tensor& source,
                  bool /*non_blocking*/) {
  const at::ScalarType to = self.scalar_type(), from = source.scalar_type();
  if (self.device() != source.device() || source.dim() > self.dim() || is_wrapped_number(source))
    return std::nullopt;
  // A float that does not fit an integer gives whatever the compiler made of it.
  if (to != from && (self.is_complex() || source.is_complex() || !c10::canCast(from, to)))
    return std::nullopt;
  // torch has memcpy for these.
  if (to == from && minds_speed() && self.is_contiguous() && source.is_contiguous() &&
      self.sizes() == source.sizes()) {
    return std::nullopt;
  }
  if (to == from && minds_speed() && self.is_cuda() && torch_fills_gaps_faster(self, source))
    return std::nullopt;
  const Tensor expanded = source.sizes() == self.sizes() ? Tensor() : source.expand(self.sizes());
  const Argument inputs[] = {{"source", expanded.defined() ? expanded : source}};
  const Mapping mapping(offer, inputs,
                        from == at::kFloat && c10::isReducedFloatingType(to) ? from : to);
  if (to != from) return mapping.run(Copy{});
  return minds_speed() && mapping.is_dense() ? std::nullopt : mapping.run(Copy{}, Elements::Bits);
}

inline Taken where(const Offer& offer, const Tensor& condition, const Tensor& self,
                   const Tensor& other) {
  const Argument inputs[] = {{"condition", condition, /*is_number=*/false, /*is_mask=*/true},
                             {"self", self},
                             {"other", other}};
  if (condition.scalar_type() != at::kBool || condition.device() != offer.device ||
      !are_alike(offer, {inputs + 1, 2}) || is_wrapped_number(condition)) {
    return std::nullopt;
  }
  const Mapping mapping(offer, inputs, self.scalar_type());
  // A mask is no cast to torch's GPU kernel, which is vectorised for dense operands.
  if (minds_speed() && offer.device.is_cuda() &&
      (mapping.is_dense() || mapping.has_an_easy_transpose()))
    return std::nullopt;
  return mapping.run(Where{}, Elements::Bits);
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

inline Taken masked_fill(const Offer& offer, const Tensor& self, const Tensor& mask,
                         const at::Scalar& value) {
  if (mask.scalar_type() != at::kBool || mask.device() != self.device() || self.dim() == 0 ||
      !at::is_expandable_to(mask.sizes(), self.sizes())) {
    return std::nullopt;
  }
  if (minds_speed() && self.is_cpu() && self.numel() <= cpu::tuning::kTakenFillAbove)
    return std::nullopt;
  const Taken filler = one_element(value, self.scalar_type());
  if (!filler) return std::nullopt;
  const Argument inputs[] = {{"mask", mask}, {"value", *filler}, {"self", self}};
  if (offer.out) return Mapping(offer, inputs, self.scalar_type()).run(Where{}, Elements::Bits);
  // The result is contiguous, whatever the inputs are.
  const Tensor result = allocate(self.sizes(), {}, self.scalar_type(), self.device());
  return Mapping({offer.row, offer.device, &result, false}, inputs, self.scalar_type())
      .run(Where{}, Elements::Bits);
}

inline Taken masked_fill_by_tensor(const Offer& offer, const Tensor& self, const Tensor& mask,
                                   const Tensor& value) {
  if (value.dim() > 0 || !value.is_cpu()) return std::nullopt;
  return masked_fill(offer, self, mask, value.item());
}

}  // namespace add2::takeover
