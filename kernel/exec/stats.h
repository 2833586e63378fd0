// What add2.stats() is told about fuse. Counting is always on, so it must cost next to nothing:
// whatever is slow to find out is sampled ever more rarely.
#pragma once

#include <chrono>

#include "../ir/graph.h"
#include "../mode.h"

namespace add2::fuse {

// Of the operators that were recorded. Each use needs a Locked.
struct Totals {
  int64_t operators = 0, kernels = 0;  // Eager would have had at least a kernel for each operator.
  int64_t eager_bytes = 0, bytes = 0;
  int64_t sampled_calls = 0, host_bound_calls = 0;  // Of models on a GPU.

  void count_kernel(int64_t moved) {
    kernels += mode == Mode::None, bytes += mode == Mode::None ? moved : 0;
  }
  void count_recorded(const Step& step);
};

inline Totals totals;

// The calls of one operator that torch ran inside fused calls.
struct LeftCalls {
  void count(Arguments arguments);

  std::atomic<int64_t> calls{0};
  // These need the GIL. The line is that of the largest sample.
  int64_t samples = 0, sampled_bytes = 0, most_bytes = 0;
  const char* line = "";
};

// Finds out whether a GPU runs out of work as soon as the host returns from a model's call.
class HostBoundProbe {
 public:
  HostBoundProbe();
  void finish() const;

 private:
  std::optional<std::chrono::steady_clock::time_point> start_;
};

// The folders of torch and add2, whose code is not the user's.
inline std::vector<std::string> library_folders;

// As "model.py:12". It is empty on autograd's own threads.
const char* users_line();

}  // namespace add2::fuse
