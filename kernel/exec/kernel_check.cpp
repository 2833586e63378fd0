#include "kernel_check.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "../verify/probes.h"
#include "interpreter.h"

namespace add2::fuse {
namespace {

// The tensors of one launch, with a last dimension for two neighbours that share a slot.
class ProbeOperands {
  using Kind = Instruction::Kind;

 public:
  // `is_per_column[i]`: input i is the same for all rows.
  ProbeOperands(const Code& code, const Probe& probe, at::Device device, int round,
                const std::vector<bool>& is_per_column = {})
      : probe_(probe), last_(code.back().kind) {
    for (const Instruction& it : code) {
      const bool is_input = it.kind == Kind::Load;
      if (!is_input && it.kind != Kind::Store) continue;
      // More transposed inputs might not fit in shared memory.
      Layout layout{torch_dtype(it.dtype), probe.sizes,
                    is_input && it.slot == 0 ? probe.input_strides : probe.output_strides};
      if (it.extent == cuda::Extent::PerRow) {
        layout.sizes.back() = 1;
        layout = Layout::dense(layout.dtype, layout.sizes);
      }
      if (is_input && it.slot < is_per_column.size() && is_per_column[it.slot]) layout.sizes[0] = 1;

      auto& side = is_input ? inputs_ : outputs_;
      side.resize(std::max<size_t>(side.size(), it.slot + 1));
      Slot& slot = side[it.slot];
      if (!slot.tensor.defined())
        slot = {allocated(layout, it, device), slot_dtype(it), it.is_iota()};
      // A NaN among the weights would spoil every row, and one among the terms a whole sum.
      const bool has_edges = round == 0 && layout.sizes == probe.sizes && last_ != Kind::Grid;
      const int which = it.slot + (kMaxOperands + 1) * (2 * round + (it.half > 0));
      if (it.is_iota()) {
        element(it).copy_(at::arange(layout.numel(), at::dtype(at::kInt)).view(layout.sizes));
      } else if (is_input) {
        element(it).copy_(probe_values(layout.sizes, layout.dtype, which, has_edges));
      }
    }
  }

  Tensor element(const Instruction& it) const {
    return (it.kind == Kind::Load ? inputs_ : outputs_)[it.slot].tensor.select(-1, it.half > 0);
  }

  std::unique_ptr<Plan> plan() const {
    auto plan = std::make_unique<Plan>(DType::Float64);
    std::vector<at::DimVector> strides;
    const size_t rank = probe_.sizes.size();
    for (const auto* side : {&outputs_, &inputs_}) {
      for (const auto& [tensor, dtype, is_iota] : *side) {
        plan->add_input(is_iota ? kIotaAddress : tensor.data_ptr(), dtype);
        const Layout layout = Layout::of(tensor);
        strides.emplace_back();
        for (size_t d = 0; d < rank; ++d)
          strides.back().push_back(layout.stride_in(rank + 1, d) / layout.sizes[rank]);
      }
    }
    plan->outputs = outputs_.size();
    add_dims(*plan, last_, probe_.sizes,
             std::vector<at::IntArrayRef>(strides.begin(), strides.end()));
    return plan;
  }

 private:
  struct Slot {
    Tensor tensor;
    DType dtype;
    bool is_iota;
  };

  static Tensor allocated(Layout layout, const Instruction& it, at::Device device) {
    const int64_t width = it.half < 0 ? 1 : 2;
    for (int64_t& stride : layout.strides) stride *= width;
    layout.sizes.push_back(width), layout.strides.push_back(1);
    return allocate(layout.sizes, layout.strides, layout.dtype, device);
  }

