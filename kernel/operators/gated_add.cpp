#include "add2/functors/gated_add.h"
#include "../registry.h"
#include "add2/cpu/launch.h"

namespace add2 {

// With the product's dtype known to the compiler, a CPU loop does one rounding and not all three.
template <DType Product>
struct GatedAddAs : Functor<3> {
  template <class T>
  ADD2_FN T operator()(T residual, T gate, T update) const {
    return GatedAdd{{}, Product}(residual, gate, update);
  }
};

template <>
void cpu::launch(const Plan& plan, const GatedAdd& op, const Context& context) {
  switch (op.product) {
    case DType::Float16: return launch(plan, GatedAddAs<DType::Float16>{}, context);
    case DType::BFloat16: return launch(plan, GatedAddAs<DType::BFloat16>{}, context);
    case DType::Float32: return launch(plan, GatedAddAs<DType::Float32>{}, context);
    default: return launch(plan, GatedAddAs<DType::Float64>{}, context);
  }
}

namespace {

struct GatedAddGradients : Definition<GatedAddBackward> {
  static constexpr const char* kName = "gated_add";
  static constexpr const char* kInputs[] = {"grad", "gate", "update"};

  // As in eager, the gradient is first cast to the product's dtype.
  static at::ScalarType promote(const Tensor&, const Tensor& gate, const Tensor& update) {
    return c10::promoteTypes(gate.scalar_type(), update.scalar_type());
  }

  // A sum adds in the order of memory, so eager's bits need eager's strides, which follow the
  // gradient's unless that is broadcast.
  static bool accepts(const Tensor& grad, const Tensor& gate, const Tensor& update) {
    return grad.is_non_overlapping_and_dense() || (gate.is_contiguous() && update.is_contiguous());
  }

  static Tensors composite(const Tensor& grad, const Tensor& gate, const Tensor& update) {
    const Tensor of_product = grad.to(promote(grad, gate, update));
    return {of_product * update, of_product * gate};
  }
};

struct GatedAddOperator : Definition<GatedAdd> {
  static constexpr const char* kName = "gated_add";
  static constexpr const char* kInputs[] = {"residual", "gate", "update"};

  static Tensor composite(const Tensor& residual, const Tensor& gate, const Tensor& update) {
    return residual + gate * update;
  }

  static GatedAdd functor(const Tensor&, const Tensor& gate, const Tensor& update) {
    return {{}, *engine_dtype(c10::promoteTypes(gate.scalar_type(), update.scalar_type()))};
  }

  // The kernel widens all three to one dtype. That matches eager's two steps unless one of them
  // rounds an operand, which happens only to integers and to 0-dim tensors of another dtype.
  static bool accepts(const Tensor& residual, const Tensor& gate, const Tensor& update) {
    const bool one_dtype = residual.dtype() == gate.dtype() && gate.dtype() == update.dtype();
    const auto is_exact = [](const Tensor& x) { return x.is_floating_point() && x.dim() > 0; };
    return one_dtype || (is_exact(residual) && is_exact(gate) && is_exact(update));
  }

  // Each factor is needed for the other's gradient alone. Of one that is not, an empty tensor keeps
  // the dtype.
  static Tensors save(const Tensor&, const Tensor&, const Tensor& gate, const Tensor& update) {
    if (!gate.requires_grad() && !update.requires_grad()) return {};
    const auto kept = [](const Tensor& factor, bool needed) {
      return needed ? factor : factor.new_empty(0);
    };
    return {kept(gate, update.requires_grad()), kept(update, gate.requires_grad())};
  }

  static Tensors backward(const Backward& pass) {
    const Tensor& grad = pass.grads[0];
    if (!pass.needs(1) && !pass.needs(2)) return {grad, Tensor(), Tensor()};
    const Tensor &gate = pass.saved[0], &update = pass.saved[1];
    if (pass.needs(1) && pass.needs(2)) {
      const Tensors factors = Operator<GatedAddGradients>::call(grad, gate, update);
      return {grad, factors[0], factors[1]};
    }
    const Tensor of_product = grad.to(GatedAddGradients::promote(grad, gate, update));
    return {grad, pass.needs(1) ? of_product * update : Tensor(),
            pass.needs(2) ? of_product * gate : Tensor()};
  }
};

const Registered<GatedAddOperator> gated_add;

}  // namespace
}  // namespace add2
