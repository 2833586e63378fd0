// The graph as text, for people and for the scheduler's tests. graph.h has an example.
#pragma once

#include "graph.h"

namespace add2::fuse {

// Numbers the nodes behind some roots, in the order in which the steps first use them.
class GraphDump {
 public:
  explicit GraphDump(c10::ArrayRef<NodePointer> roots);

  // A line for each node.
  const std::string& text() const { return text_; }

  // Such as `n0[8, 12 : 16, 1] + 4`: the sizes, the strides unless contiguous, and any offset.
  std::string view(const Node* node, const Layout& layout) const;
  std::string name(const Node* node) const;

 private:
  std::string formula(const Step& step) const;

  std::vector<const Node*> nodes_;
  std::string text_;
};

}  // namespace add2::fuse