  const Probe& probe_;
  Kind last_;
  std::vector<Slot> inputs_, outputs_;
};

// Runs the kernel, and returns false if it differs. Nothing if the probe does not suit the route.
std::optional<bool> agrees_on(const Interpreter& interpreter, const ProbeOperands& operands,
                              const Probe& probe, Program& program, cuda::Route route,
                              at::Device device) {
  const std::unique_ptr<Plan> plan = operands.plan();
  Batch batch{{}, {plan->numel}};
  for (int k = 0; k < plan->operands; ++k) batch.data.push_back(plan->operand[k].data);
  if (route == cuda::Route::Batched) plan->batch = &batch;
  const auto only = cuda::Limits::only(route);
  if (program.routes_for(*plan, device, only) != only.allowed) return std::nullopt;

  const auto expected = interpreter.run(
      probe.sizes, device, [&](const Instruction& it) { return operands.element(it); });
  const bool has_checksums = row_shape_of(interpreter.code()).has_value();
  const Tensor checksums =
      has_checksums ? allocate({probe.sizes[0], 1}, {}, at::kInt, device) : Tensor();
  program.launch(*plan, expected.numbers, device, only,
                 has_checksums ? static_cast<uint32_t*>(checksums.data_ptr()) : nullptr);
  for (size_t place = 0; place < expected.values.size(); ++place) {
    const Instruction& it = interpreter.code()[place];
    if (it.kind != Instruction::Kind::Store) continue;
    const Tensor stored = operands.element(it);
    if (!have_same_bits(stored, expected.values[place].expand(stored.sizes()), /*is_probe=*/true))
      return false;
  }
  return !has_checksums || checksums.cpu().equal(expected.checksums);
}

struct PointwiseCheck {
  bool operator()(const Interpreter& interpreter, Program& program, cuda::Route route,
                  at::Device device) const {
    for (const Probe& probe : probes()) {
      const ProbeOperands operands(interpreter.code(), probe, device, /*round=*/0);
      if (const auto agrees = agrees_on(interpreter, operands, probe, program, route, device))
        return *agrees;
    }
    return false;
  }
};

class RowwiseCheck {
 public:
  explicit RowwiseCheck(const FusionGroup& group)
      : length_(std::min<int64_t>(group.sizes.back(), cuda::kLongestRow)),
        // torch's order depends on the number of rows, while they are few.
        rows_(group.reduces() ? group.numel() / length_ : kManyRows) {
    if (rows_ >= kManyRows) rows_ = std::max(kElements / length_, 2 * kManyRows) + 1;
    for (const Access& input : group.inputs) is_per_column_.push_back(group.is_per_column(input));
  }

  bool operator()(const Interpreter& interpreter, Program& program, cuda::Route route,
                  at::Device device) const {
    const Probe probe{{rows_, length_}, {length_, 1}, {length_, 1}};
    for (int round = 0; round < (rows_ < kManyRows ? kManyRows : 1); ++round) {
      const ProbeOperands operands(interpreter.code(), probe, device, round, is_per_column_);
      if (!*agrees_on(interpreter, operands, probe, program, route, device)) return false;
    }
    return true;
  }

 private:
  static constexpr int64_t kManyRows = 16, kElements = 1 << 16;

  int64_t length_, rows_;
  std::vector<bool> is_per_column_;
};

// The check of the reduction's operator has approved its kernel for stored terms. So the fused
// kernel must give what that one gives for the terms that torch computes.
class TermsCheck {
 public:
  TermsCheck(const FusionGroup& group, const Step& step)
      : kernel_(*step.grid()), sizes_(group.sizes) {
    constexpr int64_t kElements = 1 << 18, kPhase = 64;
    int64_t& length = sizes_[kernel_.reduced_dim];
    const int64_t wanted = kElements / (group.numel() / length) / kPhase * kPhase + kPhase;
    length = std::min(length, wanted + length % kPhase);
    for (const Operand& operand : step.operands) operands_.push_back(operand.layout);
  }

