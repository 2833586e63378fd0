// add as an operator: the choice between our kernel and ATen, autograd, and the schemas.
#include "add.h"

#include <ATen/ScalarOps.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include "add2/torch/library.h"
#include "add_call.h"

namespace add2 {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct AddNode : torch::autograd::Function<AddNode> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& other,
                        const at::Scalar& alpha, bool in_place) {
    const bool is_complex = input.is_complex() || other.is_complex();
    if (is_complex || !(alpha.isBoolean() ? alpha.toBool() : alpha.equal(1))) {
      ctx->saved_data["alpha"] = alpha;
      ctx->saved_data["real"] = c10::List<bool>{!input.is_complex(), !other.is_complex()};
    }
    if (!in_place) return AddCall("add", input, other, alpha).run();

    const at::AutoDispatchBelowADInplaceOrView mark_dirty_bumps_the_version;
    const Argument out{"input", input};
    AddCall("add_", input, other, alpha, &out).write();
    ctx->mark_dirty({input});
    return input;
  }

  // The autograd engine sums a gradient over broadcast dimensions and casts it to its input's
  // dtype.
  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    variable_list result{grads[0], grads[0], Tensor(), Tensor()};
    if (ctx->saved_data.empty()) return result;
    const at::Scalar alpha = ctx->saved_data["alpha"].toScalar();
    if (ctx->needs_input_grad(1) && !alpha.equal(1)) result[1] = grads[0].mul(alpha.conj());
    for (const int i : {0, 1}) {
      const bool is_real = ctx->saved_data["real"].toBoolList()[i];
      if (is_real && result[i].is_complex()) result[i] = at::real(result[i]);
    }
    return result;
  }
};

namespace {

bool has_kernel(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
  return may_run_kernel(input, other) && !alpha.isSymbolic() && AddCall::has_kernel(input, other);
}

// The commonest call has nothing to promote, broadcast or sort.
bool is_simple(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
  return input.dtype() == other.dtype() && input.device() == other.device() && input.dim() > 0 &&
         input.sizes() == other.sizes() && input.is_contiguous() && other.is_contiguous() &&
         alpha.isIntegral(/*includeBool=*/false) && alpha.equal(1);
}

Tensor add_simple(const Tensor& input, const Tensor& other) {
  check_memory("add", {"input", input});
  check_memory("add", {"other", other});
  Tensor result = allocate(input.sizes(), {}, input.scalar_type(), input.device());
  add_dense(result, input, other, input.numel());
  return result;
}

}  // namespace

void add_dense(const Tensor& c, const Tensor& a, const Tensor& b, int64_t n) {
  if (n == 0) return;
  launch(Plan::dense(*engine_dtype(c.scalar_type()), n, c.mutable_data_ptr(), a.const_data_ptr(),
                     b.const_data_ptr()),
         Add{{}, Scalar(1)}, c.device());
}

Tensor add(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
  if (!has_kernel(input, other, alpha)) return at::add(input, other, alpha);
  if (needs_grad(input, other)) return AddNode::apply(input, other, alpha, false);
  if (is_simple(input, other, alpha)) return add_simple(input, other);
  return AddCall("add", input, other, alpha).run();
}

const Tensor& add_(const Tensor& input, const Tensor& other, const at::Scalar& alpha) {
  if (!has_kernel(input, other, alpha)) return input.add_(other, alpha), input;
  if (needs_grad(input, other)) {
    // mark_dirty would object to a leaf only after it had been overwritten.
    torch::autograd::check_inplace(input, /*requires_grad=*/true);
    AddNode::apply(input, other, alpha, true);
  } else {
    const Argument out{"input", input};
    AddCall("add_", input, other, alpha, &out).write();
  }
  return input;
}

const Tensor& add_out(const Tensor& input, const Tensor& other, const at::Scalar& alpha,
                      const Tensor& out) {
  if (!has_kernel(input, other, alpha) || !may_run_kernel(out)) {
    return at::add_out(const_cast<Tensor&>(out), input, other, alpha);
  }
  check_no_grad_needed("add", "out", needs_grad(input, other, out));
  const Argument target{"out", out};
  AddCall("add", input, other, alpha, &target).write();
  return out;
}

namespace {

Tensor add_scalar(const Tensor& input, const at::Scalar& other, const at::Scalar& alpha) {
  if (other.isSymbolic() || !may_run_kernel(input)) return at::add(input, other, alpha);
  return add2::add(input, at::native::wrapped_scalar_tensor(other), alpha);
}

const Tensor& add_scalar_(const Tensor& input, const at::Scalar& other, const at::Scalar& alpha) {
  if (other.isSymbolic() || !may_run_kernel(input)) return input.add_(other, alpha), input;
  return add_(input, at::native::wrapped_scalar_tensor(other), alpha);
}

}  // namespace

void define_add(torch::Library& library) {
  define(library, "add(Tensor input, Tensor other, *, Scalar alpha=1) -> Tensor", add);
  define(library, "add.Scalar(Tensor input, Scalar other, *, Scalar alpha=1) -> Tensor",
         add_scalar);
  define(library,
         "add.out(Tensor input, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)",
         add_out);
  define(library, "add_(Tensor(a!) input, Tensor other, *, Scalar alpha=1) -> Tensor(a!)", add_);
  define(library, "add_.Scalar(Tensor(a!) input, Scalar other, *, Scalar alpha=1) -> Tensor(a!)",
         add_scalar_);
  define(library, "torch_launch_add2(Tensor(a!) c, Tensor a, Tensor b, SymInt n) -> ()",
         torch_launch_add2);
}

}  // namespace add2
