// What add2.stats() is told about fuse. Counting is always on, so it must cost next to nothing:
// whatever is slow to find out is sampled ever more rarely.
#pragma once

#include <chrono>

#include "../ir/graph.h"
#include "../mode.h"

namespace add2::fuse {

// Of the operators that were recorded. Each use needs a Locked.
struct Totals {
  int64_t operators = 0;  // Eager mode would have launched at least one kernel for each.
  int64_t kernels = 0,
          fallbacks = 0;  // The launches of our kernels, and of torch's in their place.
  int64_t eager_bytes = 0, bytes = 0;
  int64_t model_calls = 0, sampled_calls = 0, host_bound_calls = 0;

  void count_kernel(int64_t moved) {
    if (mode == Mode::None) ++kernels, bytes += moved;
  }
  void count_fallback(const Step& step) {
    if (mode == Mode::None) ++fallbacks, bytes += step.eager_bytes();
  }
  void count_recorded(const Step& step);
};

inline Totals totals;

// The calls of one operator that torch ran inside fused calls.
struct LeftCalls {
  void count(Arguments arguments);

  std::atomic<int64_t> calls{0}, bytes{0};  // The bytes are those of the arguments.
  // The user's line of one of the largest calls. A call replaces it only if it has over twice the
  // bytes, since finding a line is slow.
  std::atomic<const char*> line{""};
  std::atomic<int64_t> bytes_at_line{-1};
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
