// Pushes a view of a step's result through to that step's operands.
#pragma once

#include "../ir/graph.h"

namespace add2::fuse {

// The element of a node that goes with each index of a kernel.
struct Access {
  // Under a gather, the element lies `index * stride` further on.
  struct Indirect {
    int index = -1;  // The place of its value in the kernel's code; -1 if there is no gather.
    int64_t size = 0, stride = 0;
  };

  Node* node;  // Null for an iota, whose value is the offset itself.
  at::ScalarType dtype;
  int64_t offset;
  at::DimVector strides;  // 0 along a dimension of size 1, so that equal ones compare equal.
  Indirect indirect = {};

  bool is_indirect() const { return indirect.index >= 0; }

  static Access of(Node* node, const Layout& layout);

  bool operator==(const Access& other) const {
    return node == other.node && offset == other.offset && dtype == other.dtype &&
           strides == other.strides && indirect.index == other.indirect.index &&
           indirect.stride == other.indirect.stride;
  }

  Layout over(const at::DimVector& sizes) const { return {dtype, sizes, strides, offset}; }

  // Each runs fastest along a dimension in which the other takes long steps.
  bool is_transpose_of(const Access& other) const;

  size_t fastest_dim() const;
};

// What keeps a step from being inlined, and what would help.
struct Obstacle {
  enum class Cure {
    Store,      // Compute `node` first, and load it.
    Unflatten,  // Make dimension `dim` of the kernel two, of which the inner has `size` steps.
    Widen,      // Its results are one for each row: give the kernel a last dimension of `size`.
    Split,      // Cut the kernel in two, after `size` steps along `dim`.
    Shorten,    // The code is too long, through no fault of `node`.
  };

  Cure cure;
  Node* node = nullptr;
  int64_t dim = 0, size = 0;
};

// Which elements of a dense result an access takes, as an index in each of the result's dimensions.
class Indexing {
 public:
  Indexing(const Access& access, const at::DimVector& sizes, const Layout& result);

  std::optional<Obstacle> obstacle;

  // The part that the access stays in, from whose start it then counts. Null if there is an
  // obstacle.
  const Concat::Part* enter(const Concat& concat);

  // The same access to an operand, which is broadcast to the result.
  Access through(Node* node, const Layout& operand) const;

 private:
  // A step along the kernel's `dim` is `step` steps along the result's dimension `along`.
  struct Move {
    int64_t dim, along, step;
  };

  bool add_move(int64_t dim, int64_t stride);

  // An index can be pushed through if it picks among the whole of one dimension.
  bool follow(const Access::Indirect& indirect);

  int64_t last(int64_t d) const;

  const Move& longest_move(int64_t d) const;

  // The access runs over the end of dimension d, into the next.
  Obstacle unflattening(int64_t d) const;

  Node* node_;
  const at::DimVector& sizes_;
  const Layout& result_;
  at::DimVector start_;
  c10::SmallVector<Move, 6> moves_;
  Access::Indirect indirect_;
  int64_t indirect_dim_ = -1;
};

}  // namespace add2::fuse
