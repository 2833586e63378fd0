// The scheduler turns the results that are wanted into fusion groups, one for each kernel. It is a
// pure function of the graph, and launches nothing. Its passes, in order:
//
//   1. families_of and by_layout decide which results are planned together.
//   2. Each result's domain is joined with equal ones, and its steps are inlined (group.h).
//   3. An obstacle is cured by reshaping or cutting the domain, and the inlining is tried again.
//      Failing that, one node has to be stored first.
//   4. The groups are checked against the memory that they overwrite.
#pragma once

#include "group.h"

namespace add2::fuse {

// Roots belong together if they share a step, a large input, or memory that is written.
std::vector<Nodes> families_of(const Nodes& roots);

// The pending roots of a family, by the layout of their results. A later group loads what an
// earlier one has stored.
std::vector<Nodes> by_layout(c10::ArrayRef<NodePointer> family);

struct Schedule {
  enum class Outcome {
    Kernels,
    NeedsNode,  // `needed` must be stored first.
    Overlaps,   // A kernel would load memory that has been overwritten.
    ForTorch,   // No kernel can compute these results.
  };

  // A grid reduction must be the only root.
  explicit Schedule(const Nodes& roots);

  // A line for each kernel, or else for the obstacle.
  std::string dump(const Nodes& roots) const;

  Outcome outcome = Outcome::Kernels;
  std::vector<FusionGroup> groups;
  Node* needed = nullptr;

 private:
  void plan_domains(std::vector<Domain> pending);
  void plan_reduction(const Step& step);
};

}  // namespace add2::fuse
