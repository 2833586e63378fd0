// Checks a new kernel against torch's own operators, on small data of its own.
#pragma once

#include "../runtime/generated.h"
#include "../takeover/row.h"
#include "draft.h"
#include "replay.h"

namespace add2::fuse {

class Trial {
 public:
  explicit Trial(const Draft& draft) : code_(draft.code), numbers_(draft.numbers) {
    numbers_.resize(kMaxNumbers);
    for (const Step* origin : draft.origins) {
      Call& call = calls_.emplace_back();
      if (!origin || code_[calls_.size() - 1].kind != Instruction::Kind::Apply) continue;
      call.invocation = origin->invocation;
      for (const Operand& operand : origin->operands) call.operands.push_back({{}, operand.argument});
      for (const Input& input : std::get<Pointwise>(origin->formula).inputs) {
        const int* const operand = std::get_if<int>(&input.source);
        call.operand_of_input.push_back(operand ? *operand : -1);
      }
    }
  }

  // Its operators, for a message.
  std::string names() const {
    std::vector<std::string> all;
    for (const Call& call : calls_) {
      const std::string name = call.invocation ? name_of(call.invocation->op) : "";
      if (!name.empty() && !std::count(all.begin(), all.end(), name)) all.push_back(name);
    }
    return all.empty() ? "copies" : c10::Join(", ", all);
  }

  static std::string name_of(const c10::OperatorHandle& op) {
    const std::string& name = op.operator_name().name;
    return name.rfind("aten::", 0) ? name : name.substr(6);
  }

  // Throws NoKernel if the kernel cannot be had.
  bool agrees(Generated& kernels, cuda::Route route, at::Device device) const {
    const Unnoticed unnoticed(device);
    const takeover::OnErrand by_torchs_own_kernels(takeover::Errand::Comparing);
    for (const Probe& probe : kProbes) {
      Operands operands(*this, probe, device);
      if (!operands.launch(kernels, route, numbers_.data())) continue;
      std::vector<Tensor> values;
      for (size_t place = 0; place < code_.size(); ++place) {
        const Instruction& it = code_[place];
        values.push_back(expected(place, values, operands).expand(probe.sizes));
        if (it.kind == Instruction::Kind::Store && !have_same_bits(operands.element(it), values.back(), /*is_self_check=*/true))
          return false;
      }
      return true;
    }
    return false;
  }

 private:
  struct Call {
    std::optional<Invocation> invocation;
    c10::SmallVector<Operand, 2> operands;
    c10::SmallVector<int, 3> operand_of_input;
  };

  // The tensors of one call of the kernel. A slot of two neighbours has one more dimension.
  class Operands {
   public:
    Operands(const Trial& trial, const Probe& probe, at::Device device)
        : probe_(probe), device_(device) {
      for (const Instruction& it : trial.code_) {
        const bool is_input = it.kind == Instruction::Kind::Load;
        if (!is_input && it.kind != Instruction::Kind::Store) continue;
        auto& side = is_input ? inputs_ : outputs_;
        side.resize(std::max<size_t>(side.size(), it.slot + 1));
        const int64_t width = it.half < 0 ? 1 : 2;
        at::DimVector sizes = probe.sizes, strides = is_input ? probe.input_strides : probe.output_strides;
        for (int64_t& stride : strides) stride *= width;
        sizes.push_back(width), strides.push_back(1);
        Tensor& tensor = side[it.slot].first;
        if (!tensor.defined()) tensor = allocate(sizes, strides, torch_dtype(it.dtype), device).zero_();
        side[it.slot].second = slot_dtype(it);
        if (is_input)
          element(it).copy_(probe_values(probe.sizes, tensor.scalar_type(), it.half > 0 ? it.slot + kMaxOperands + 1 : it.slot));
      }
    }

    Tensor element(const Instruction& it) const {
      const auto& side = it.kind == Instruction::Kind::Load ? inputs_ : outputs_;
      return side[it.slot].first.select(-1, it.half > 0);
    }

    at::Device device() const { return device_; }

    // False if these operands do not suit the route.
    bool launch(Generated& kernels, cuda::Route route, const uint64_t* numbers) const {
      const auto plan = std::make_unique<Plan>(DType::Float64);
      for (const auto& [tensor, dtype] : outputs_) plan->add_output(tensor.data_ptr(), dtype);
      for (const auto& [tensor, dtype] : inputs_) plan->add_input(tensor.data_ptr(), dtype);
      for (size_t d = probe_.sizes.size(); d-- > 0;) {
        plan->add_dim(probe_.sizes[d], [&](int k) {
          return (k < plan->outputs ? probe_.output_strides : probe_.input_strides)[d];
        });
      }
      plan->simplify();
      Batch batch{{}, {plan->numel}};
      for (int k = 0; k < plan->operands; ++k) batch.data.push_back(plan->operand[k].data);
      if (route == cuda::Route::Batched) plan->batch = &batch;
      const cuda::Routes only = cuda::routes(route);
      if (kernels.routes_for(*plan, device_, only) != only) return false;
      kernels.launch(*plan, numbers, device_, only);
      return true;
    }

   private:
    const Probe& probe_;
    at::Device device_;
    std::vector<std::pair<Tensor, DType>> inputs_, outputs_;
  };

  Tensor expected(size_t place, const std::vector<Tensor>& values, const Operands& operands) const {
    const Instruction& it = code_[place];
    const at::ScalarType dtype = torch_dtype(it.dtype);
    switch (it.kind) {
      case Instruction::Kind::Load: return operands.element(it);
      case Instruction::Kind::Number:
        return at::from_blob(const_cast<uint64_t*>(&numbers_[it.slot]), {}, at::dtype(dtype))
            .to(operands.device(), dtype, /*non_blocking=*/false, /*copy=*/true);
      case Instruction::Kind::Cast:
      case Instruction::Kind::Store: return values[it.input[0]].to(dtype);
      case Instruction::Kind::Apply: break;
    }
    const Call& call = calls_[place];
    // These all have dimensions, which the call's own may not have had. So they are promoted here.
    const auto operand = [&](int index) {
      const auto& order = call.operand_of_input;
      const int i = std::find(order.begin(), order.end(), index) - order.begin();
      return it.uncast >> i & 1 ? values[it.input[i]] : values[it.input[i]].to(torch_dtype(it.common));
    };
    Tensor target;
    if (call.invocation->target >= 0) target = operand(0).to(dtype, false, /*copy=*/true).contiguous();
    return invoke(*call.invocation, call.operands, operand, target);
  }

  Code code_;
  c10::SmallVector<uint64_t, 16> numbers_;
  std::vector<Call> calls_;
};

}  // namespace add2::fuse
