#include "launch.h"

#include "kernel_cache.h"

namespace add2::fuse {

Launch::Launch(const FusionGroup& group, const Subgraph& graph)
    : program_(&KernelCache::get().program_of(group.code)), outputs_(group.outputs.size()) {
  c10::SmallVector<at::IntArrayRef, kMaxOperands> strides;
  for (const auto* side : {&group.outputs, &group.inputs}) {
    for (const Access& x : *side) {
      slots_.push_back({x.node ? x.node->mark : -1, *engine_dtype(x.dtype),
                        x.offset * int64_t(c10::elementSize(x.dtype))});
      strides.push_back(x.strides);
    }
  }
  for (const Binding& number : group.numbers) {
    const auto source = std::find(graph.numbers.begin(), graph.numbers.end(), number.source);
    numbers_.push_back({number.source ? int(source - graph.numbers.begin()) : -1,
                        number.table ? number.table->mark : -1, number.bits});
  }
  Plan& plan = with_operands([](int) { return kIotaAddress; });
  add_dims(plan, group.code.back().kind, group.sizes, strides);
  rank_ = plan.rank, numel_ = plan.numel;
  for (int d = 0; d < rank_; ++d) {
    dims_.push_back(plan.dim[d].size);
    dims_.append(plan.dim[d].stride, plan.dim[d].stride + plan.operands);
  }
}

Plan& Launch::with_operands(DataOf data_of) const {
  // The generated functor does its own casts, so the common dtype must be one that rounds nothing.
  static thread_local const auto plan = std::make_unique<Plan>(DType::Float64);
  plan->operands = plan->rank = 0, plan->numel = 1, plan->outputs = outputs_, plan->batch = nullptr;
  for (const Slot& slot : slots_)
    plan->add_input((slot.node < 0 ? kIotaAddress : data_of(slot.node)) + slot.offset, slot.dtype);
  return *plan;
}

Plan& Launch::bind_plan(DataOf data_of) const {
  Plan& plan = with_operands(data_of);
  plan.rank = rank_, plan.numel = numel_;
  for (int d = 0; d < rank_; ++d) {
    const int64_t* const dim = dims_.data() + d * (1 + plan.operands);
    plan.dim[d].size = dim[0];
    std::copy_n(dim + 1, plan.operands, plan.dim[d].stride);
  }
  return plan;
}

Numbers Launch::bind_numbers(const Subgraph& graph, DataOf data_of) const {
  Numbers bound;
  for (const LateNumber& number : numbers_) {
    bound.push_back(number.source >= 0  ? graph.numbers[number.source]->bits
                    : number.table >= 0 ? uintptr_t(data_of(number.table)) + number.bits
                                        : number.bits);
  }
  return bound;
}

}  // namespace add2::fuse
