// Checks a new kernel against torch's own operators, on small data of its own.
#pragma once

#include "../runtime/mode.h"
#include "../schedule/fusion.h"
#include "fallback.h"
#include "program.h"

namespace add2::fuse {

class Verifier {
 public:
  explicit Verifier(const FusionGroup& group)
      : code_(group.code), numbers_(group.numbers), calls_(code_.size()) {
    for (size_t place = 0; place < code_.size(); ++place) {
      const Step* const step = group.origins[place];
      if (step && !step->is_hidden()) calls_[place] = call_of(*step, place, group);
    }
    if (!group.is_rowwise()) return;
    length_ = std::min<int64_t>(group.sizes.back(), cuda::kLongestRow);
    // torch's order depends on the number of rows, while they are few.
    rows_ = group.reduces() ? group.numel() / length_ : kManyRows;
    if (rows_ >= kManyRows) rows_ = std::max(kRowElements / length_, 2 * kManyRows) + 1;
    for (const Access& input : group.inputs)
      is_per_column_.push_back(FusionGroup::is_per_column(input));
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

  // Throws NoKernel if the kernel cannot be had.
  bool agrees(Program& program, cuda::Route route, at::Device device) const {
    const Unnoticed unnoticed(device);
    const InMode by_torchs_own_kernels(Mode::Comparing);
    if (length_ == 0) {
      for (const Probe& probe : kProbes) {
        const Operands operands(*this, probe, device, 0);
        if (operands.launch(program, route)) return has_torchs_results(operands);
      }
      return false;
    }
    const Probe probe{{rows_, length_}, {length_, 1}, {length_, 1}};
    for (int round = 0; round < (rows_ < kManyRows ? kManyRows : 1); ++round) {
      const Operands operands(*this, probe, device, round);
      const Tensor checksums = allocate({rows_, 1}, {}, at::kInt, device);
      const auto checksumming =
          scoped(program.checksums, static_cast<uint32_t*>(checksums.data_ptr()));
      if (!operands.launch(program, route) || !has_torchs_results(operands, checksums.cpu()))
        return false;
    }
    return true;
  }

 private:
  using Kind = Instruction::Kind;

  static constexpr int64_t kManyRows = 16, kRowElements = 1 << 16;

  // How torch computes one instruction's value.
  struct Call {
    struct Argument {
      int place;  // -1 if this result does not depend on it.
      bool is_cast;
      at::DimVector sizes;
    };

    std::shared_ptr<const Invocation> invocation = nullptr;
    c10::SmallVector<Operand, 2> operands = {};
    std::vector<Argument> arguments = {};  // For each operand.
    int output = 0;
  };

  static Call call_of(const Step& step, int place, const FusionGroup& group) {
    const Instruction& it = group.code[place];
    if (it.kind != Kind::Apply && !step.invocation->is_rowwise) return {};
    Call call{step.invocation};
    call.output = step.output;
    for (const Operand& operand : step.operands) {
      call.operands.push_back({{}, operand.argument});
      call.arguments.push_back(
          {group.place_of(*step.invocation, operand.argument, place), false, operand.layout.sizes});
    }
    const auto& inputs = std::get<Pointwise>(step.formula).inputs;
    for (size_t i = 0; i < inputs.size() && !step.invocation->is_rowwise; ++i) {
      if (const int* const operand = std::get_if<int>(&inputs[i].source))
        call.arguments[*operand] = {int(it.input[i]), !inputs[i].is_uncast};
    }
    return call;
  }

  // The tensors of one call of the kernel. Their last dimension is for two neighbours in a slot.
  class Operands {
   public:
    Operands(const Verifier& verifier, const Probe& probe, at::Device device, int round)
        : probe(probe), device(device), verifier_(verifier) {
      for (const Instruction& it : verifier.code_) {
        const bool is_input = it.kind == Kind::Load;
        if (!is_input && it.kind != Kind::Store) continue;
        // More transposed inputs might not fit in shared memory.
        at::DimVector sizes = probe.sizes, strides = is_input && it.slot == 0
                                                         ? probe.input_strides
                                                         : probe.output_strides;
        if (it.extent == cuda::Extent::PerRow) sizes.back() = strides[0] = 1;
        if (is_input && verifier.length_ && verifier.is_per_column_[it.slot]) sizes[0] = 1;

        auto& side = is_input ? inputs_ : outputs_;
        side.resize(std::max<size_t>(side.size(), it.slot + 1));
        auto& [tensor, dtype] = side[it.slot];
        if (!tensor.defined()) tensor = allocated(sizes, strides, it);
        dtype = slot_dtype(it);
        // A NaN among the weights would spoil every row.
        const bool has_edges = round == 0 && sizes == probe.sizes;
        const int which = it.slot + (kMaxOperands + 1) * (2 * round + (it.half > 0));
        if (is_input)
          element(it).copy_(probe_values(sizes, tensor.scalar_type(), which, has_edges));
      }
    }

    Tensor element(const Instruction& it) const {
      return (it.kind == Kind::Load ? inputs_ : outputs_)[it.slot].first.select(-1, it.half > 0);
    }

    // False if these operands do not suit the route.
    bool launch(Program& program, cuda::Route route) const {
      const auto plan = std::make_unique<Plan>(DType::Float64);
      std::vector<Layout> layouts;
      for (const auto* side : {&outputs_, &inputs_}) {
        for (const auto& [tensor, dtype] : *side) {
          plan->add_input(tensor.data_ptr(), dtype);
          layouts.push_back(Layout::of(tensor));
        }
      }
      plan->outputs = outputs_.size();
      const size_t rank = probe.sizes.size();
      for (size_t d = rank; d-- > 0;)
        plan->add_dim(probe.sizes[d], [&](int k) {
          return layouts[k].stride_in(rank + 1, d) / layouts[k].sizes[rank];
        });
      finish(*plan, /*is_rowwise=*/verifier_.length_ > 0);
      Batch batch{{}, {plan->numel}};
      for (int k = 0; k < plan->operands; ++k) batch.data.push_back(plan->operand[k].data);
      if (route == cuda::Route::Batched) plan->batch = &batch;
      const auto only = cuda::Limits::only(route);
      if (program.routes_for(*plan, device, only) != only.allowed) return false;
      program.launch(*plan, verifier_.numbers_, device, only);
      return true;
    }

    const Probe& probe;
    const at::Device device;

   private:
    Tensor allocated(at::DimVector sizes, at::DimVector strides, const Instruction& it) const {
      const int64_t width = it.half < 0 ? 1 : 2;
      for (int64_t& stride : strides) stride *= width;
      sizes.push_back(width), strides.push_back(1);
      return allocate(sizes, strides, torch_dtype(it.dtype), device);
    }

    const Verifier& verifier_;
    std::vector<std::pair<Tensor, DType>> inputs_, outputs_;
  };

  // Another order of a sum would change hardly any 16-bit result. So a kernel that reduces also
  // gives a checksum for each row: the exclusive or of some floats before they are rounded.
  bool has_torchs_results(const Operands& operands, Tensor checksums = {}) const {
    std::vector<Tensor> values;
    for (const Instruction& it : code_) {
      const Call& call = calls_[values.size()];
      values.push_back(call.invocation ? result_of(call, it, values, operands.probe)
                                       : value_of(it, values, operands));
      if (it.is_checksummed) {
        const bool is_wide = values.back().scalar_type() == at::kFloat;
        const Tensor wide =
            is_wide ? values.back() : result_of(call, it, values, operands.probe, /*widens=*/true);
        checksums.bitwise_xor_(wide.narrow(1, 0, 1).cpu().view(at::kInt));
      }
      if (it.kind != Kind::Store) continue;
      const Tensor stored = operands.element(it);
      if (!have_same_bits(stored, values.back().expand(stored.sizes()), /*is_self_check=*/true))
        return false;
    }
    return !checksums.defined() || !checksums.any().item<bool>();
  }

  // Undefined for a value inside one of torch's operators.
  Tensor value_of(const Instruction& it, const std::vector<Tensor>& values,
                  const Operands& operands) const {
    const at::ScalarType dtype = torch_dtype(it.dtype);
    if (it.kind == Kind::Load) return operands.element(it);
    if (it.kind == Kind::Number) {
      const at::DimVector ones(operands.probe.sizes.size(), 1);
      return at::from_blob(const_cast<uint64_t*>(&numbers_[it.slot]), ones, at::dtype(dtype))
          .to(operands.device, dtype, /*non_blocking=*/false, /*copy=*/true);
    }
    const bool copies = it.kind == Kind::Cast || it.kind == Kind::Store;
    return copies && values[it.input[0]].defined() ? values[it.input[0]].to(dtype) : Tensor();
  }

  static Tensor result_of(const Call& call, const Instruction& it,
                          const std::vector<Tensor>& values, const Probe& probe,
                          bool widens = false) {
    at::DimVector shape;
    for (const Call::Argument& argument : call.arguments) {
      if (argument.place >= 0)
        shape = at::infer_size_dimvector(shape, values[argument.place].sizes());
    }
    const auto operand = [&](int i) {
      const auto& [place, is_cast, sizes] = call.arguments[i];
      if (place < 0) return Tensor();
      // The probes all have dimensions, which the call's own tensors may not have had. So they are
      // promoted here.
      if (!call.invocation->is_rowwise)
        return (is_cast ? values[place].to(torch_dtype(it.common)) : values[place]).expand(shape);
      const Tensor rows = values[place].expand({probe.sizes[0], sizes.back()});
      return (sizes.size() == 1 ? rows[0] : rows)
          .to(widens ? at::kFloat : rows.scalar_type())
          .contiguous();
    };
    Tensor target;
    if (call.invocation->target >= 0)
      target =
          at::empty(shape, operand(0).options().dtype(torch_dtype(it.dtype))).copy_(operand(0));
    const Tensor result =
        invoke(*call.invocation, call.operands, operand, target)[call.output].toTensor();
    return call.invocation->is_rowwise ? result.view({probe.sizes[0], -1}) : result;
  }

  Code code_;
  Numbers numbers_;
  std::vector<Call> calls_;
  int64_t rows_ = 0, length_ = 0;  // Zero unless the kernel goes row by row.
  std::vector<bool> is_per_column_;
};

}  // namespace add2::fuse
