// The overloads that add2.enable() takes over, each with torch's own kernel. The dispatcher calls
// them unboxed, so they must be named here with their types. A rule groups them, and has the calls
// that check it at its first use.
#include <ATen/CPUFunctions.h>
#include <ATen/CompositeExplicitAutogradFunctions.h>
#include <ATen/Functions.h>
#include <ATen/Operators.h>
#include <ATen/TensorOperators.h>

#ifdef ADD2_WITH_CUDA
#include <ATen/CUDAFunctions.h>
#define ADD2_GPU at::cuda
#else
#define ADD2_GPU at::cpu
#endif

#include "assembly.h"
#include "form.h"

namespace add2::enable {
namespace rules {

// `a` and `b` hold every pair of edge values, and thousands of ordinary ones.
#define ADD2_RULE(name, ...)                                                                \
  Rule name{#name, []([[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b) { \
              __VA_ARGS__;                                                                  \
            }};

ADD2_RULE(add, a + b, a.add(b, 0.3), a + 1.001, a + b.to(at::kFloat))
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

// Their lowerings have checks of their own.
ADD2_RULE(batch_norm, )
ADD2_RULE(layer_norm, )
ADD2_RULE(rms_norm, )
ADD2_RULE(group_norm, )
ADD2_RULE(softmax, )
ADD2_RULE(log_softmax, )

}  // namespace rules

// torch's own kernels stay callable while they are out of the dispatcher's table. Some operators
// have one for each device, and some one for both.
#define ADD2_FORM(overload, ours, on_cpu, on_gpu) \
  form<at::_ops::overload>(Kernel<at::_ops::overload::schema>::ours, on_cpu, on_gpu)
#define ADD2_OWN(overload, ours, function) \
  ADD2_FORM(overload, ours, at::cpu::function, ADD2_GPU::function)
#define ADD2_SHARED(overload, ours, function)                        \
  ADD2_FORM(overload, ours, at::compositeexplicitautograd::function, \
            at::compositeexplicitautograd::function)

// Functional, in place and out=.
#define ADD2_POINTWISE(rule, suffix)                                                      \
  ADD2_OWN(rule##suffix, pointwise, rule), ADD2_OWN(rule##_##suffix, pointwise, rule##_), \
      ADD2_OWN(rule##_out, pointwise, rule##_outf)
#define ADD2_ACTIVATION(rule)                                                    \
  ADD2_POINTWISE(rule, ), ADD2_OWN(rule##_backward, pointwise, rule##_backward), \
      ADD2_OWN(rule##_backward_grad_input, pointwise, rule##_backward_outf)

// These are for GPUs alone.
#ifdef ADD2_WITH_CUDA
#define ADD2_SCHEDULED(overload, function, gains) \
  ADD2_FORM(overload, scheduled<gains>, nullptr, at::cuda::function)
#else
#define ADD2_SCHEDULED(overload, function, gains) \
  Form { "aten::" #overload, nullptr, false }
#endif

const std::vector<Rule*>& table() {
  const auto rule = [](Rule& rule, std::vector<Form> forms) {
    return rule.forms = std::move(forms), &rule;
  };
  static const std::vector<Rule*> all{
      rule(rules::add, {ADD2_POINTWISE(add, _Tensor)}),
      rule(rules::sub, {ADD2_POINTWISE(sub, _Tensor)}),
      rule(rules::rsub,
           {ADD2_OWN(rsub_Tensor, pointwise, rsub), ADD2_SHARED(rsub_Scalar, pointwise, rsub)}),
      rule(rules::mul, {ADD2_POINTWISE(mul, _Tensor)}),
      rule(rules::div, {ADD2_POINTWISE(div, _Tensor)}),
      rule(rules::neg, {ADD2_POINTWISE(neg, )}),
      rule(rules::addcmul, {ADD2_POINTWISE(addcmul, )}),
      rule(rules::copy, {ADD2_SHARED(copy_, pointwise, copy_)}),
      rule(rules::where, {ADD2_OWN(where_self, pointwise, where),
                          ADD2_OWN(where_self_out, pointwise, where_outf)}),
      rule(rules::masked_fill, {ADD2_SHARED(masked_fill_Scalar, pointwise, masked_fill),
                                ADD2_OWN(masked_fill__Scalar, pointwise, masked_fill_)}),
      rule(rules::cat,
           {ADD2_OWN(cat, without_out<cat>, cat), ADD2_OWN(cat_out, without_out<cat>, cat_outf)}),
      rule(rules::stack, {ADD2_SHARED(stack, without_out<stack>, stack),
                          ADD2_SHARED(stack_out, without_out<stack>, stack_outf)}),
      rule(rules::pad, {ADD2_SHARED(constant_pad_nd, without_out<pad>, constant_pad_nd_symint)}),
      rule(rules::roll, {ADD2_OWN(roll, without_out<roll>, roll_symint)}),
      rule(rules::upsample_nearest, {ADD2_OWN(upsample_nearest2d, without_out<upsample_nearest>,
                                              upsample_nearest2d_symint)}),
      rule(rules::silu, {ADD2_ACTIVATION(silu)}),
      rule(rules::gelu, {ADD2_ACTIVATION(gelu)}),
      rule(rules::sigmoid, {ADD2_ACTIVATION(sigmoid)}),
      rule(rules::tanh, {ADD2_ACTIVATION(tanh)}),
      rule(rules::batch_norm,
           {ADD2_SCHEDULED(native_batch_norm, native_batch_norm, gains_by_planes),
            ADD2_SCHEDULED(native_batch_norm_backward, native_batch_norm_backward,
                           gains_by_planes)}),
      rule(rules::layer_norm,
           {ADD2_SCHEDULED(native_layer_norm, native_layer_norm_symint, gains_by_rows),
            ADD2_SCHEDULED(native_layer_norm_backward, native_layer_norm_backward_symint,
                           gains_by_rows)}),
      rule(rules::rms_norm,
           {ADD2_SCHEDULED(_fused_rms_norm, _fused_rms_norm, gains_by_rows),
            ADD2_SCHEDULED(_fused_rms_norm_backward, _fused_rms_norm_backward, gains_by_rows)}),
      rule(rules::group_norm,
           {ADD2_SCHEDULED(native_group_norm, native_group_norm_symint, gains_by_planes),
            ADD2_SCHEDULED(native_group_norm_backward, native_group_norm_backward_symint,
                           gains_by_planes)}),
      rule(rules::softmax, {ADD2_SCHEDULED(_softmax, _softmax, gains_by_rows)}),
      rule(rules::log_softmax, {ADD2_SCHEDULED(_log_softmax, _log_softmax, gains_by_rows)}),
  };
  return all;
}

}  // namespace add2::enable
