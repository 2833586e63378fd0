// Runs steps. The executor has the scheduler plan them, or finds the plan of an equal subgraph, and
// launches the kernels if they have been compiled and checked. Otherwise torch runs the steps.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "../ir/storages.h"
#include "../schedule/scheduler.h"
#include "launch.h"
#include "log.h"

namespace add2::fuse {

class Executor {
 public:
  // If there is a write, the roots must hold every write and every reader of what is overwritten.
  void compute(Nodes roots);

  // For the tests: every kernel is then compiled and checked anew.
  void forget();

  Storages storages;
  int64_t plans_made = 0;

 private:
  // A Schedule in terms of a subgraph's numbering. It is kept only if its kernels are ready.
  struct CachedPlan {
    std::vector<int64_t> key;
    Schedule::Outcome outcome;
    int needed = -1;
    bool is_ready = true;
    int64_t bytes = 0;  // That its kernels move.
    c10::SmallVector<Launch, 1> launches = {};
  };

  void compute_reads(c10::ArrayRef<NodePointer> roots);
  void compute_together(Nodes roots);
  bool advance(const Nodes& roots);
  bool compute_apart_from_writes(const Nodes& roots);
  std::shared_ptr<const CachedPlan> plan_for(const Nodes& roots, Subgraph& graph);
  bool launch(const Nodes& roots, const Subgraph& graph, const CachedPlan& plan);
  void compare_with_torch(const Nodes& roots, c10::function_ref<at::DataPtr(size_t)> result,
                          c10::function_ref<void()> launch_all);
  void launch_reduction(const Step& step, const Subgraph& graph, const Launch& launch);
  void fall_back(const Nodes& roots, std::optional<Log::Left::Reason> reason = {});

  ska::flat_hash_map<size_t, std::shared_ptr<const CachedPlan>> plans_;  // By the hash of the key.
  size_t key_words_ = 0;  // The total length of their keys.
};

// Whether a group's kernel is ready for a batch of dense calls. If not, it is requested.
bool is_ready_for_batches(Program& program, const FusionGroup& group, at::Device device);

}  // namespace add2::fuse
