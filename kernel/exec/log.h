// What `explain` is told about a call.
#pragma once

#include "../schedule/scheduler.h"
#include "program.h"
#include "stats.h"

namespace add2::fuse {

struct Log {
  struct Kernel {
    Program* program;
    at::Device device;
    std::vector<std::string> operators;
    const char* line;
    int inputs, outputs;
    int64_t bytes, eager_bytes;
    bool has_run = false;  // If not, it was not ready, and torch ran its steps.
  };

  // A call that torch ran.
  struct Left {
    enum class Reason { NoRule, Declined, Alone, Overlapping };

    std::string name;
    Reason reason;
  };

  // A kernel. `first` is the step of one of its results.
  void add(Program& program, const FusionGroup& group, const Step& first);

  // The steps behind these roots have gone to torch.
  void add(const Nodes& roots, Left::Reason reason);

  void add(const Schedule& schedule, const Nodes& roots);

  std::vector<Kernel> kernels;
  std::vector<Left> left;
  std::vector<std::pair<std::string, std::string>>
      schedules;                       // A graph's dump, and its schedule's.
  int64_t eager_bytes = 0, bytes = 0;  // Of the recorded calls.
};

inline thread_local Log* log = nullptr;

// Counts a new step, and gives it the user's line if anything may report that.
void note_recorded(Step& step);

// The memory traffic of a group's kernel. `first` is the step of one of its results.
int64_t bytes_moved(const FusionGroup& group, const Step& first);

}  // namespace add2::fuse
