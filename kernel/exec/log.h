// What `explain` is told about a call.
#pragma once

#include "kernel_cache.h"

namespace add2::fuse {

struct Log {
  struct Kernel {
    Program* program;
    at::Device device;
    std::vector<std::string> operators;
    int line, inputs, outputs;
    int64_t bytes, eager_bytes;
    bool has_run = false;  // If not, it was not ready, and torch ran its steps.
  };

  // A call that torch ran.
  struct Left {
    enum class Reason { NotPointwise, NotExact, Alone, Overlapping };

    std::string name;
    Reason reason;
  };

  std::function<int()> line;  // Numbers the line of the user's code that is running.
  std::vector<Kernel> kernels;
  std::vector<Left> left;
  int64_t eager_bytes = 0, bytes = 0;  // Of the recorded calls.

  void add(Program& program, const FusionGroup& group, at::Device device) {
    Kernel kernel{
        &program,      device, {}, -1, int(group.inputs.size()), int(group.outputs.size()),
        group.bytes(), 0};
    std::vector<const Step*> seen;
    for (const Step* step : group.origins) {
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

  void add(const Nodes& roots, Left::Reason reason) {
    for (const NodePointer& node : steps_behind(roots)) {
      if (node->step->output == 0) left.push_back({name_of(node->step->invocation->op), reason});
      bytes += node->step->eager_bytes();
    }
  }
};

inline thread_local Log* log = nullptr;

}  // namespace add2::fuse
