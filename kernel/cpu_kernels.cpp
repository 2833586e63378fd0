// Every operator on the CPU. One file, so that what they share is compiled once.
#include "add2/cpu/launch.h"
#include "add2/functors/add.h"
#include "add2/functors/lerp.h"
#include "functors.h"
#include "loaded_kernel.h"

namespace add2::cpu {

// With the product's dtype known to the compiler, a loop does one rounding and not all three.
template <DType Product>
struct GatedAddAs : Functor<3> {
  template <class T>
  ADD2_FN T operator()(T residual, T gate, T update) const {
    return GatedAdd{{}, Product}(residual, gate, update);
  }
};

template <>
void launch(const Plan& plan, const GatedAdd& op, const Context& context) {
  switch (op.product) {
    case DType::Float16: return launch(plan, GatedAddAs<DType::Float16>{}, context);
    case DType::BFloat16: return launch(plan, GatedAddAs<DType::BFloat16>{}, context);
    case DType::Float32: return launch(plan, GatedAddAs<DType::Float32>{}, context);
    default: return launch(plan, GatedAddAs<DType::Float64>{}, context);
  }
}

#define ADD2_INSTANTIATE(Op) template void launch(const Plan&, const Op&, const Context&);
ADD2_INSTANTIATE(Add)
ADD2_INSTANTIATE(Lerp)
ADD2_FOR_EACH_FUNCTOR(ADD2_INSTANTIATE)

template <>
void launch(const Plan& plan, const LoadedKernel& kernel, const Context& context) {
  const auto loop_for = reinterpret_cast<Loop (*)(DType, Isa)>(kernel.entry);
  // An expression has no state, so any address will do for its functor.
  walk(plan, loop_for(loop_dtype(plan), context.isa), &kernel, context);
}

}  // namespace add2::cpu
