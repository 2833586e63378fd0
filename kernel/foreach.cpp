#include "foreach.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/lerp.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "add2/torch/library.h"
#include "add_call.h"
#include "list_call.h"

namespace add2 {
namespace {

using at::Tensor;
using at::TensorList;

constexpr const char *kAdd = "foreach_add_", *kLerp = "foreach_lerp_";

bool lists_have_kernel(const char* op, const char* others_name, TensorList tensors,
                       TensorList others) {
  ADD2_CHECK(tensors.size() == others.size(), op, "`tensors` and `", others_name,
             "` must have the same number of tensors, got ", tensors.size(), " and ",
             others.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor &target = tensors[i], &other = others[i];
    if (!may_run_kernel(target, other) || needs_grad(target, other)) return false;
    if (!AddCall::has_kernel(target, other)) return false;
  }
  return true;
}

// Lists that go to ATen a pair at a time are checked as a whole first, too.
template <class CheckDtype>
void check_for_aten(const char* op, const char* others_name, TensorList tensors, TensorList others,
                    const CheckDtype& check_dtype) {
  for_each_index(tensors.size(), [&](size_t i) {
    const Argument arguments[] = {{"tensors", tensors[i]}, {others_name, others[i]}};
    const at::ScalarType common = common_dtype(arguments);
    check_castable(op, common, arguments[0]);
    check_dtype(common);
    if (others[i].dim() > 0) check_same_device(op, arguments[0], arguments[1]);
    ADD2_CHECK(at::is_expandable_to(others[i].sym_sizes(), tensors[i].sym_sizes()), op, "`",
               others_name, "` has shape ", others[i].sym_sizes(), " but `tensors` has shape ",
               tensors[i].sym_sizes());
    if (may_run_kernel(tensors[i], others[i])) {
      check_writable(op, arguments[0]);
      check_no_partial_overlap(op, arguments[0], arguments[1]);
    }
    torch::autograd::check_inplace(tensors[i], needs_grad(tensors[i], others[i]));
  });
}

void check_lerp_dtype(at::ScalarType common) {
  ADD2_CHECK(!c10::isIntegralType(common, /*includeBool=*/true), kLerp,
             "`tensors` must be floating point, not ", common);
}

bool lerp_has_kernel(TensorList tensors, TensorList ends) {
  const auto is_complex = [](const Tensor& tensor) { return tensor.is_complex(); };
  return lists_have_kernel(kLerp, "ends", tensors, ends) &&
         std::none_of(tensors.begin(), tensors.end(), is_complex);
}

// torch's lerp wants one dtype, and would round a weight of that dtype.
template <class Weight>
void lerp_with_aten(TensorList tensors, TensorList ends, const Weight& weight) {
  check_for_aten(kLerp, "ends", tensors, ends, check_lerp_dtype);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto common = common_dtype({{"tensors", tensors[i]}, {"ends", ends[i]}});
    const auto wide = at::toOpMathType(common);
    const Tensor start = tensors[i].to(wide, false, /*copy=*/c10::GradMode::is_enabled());
    tensors[i].copy_(at::lerp(start, ends[i].to(wide), weight));
  }
}

}  // namespace

void foreach_add_(TensorList tensors, TensorList others, const at::Scalar& alpha) {
  if (!lists_have_kernel(kAdd, "others", tensors, others) || alpha.isSymbolic()) {
    check_for_aten(kAdd, "others", tensors, others,
                   [&](auto common) { check_alpha(kAdd, alpha, common); });
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i].add_(others[i], alpha);
    return;
  }
  ListCall<Add>(kAdd, "others", tensors, others, [&](const Call& call) {
    check_alpha(kAdd, alpha, call.dtype());
    return Add{{}, checked_scalar(kAdd, "alpha", alpha, call.dtype())};
  }).run();
}

void foreach_lerp_(TensorList tensors, TensorList ends, const at::Scalar& weight) {
  if (!lerp_has_kernel(tensors, ends) || weight.isSymbolic())
    return lerp_with_aten(tensors, ends, weight);
  ListCall<Lerp>(kLerp, "ends", tensors, ends, [&](const Call& call) {
    check_lerp_dtype(call.dtype());
    return Lerp{{}, checked_scalar(kLerp, "weight", weight, call.dtype()), nullptr};
  }).run();
}

void foreach_lerp_by_tensor_(TensorList tensors, TensorList ends, const Tensor& weight) {
  ADD2_CHECK(weight.dim() == 0 && !weight.is_complex(), kLerp,
             "`weight` must be a number or a real 0-dim tensor, but has shape ", weight.sym_sizes(),
             " and dtype ", weight.scalar_type());
  if (!lerp_has_kernel(tensors, ends) || !may_run_kernel(weight) || needs_grad(weight)) {
    return lerp_with_aten(tensors, ends, weight);
  }
  check_memory(kLerp, {"weight", weight});
  if (weight.is_cpu()) return foreach_lerp_(tensors, ends, weight.item());

  // A copy, of one known dtype, that no pair can overwrite.
  const Tensor stored = weight.to(at::kDouble, false, /*copy=*/true);
  ListCall<Lerp>(kLerp, "ends", tensors, ends, [&](const Call& call) {
    check_lerp_dtype(call.dtype());
    ADD2_CHECK(call.device() == weight.device(), kLerp,
               "Expected all tensors to be on the same device, but `weight` is on ",
               weight.device(), " and `tensors` is on ", call.device());
    return Lerp{{}, Scalar(0), stored.const_data_ptr<double>()};
  }).run();
}

void define_foreach(torch::Library& library) {
  define(library, "foreach_add_(Tensor(a!)[] tensors, Tensor[] others, *, Scalar alpha=1) -> ()",
         foreach_add_);
  define(library, "foreach_lerp_.Tensor(Tensor(a!)[] tensors, Tensor[] ends, Tensor weight) -> ()",
         foreach_lerp_by_tensor_);
  define(library, "foreach_lerp_(Tensor(a!)[] tensors, Tensor[] ends, Scalar weight) -> ()",
         foreach_lerp_);
}

}  // namespace add2
