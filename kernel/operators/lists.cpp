#include "lists.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/lerp.h>

#include "../add.h"
#include "../registry.h"
#include "add2/cpu/launch.h"
#include "add2/functors/lerp.h"
#include "list_call.h"

namespace add2 {
namespace {

using at::TensorList;

constexpr const char *kAdd = "foreach_add_", *kLerp = "foreach_lerp_";

void check_lerp_dtype(at::ScalarType common) {
  ADD2_CHECK(!c10::isIntegralType(common, /*includeBool=*/true), kLerp,
             "`tensors` must be floating point, not ", common);
}

// torch's lerp wants one dtype, and would round a weight of that dtype.
template <class Weight>
Tensor wide_lerp(const Tensor& start, const Tensor& end, const Weight& weight) {
  const auto wide = at::toOpMathType(common_dtype({{"tensors", start}, {"ends", end}}));
  return at::lerp(start.to(wide, false, /*copy=*/c10::GradMode::is_enabled()), end.to(wide),
                  weight);
}

struct LerpOperator : Definition<Lerp> {
  static constexpr const char* kName = "lerp";
  static constexpr const char* kInputs[] = {"tensors", "ends"};
  // Unless `address` is 0, the weight is the double at that address on the GPU.
  static constexpr std::array<Operation::Keyword, 2> kScalars{{{"weight", 0}, {"address", 0}}};

  static Lerp functor(const Call& call, const at::Scalar& weight, const at::Scalar& address) {
    return {{},
            checked_scalar(call.name(), "weight", weight, call.dtype()),
            reinterpret_cast<const double*>(address.toLong())};
  }

