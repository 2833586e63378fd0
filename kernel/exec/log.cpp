#include "log.h"

#include "../ir/dump.h"

namespace add2::fuse {

void note_recorded(Step& step) {
  totals.count_recorded(step);
  if (log) log->eager_bytes += step.eager_bytes();
  if (log || settings.verifies[step.stream.device().is_cuda()]) step.line = users_line();
}

int64_t bytes_moved(const FusionGroup& group, const Step& first) {
  int64_t bytes = group.bytes();
  const GridKernel* const grid = first.grid();
  if (!grid) return bytes;
  for (size_t i = grid->terms; i < first.operands.size(); ++i)
    bytes += first.operands[i].layout.bytes();
  for (const auto& [node, layout] : grid->results) bytes += layout.bytes();
  return bytes;
}

void Log::add(Program& program, const FusionGroup& group, const Step& first) {
  Kernel kernel{
      &program,
      first.stream.device(),
      {},
      "",
      int(std::count_if(group.inputs.begin(), group.inputs.end(), [](auto& x) { return x.node; })),
      int(group.outputs.size()),
      bytes_moved(group, first),
      0};
  std::vector<const Step*> steps = group.origins, seen;
  if (const GridKernel* const grid = first.grid()) {
    steps.push_back(&first);
    kernel.inputs += first.operands.size() - grid->terms, kernel.outputs = grid->results.size();
  }
  for (const Step* step : steps) {
    if (!step || std::count(seen.begin(), seen.end(), step)) continue;
    seen.push_back(step);
    const auto is_of_call = [&](const Step* other) {
      return other->invocation == step->invocation;
    };
    if (std::count_if(seen.begin(), seen.end(), is_of_call) == 1)
      kernel.operators.push_back(name_of(step->invocation->op));
    kernel.eager_bytes += step->eager_bytes();
    kernel.line = step->line;
  }
  bytes += kernel.bytes;
  kernels.push_back(std::move(kernel));
}

void Log::add(const Nodes& roots, Left::Reason reason) {
  for (const NodePointer& node : steps_behind(roots)) {
    if (node->step->output == 0) left.push_back({name_of(node->step->invocation->op), reason});
    bytes += node->step->eager_bytes();
  }
}

void Log::add(const Schedule& schedule, const Nodes& roots) {
  schedules.emplace_back(GraphDump(roots).text(), schedule.dump(roots));
}

}  // namespace add2::fuse