  bool operator()(const Interpreter& interpreter, Program& program, cuda::Route,
                  at::Device device) const {
    using Kind = Instruction::Kind;
    const at::DimVector strides(c10::contiguous_strides(sizes_));
    const Probe probe{sizes_, strides, strides};
    const ProbeOperands inputs(interpreter.code(), probe, device, /*round=*/0);
    const auto expected =
        interpreter.run(sizes_, device, [&](const Instruction& it) { return inputs.element(it); });

    Code of_stored;
    std::vector<Tensor> terms;
    for (size_t place = 0; place < expected.values.size(); ++place) {
      if (interpreter.code()[place].kind != Kind::Term) continue;
      terms.push_back(expected.values[place].expand(sizes_).contiguous());
      of_stored.push_back({nullptr, Kind::Load, interpreter.code()[place].dtype});
      of_stored.back().slot = terms.size() - 1;
    }
    const auto plan = std::make_unique<Plan>(DType::Float64);
    for (size_t i = 0; i < terms.size(); ++i) {
      plan->add_input(terms[i].data_ptr(), of_stored[i].dtype);
      of_stored.push_back(of_stored[i]);
      of_stored.back().kind = Kind::Term, of_stored.back().input[0] = i;
    }
    of_stored.push_back(interpreter.code().back());
    add_dims(*plan, Kind::Grid, sizes_, std::vector<at::IntArrayRef>(terms.size(), strides));

    const std::vector<Tensor> ours = results(program, *inputs.plan(), expected.numbers, device);
    const std::vector<Tensor> right =
        results(KernelCache::get().program_of(of_stored), *plan, {}, device);
    return std::equal(ours.begin(), ours.end(), right.begin(),
                      [](auto& a, auto& b) { return have_same_bits(a, b, /*is_probe=*/true); });
  }

 private:
  // Every tensor that the kernel's words name.
  std::vector<Tensor> results(Program& program, const Plan& plan, const Numbers& numbers,
                              at::Device device) const {
    GridLaunch launch{{kernel_.blocks, kernel_.threads}, {}};
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < kernel_.words.size(); ++i) {
      const auto [kind, value] = kernel_.words[i];
      launch.words[i] = value;
      if (kind == GridKernel::Word::Kind::Bits) continue;
      const bool is_result = kind == GridKernel::Word::Kind::Result;
      const Layout& layout = is_result ? kernel_.results[value].second : operands_[value];
      tensors.push_back(is_result ? allocate(layout.sizes, {}, layout.dtype, device).zero_()
                                  : probe_values(layout.sizes, layout.dtype, i, false).to(device));
      launch.words[i] = uintptr_t(tensors.back().data_ptr());
    }
    program.launch(launch, plan, numbers, device);
    return tensors;
  }

  GridKernel kernel_;
  at::DimVector sizes_;
  std::vector<Layout> operands_;
};

template <class Check>
KernelCache::Check checked_by(const FusionGroup& group, Check check) {
  return [interpreter = Interpreter(group), check](Program& program, cuda::Route route,
                                                   at::Device device) -> std::string {
    if (check(interpreter, program, route, device)) return "";
    return "add2.fuse: a kernel for " + interpreter.names() +
           " differs from torch, and steps aside";
  };
}

}  // namespace

KernelCache::Request request_for(const FusionGroup& group, const Step* reduction) {
  if (reduction) {
    const bool has_steps = std::any_of(group.origins.begin(), group.origins.end(),
                                       [](const Step* step) { return step; });
    return {has_steps ? checked_by(group, TermsCheck(group, *reduction)) : nullptr};
  }
  // An operator that is spared costs the host as much as this many bytes do.
  constexpr int64_t kCallBytes = 16 << 10;
  int64_t saving = -group.bytes();
  for (const Step* step : group.origins) saving += step ? step->eager_bytes() + kCallBytes : 0;
  return {group.is_rowwise() ? checked_by(group, RowwiseCheck(group))
                             : checked_by(group, PointwiseCheck()),
          std::max<int64_t>(saving, 0)};
}

}  // namespace add2::fuse
