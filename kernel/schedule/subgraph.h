// The part of the graph that some roots need, split into the facts that the scheduler uses and
// those that are bound at the launch. Two subgraphs with one key have one schedule.
#pragma once

#include "../ir/graph.h"

namespace add2::fuse {

struct Subgraph {
  // It numbers the nodes in their `mark`s, which stay valid until other nodes are marked.
  explicit Subgraph(const Nodes& roots);

  // The structure, the layouts and the alignment of each memory, but no address and no number.
  c10::SmallVector<int64_t, 256> key;
  c10::SmallVector<Node*, 32> nodes;  // The roots come first.
  c10::SmallVector<const Number*, 16> numbers;

 private:
  void add(int64_t fact) { key.push_back(fact); }
  void add(const Layout& layout);
  void add(const View& view);
  void add(const Number& number);
  void add(const Pointwise& formula);
  void add(const Step& step, bool is_root);

  Search search_;
};

}  // namespace add2::fuse