  static Tensor composite(const Tensor& start, const Tensor& end, const at::Scalar& weight,
                          const at::Scalar&) {
    return wide_lerp(start, end, weight);
  }
};

bool lists_have_kernel(const Operation& operation, const char* op, const char* others_name,
                       TensorList tensors, TensorList others) {
  ADD2_CHECK(tensors.size() == others.size(), op, "`tensors` and `", others_name,
             "` must have the same number of tensors, got ", tensors.size(), " and ",
             others.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor &target = tensors[i], &other = others[i];
    if (!may_run_kernel(target, other) || needs_grad(target, other)) return false;
    const bool is_like_last = i > 0 && target.dtype() == tensors[i - 1].dtype() &&
                              other.dtype() == others[i - 1].dtype() && other.dim() > 0;
    if (!is_like_last &&
        !operation.kernel_dtype({{Argument{"tensors", target}, Argument{others_name, other}}}))
      return false;
  }
  return true;
}

// Whether only trying can tell if torch has a kernel: for sparse tensors, and rare dtypes.
bool needs_rehearsal(const Tensor& tensor) {
  return !tensor.unsafeGetTensorImpl()->is_python_dispatch() && !is_observed() &&
         (tensor.layout() != at::kStrided || !engine_dtype(tensor.scalar_type()));
}

// Lists that go to ATen a pair at a time are checked as a whole first, too.
template <class CheckDtype, class Update>
void run_in_aten(const char* op, const char* others_name, TensorList tensors, TensorList others,
                 const CheckDtype& check_dtype, const Update& update) {
  for_each_index(tensors.size(), [&](size_t i) {
    const Argument arguments[] = {{"tensors", tensors[i]}, {others_name, others[i]}};
    const at::ScalarType common = common_dtype(arguments);
    check_castable(op, common, arguments[0]);
    check_dtype(common);
    if (others[i].dim() > 0 || !others[i].is_cpu())
      check_same_device(op, arguments[0], arguments[1]);
    ADD2_CHECK(at::is_expandable_to(others[i].sym_sizes(), tensors[i].sym_sizes()), op, "`",
               others_name, "` has shape ", others[i].sym_sizes(), " but `tensors` has shape ",
               tensors[i].sym_sizes());
    if (may_run_kernel(tensors[i], others[i])) {
      for (const Argument& argument : arguments) check_memory(op, argument);
      check_writable(op, arguments[0]);
      check_no_partial_overlap(op, arguments[0], arguments[1]);
    }
    torch::autograd::check_inplace(tensors[i], needs_grad(tensors[i], others[i]));
    if (needs_rehearsal(tensors[i]) || needs_rehearsal(others[i])) {
      check_writable(op, arguments[0]);
      update(tensors[i].detach().clone(), others[i].detach());
    }
  });
  for (size_t i = 0; i < tensors.size(); ++i) update(tensors[i], others[i]);
}

template <class Weight>
void lerp_in_aten(TensorList tensors, TensorList ends, const Weight& weight) {
  run_in_aten(
      kLerp, "ends", tensors, ends, check_lerp_dtype,
      [&](const Tensor& start, const Tensor& end) { start.copy_(wide_lerp(start, end, weight)); });
}

}  // namespace

void foreach_add_(TensorList tensors, TensorList others, const at::Scalar& alpha) {
  const Operation& add = Operator<AddOperator>::get();
  if (lists_have_kernel(add, kAdd, "others", tensors, others) && !alpha.isSymbolic() &&
      ListCall(add, kAdd, "others", tensors, others, alpha).run()) {
    return;
  }
  run_in_aten(
      kAdd, "others", tensors, others,
      [&](at::ScalarType common) {
        check_alpha(kAdd, alpha, common);
        if (engine_dtype(common) && !alpha.isSymbolic())
          checked_scalar(kAdd, "alpha", alpha, common);
      },
      [&](const Tensor& target, const Tensor& other) { target.add_(other, alpha); });
}

void foreach_lerp_(TensorList tensors, TensorList ends, const at::Scalar& weight) {
  const Operation& lerp = Operator<LerpOperator>::get();
  if (lists_have_kernel(lerp, kLerp, "ends", tensors, ends) && !weight.isSymbolic() &&
      ListCall(lerp, kLerp, "ends", tensors, ends, {weight, 0}).run()) {
    return;
  }
  lerp_in_aten(tensors, ends, weight);
}

void foreach_lerp_by_tensor_(TensorList tensors, TensorList ends, const Tensor& weight) {
  ADD2_CHECK(weight.dim() == 0 && !weight.is_complex(), kLerp,
             "`weight` must be a number or a real 0-dim tensor, but has shape ", weight.sym_sizes(),
             " and dtype ", weight.scalar_type());
  for (const Tensor& tensor : tensors) {
    if (!weight.is_cpu()) check_same_device(kLerp, {"weight", weight}, {"tensors", tensor});
  }
  const Operation& lerp = Operator<LerpOperator>::get();
  if (lists_have_kernel(lerp, kLerp, "ends", tensors, ends) && may_run_kernel(weight) &&
      !needs_grad(weight)) {
    check_memory(kLerp, {"weight", weight});
    if (weight.is_cpu()) return foreach_lerp_(tensors, ends, weight.item());
    // A copy, of one known dtype, that no pair can overwrite.
    const Tensor stored = weight.to(at::kDouble, false, /*copy=*/true);
    const int64_t address = reinterpret_cast<intptr_t>(stored.const_data_ptr());
    if (ListCall(lerp, kLerp, "ends", tensors, ends, {0, address}).run()) return;
  }
  lerp_in_aten(tensors, ends, weight);
}

const OnImport list_operators(+[](torch::Library& library) {
  define(library, "foreach_add_(Tensor(a!)[] tensors, Tensor[] others, *, Scalar alpha=1) -> ()",
         foreach_add_);
  define(library, "foreach_lerp_.Tensor(Tensor(a!)[] tensors, Tensor[] ends, Tensor weight) -> ()",
         foreach_lerp_by_tensor_);
  define(library, "foreach_lerp_(Tensor(a!)[] tensors, Tensor[] ends, Scalar weight) -> ()",
         foreach_lerp_);
});

}  // namespace add2
