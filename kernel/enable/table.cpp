// The operators that add2.enable() takes over. A rule has a name, the calls that check it at its
// first use, and for each of its forms our function and torch's.
#include <ATen/CPUFunctions.h>
#include <ATen/CompositeExplicitAutogradFunctions.h>
#include <ATen/Operators.h>

#ifdef ADD2_WITH_CUDA
#include <ATen/CUDAFunctions.h>
#define ADD2_GPU at::cuda
#else
#define ADD2_GPU at::cpu
#endif

#include "assembly.h"
#include "batch_norm.h"
#include "form.h"
#include "rowwise.h"

namespace add2::enable {
namespace rules {

// A sum that is a tie between two halves only if it is first rounded to float.
void add_into_narrower(const Tensor& a) {
  Tensor out = at::empty_like(a);
  at::add_out(out, a.to(at::kDouble),
              at::full({1}, 0x1p-11 + 0x1p-30, a.options().dtype(at::kDouble)));
}

void normalise(const Tensor& a, at::MemoryFormat format) {
  const Tensor image = a.view({1, a.size(0), 4, -1}).contiguous(format), values = a[0];
  at::native_batch_norm(image, values.roll(12), values.roll(9), values.roll(15), values.abs(),
                        false, 0.1, 1e-5);
}

// `a` and `b` hold every pair of edge values, and thousands of ordinary ones.
#define ADD2_RULE(name, ...)                                                                \
  Rule name{#name, []([[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b) { \
              __VA_ARGS__;                                                                  \
            }};

ADD2_RULE(add, a + b, a.add(b, 0.3), a + 1.001, a + b.to(at::kFloat), add_into_narrower(a))
ADD2_RULE(sub, a - b, a.sub(b, 0.3), a - 1.001)
ADD2_RULE(rsub, at::rsub(a, b), at::rsub(a, 1.001, 0.3))
ADD2_RULE(mul, a* b, a * 1.001, a* b.to(at::kFloat))
ADD2_RULE(div, a / b, a / 0.3, a / 7)
ADD2_RULE(neg, -b)
ADD2_RULE(addcmul, a.addcmul(b, a.flip(1)), b.addcmul(a, b.roll(5, 0), 0.3))
ADD2_RULE(copy, b.contiguous(), b.to(at::kFloat), b.to(at::kHalf), b.to(at::kBFloat16))
ADD2_RULE(where, at::where(a > b, a, b))
ADD2_RULE(masked_fill, b.masked_fill(a > b, 1 + 0x1p-11 + 0x1p-30))
ADD2_RULE(cat, at::cat({a, b}, 1), at::cat({a, b.slice(0, 3)}))
ADD2_RULE(stack, at::stack({a, b}, -1), at::stack({a, b, a}))
ADD2_RULE(pad, at::constant_pad_nd(b, {1, 2, 0, 3}, 1 + 0x1p-11 + 0x1p-30))
ADD2_RULE(roll, a.roll({5, -7}, {0, 1}))
ADD2_RULE(upsample_nearest, at::upsample_nearest2d(a.view({4, 3, 8, -1}), {16, 2 * a.size(1)}))
ADD2_RULE(silu, at::silu(b), at::silu_backward(a, b))
ADD2_RULE(gelu, at::gelu(b), at::gelu(b, "tanh"), at::gelu_backward(a, b),
          at::gelu_backward(a, b, "tanh"))
ADD2_RULE(sigmoid, b.sigmoid(), at::sigmoid_backward(a, b))
ADD2_RULE(tanh, b.tanh(), at::tanh_backward(a, b))
ADD2_RULE(batch_norm, normalise(a, at::MemoryFormat::Contiguous),
          normalise(a, at::MemoryFormat::ChannelsLast))

// fuse checks each of their kernels.
ADD2_RULE(layer_norm, )
ADD2_RULE(rms_norm, )
ADD2_RULE(group_norm, )
ADD2_RULE(softmax, )
ADD2_RULE(log_softmax, )

}  // namespace rules

// torch's own kernels stay callable while they are out of the dispatcher's table. Some operators
// have one for each device, and some one for both.
#define ADD2_FORM(overload, ours, function) \
  form<at::_ops::overload, ours>(at::cpu::function, ADD2_GPU::function)
#define ADD2_SHARED_FORM(overload, ours, function)                        \
  form<at::_ops::overload, ours>(at::compositeexplicitautograd::function, \
                                 at::compositeexplicitautograd::function)

