// Every operator on the CPU. One file, so that what they share is compiled once.
#include "add2/cpu/launch.h"
#include "add2/functors/add.h"
#include "add2/functors/lerp.h"
#include "functors.h"
#include "loaded_kernel.h"

namespace add2::cpu {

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
