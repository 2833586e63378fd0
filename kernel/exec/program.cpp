#include "program.h"

#include "add2/cuda/rowwise.h"
#include "codegen.h"

namespace add2::fuse {

cuda::Routes Program::Status::routes_where(Verdict::State state) const {
  cuda::Routes found = 0;
  for (int i = 0; i < cuda::kRouteCount; ++i) found |= (verdicts[i].state() == state) << i;
  return found;
}

Program::Program(const Code& code)
    : routed_(source_of(code), Generated::Kind::Program), shape_(row_shape_of(code)) {
  if (code.back().kind == Instruction::Kind::Grid) single_.emplace(source(), code.back().functor);
  if (!shape_) return;
  const auto [width, threads, packs, sure] = *shape_;
  const std::string shape = c10::Join(", ", std::array{width, threads, packs, sure});
  single_.emplace(source(), "add2::cuda::rowwise<add2::Op, " + shape + ">");
}

cuda::Routes Program::routes_for(const Plan& plan, at::Device device, cuda::Limits limits) {
  return single_ ? cuda::routes(cuda::Route::Flat) : routed_.routes_for(plan, device, limits);
}

Recipe Program::recipe(const Plan& plan, at::Device device, cuda::Route route) const {
  return single_ ? single_->recipe(device) : routed_.recipe(plan, device, route);
}

void Program::launch(const Plan& plan, const Numbers& numbers, at::Device device,
                     cuda::Limits limits, uint32_t* checksums) {
  if (!shape_) return routed_.launch(plan, numbers.data(), device, limits);
  const cuda::RowwiseLaunch launch(plan, *shape_, checksums);
  single_->start(device, {launch.blocks, shape_->block_threads()}, launch.arguments,
                 *numbers.data());
}

void Program::launch(const GridLaunch& launch, const Plan& plan, const Numbers& numbers,
                     at::Device device) {
  cuda::TermArguments<kMaxOperands> inputs;
  for (int k = 0; k < plan.operands; ++k) inputs.operand[k].data = plan.operand[k].data;
  for (int d = 0; d < plan.rank; ++d) {
    inputs.size[d] = plan.dim[d].size;
    for (int k = 0; k < plan.operands; ++k) inputs.operand[k].stride[d] = plan.dim[d].stride[k];
  }
  single_->start(device, launch.grid, launch.words, inputs, *numbers.data());
}

void add_dims(Plan& plan, Instruction::Kind last, at::IntArrayRef sizes,
              c10::ArrayRef<at::IntArrayRef> strides) {
  const bool is_grid = last == Instruction::Kind::Grid;
  const bool is_rowwise = last == Instruction::Kind::Rowwise;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const size_t d = is_grid ? i : sizes.size() - 1 - i;
    if (sizes[d] == 1 && !is_grid && !(is_rowwise && i == 0)) continue;
    Dim& dim = plan.dim[plan.rank++];
    plan.numel *= dim.size = sizes[d];
    for (int k = 0; k < plan.operands; ++k) dim.stride[k] = strides[k][d];
  }
  if (is_rowwise) {
    std::sort(plan.dim + 1, plan.dim + plan.rank,
              [](const Dim& a, const Dim& b) { return a.stride[0] < b.stride[0]; });
  } else if (!is_grid) {
    plan.simplify();
  }
}

}  // namespace add2::fuse