// Functional, in place and out=.
#define ADD2_FORMS(rule, suffix, ours)                                            \
  ADD2_FORM(rule##suffix, ours, rule), ADD2_FORM(rule##_##suffix, ours, rule##_), \
      ADD2_FORM(rule##_out, ours, rule##_outf)
#define ADD2_BACKWARD_FORMS(rule, ours)              \
  ADD2_FORM(rule##_backward, ours, rule##_backward), \
      ADD2_FORM(rule##_backward_grad_input, ours, rule##_backward_outf)

// These are for GPUs alone.
#ifdef ADD2_WITH_CUDA
#define ADD2_ROWWISE(overload, function) \
  form<at::_ops::overload, Rowwise<at::_ops::overload>::run>(nullptr, at::cuda::function)
#else
#define ADD2_ROWWISE(overload, function) \
  Form { "aten::" #overload, nullptr, false }
#endif

const std::vector<Rule*>& table() {
  const auto rule = [](Rule& rule, std::vector<Form> forms) {
    return rule.forms = std::move(forms), &rule;
  };
  static const std::vector<Rule*> all{
      rule(rules::add, {ADD2_FORMS(add, _Tensor, add)}),
      rule(rules::sub, {ADD2_FORMS(sub, _Tensor, sub)}),
      rule(rules::rsub,
           {ADD2_FORM(rsub_Tensor, rsub, rsub), ADD2_SHARED_FORM(rsub_Scalar, rsub_number, rsub)}),
      rule(rules::mul, {ADD2_FORMS(mul, _Tensor, mul)}),
      rule(rules::div, {ADD2_FORMS(div, _Tensor, div)}),
      rule(rules::neg, {ADD2_FORMS(neg, , neg)}),
      rule(rules::addcmul, {ADD2_FORMS(addcmul, , addcmul)}),
      rule(rules::copy, {ADD2_SHARED_FORM(copy_, copy, copy_)}),
      rule(rules::where,
           {ADD2_FORM(where_self, where, where), ADD2_FORM(where_self_out, where, where_outf)}),
      rule(rules::masked_fill,
           {ADD2_SHARED_FORM(masked_fill_Scalar, masked_fill, masked_fill),
            ADD2_SHARED_FORM(masked_fill_Tensor, masked_fill_by_tensor, masked_fill),
            ADD2_FORM(masked_fill__Scalar, masked_fill, masked_fill_),
            ADD2_FORM(masked_fill__Tensor, masked_fill_by_tensor, masked_fill_)}),
      rule(rules::cat, {ADD2_FORM(cat, cat, cat), ADD2_FORM(cat_out, cat, cat_outf)}),
      rule(rules::stack,
           {ADD2_SHARED_FORM(stack, stack, stack), ADD2_SHARED_FORM(stack_out, stack, stack_outf)}),
      rule(rules::pad, {ADD2_SHARED_FORM(constant_pad_nd, pad, constant_pad_nd_symint)}),
      rule(rules::roll, {ADD2_FORM(roll, roll, roll_symint)}),
      rule(rules::upsample_nearest,
           {ADD2_FORM(upsample_nearest2d, upsample_nearest, upsample_nearest2d_symint)}),
      rule(rules::silu,
           {ADD2_FORMS(silu, , activation<Silu>), ADD2_BACKWARD_FORMS(silu, silu_backward)}),
      rule(rules::gelu, {ADD2_FORMS(gelu, , gelu), ADD2_BACKWARD_FORMS(gelu, gelu_backward)}),
      rule(rules::sigmoid,
           {ADD2_FORMS(sigmoid, , activation<ExactSigmoid>),
            ADD2_BACKWARD_FORMS(sigmoid, gradient_from_output<ExactSigmoidBackward>)}),
      rule(rules::tanh, {ADD2_FORMS(tanh, , activation<Tanh>),
                         ADD2_BACKWARD_FORMS(tanh, gradient_from_output<TanhBackward>)}),
      rule(rules::batch_norm, {ADD2_FORM(native_batch_norm, batch_norm, native_batch_norm)}),
      rule(rules::layer_norm,
           {ADD2_ROWWISE(native_layer_norm, native_layer_norm_symint),
            ADD2_ROWWISE(native_layer_norm_backward, native_layer_norm_backward_symint)}),
      rule(rules::rms_norm, {ADD2_ROWWISE(_fused_rms_norm, _fused_rms_norm),
                             ADD2_ROWWISE(_fused_rms_norm_backward, _fused_rms_norm_backward)}),
      rule(rules::group_norm, {ADD2_ROWWISE(native_group_norm, native_group_norm_symint)}),
      rule(rules::softmax, {ADD2_ROWWISE(_softmax, _softmax)}),
      rule(rules::log_softmax, {ADD2_ROWWISE(_log_softmax, _log_softmax)}),
  };
  return all;
}

}  // namespace add2::enable
