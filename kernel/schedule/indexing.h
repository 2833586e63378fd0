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

  static Access of(Node* node, const Layout& layout) {
    Access access{node, layout.dtype, layout.offset, layout.strides};
    for (size_t d = 0; d < layout.sizes.size(); ++d) access.strides[d] *= layout.sizes[d] > 1;
    return access;
  }

  bool operator==(const Access& other) const {
    return node == other.node && offset == other.offset && dtype == other.dtype &&
           strides == other.strides && indirect.index == other.indirect.index &&
           indirect.stride == other.indirect.stride;
  }

  Layout over(const at::DimVector& sizes) const { return {dtype, sizes, strides, offset}; }

  // Each runs fastest along a dimension in which the other takes long steps.
  bool is_transpose_of(const Access& other) const {
    const size_t own = fastest_dim(), others = other.fastest_dim();
    return own != others && strides[others] && other.strides[own];
  }

  size_t fastest_dim() const {
    const auto is_faster = [](int64_t a, int64_t b) { return a && (!b || a < b); };
    return std::min_element(strides.begin(), strides.end(), is_faster) - strides.begin();
  }
};

// What keeps a step from being inlined, and what would help.
struct Obstacle {
  enum class Cure {
    Store,      // Compute `node` first, and load it.
    Unflatten,  // Make dimension `dim` of the kernel two, of which the inner has `size` steps.
    Widen,      // Its results are one for each row: give the kernel a last dimension of `size`.
    Split,      // Cut the kernel in two, after `size` steps along `dim`.
  };

  Cure cure;
  Node* node = nullptr;
  int64_t dim = 0, size = 0;
};

// Which elements of a dense result an access takes, as an index in each of the result's dimensions.
class Indexing {
 public:
  Indexing(const Access& access, const at::DimVector& sizes, const Layout& result)
      : node_(access.node), sizes_(sizes), result_(result), start_(result.sizes.size(), 0) {
    for (size_t d = 0; access.offset && d < start_.size(); ++d) {
      if (result.sizes[d] > 1) start_[d] = access.offset / result.strides[d] % result.sizes[d];
    }
    bool is_affine = access.dtype == result.dtype;
    for (size_t i = 0; is_affine && i < sizes.size(); ++i) {
      if (access.strides[i]) is_affine = add_move(i, access.strides[i]);
    }
    if (is_affine && access.is_indirect()) is_affine = follow(access.indirect);
    if (!is_affine) obstacle = {Obstacle::Cure::Store, node_};
    for (size_t d = 0; !obstacle && d < start_.size(); ++d) {
      if (last(d) >= result.sizes[d]) obstacle = unflattening(d);
    }
  }

  std::optional<Obstacle> obstacle;

  // The part that the access stays in, from whose start it then counts. Null if there is an
  // obstacle.
  const Concat::Part* enter(const Concat& concat) {
    const Concat::Part* part = concat.parts.data();
    for (; start_[concat.dim] >= part->length; ++part) start_[concat.dim] -= part->length;
    if (last(concat.dim) < part->length) return part;
    const Move& move = longest_move(concat.dim);
    const int64_t before = ceil_div(part->length - start_[concat.dim], move.step);
    obstacle = before < sizes_[move.dim] ? Obstacle{Obstacle::Cure::Split, node_, move.dim, before}
                                         : Obstacle{Obstacle::Cure::Store, node_};
    return nullptr;
  }

  // The same access to an operand, which is broadcast to the result.
  Access through(Node* node, const Layout& operand) const {
    const size_t rank = start_.size();
    Access access{node, operand.dtype, operand.offset, at::DimVector(sizes_.size(), 0)};
    for (const Move& move : moves_)
      access.strides[move.dim] = move.step * operand.stride_in(rank, move.along);
    for (size_t d = 0; d < rank; ++d) access.offset += start_[d] * operand.stride_in(rank, d);
    if (indirect_dim_ >= 0 && operand.stride_in(rank, indirect_dim_))
      access.indirect = {indirect_.index, indirect_.size, operand.stride_in(rank, indirect_dim_)};
    return access;
  }

 private:
  // A step along the kernel's `dim` is `step` steps along the result's dimension `along`.
  struct Move {
    int64_t dim, along, step;
  };

  bool add_move(int64_t dim, int64_t stride) {
    for (size_t d = 0; d < start_.size(); ++d) {
      const int64_t unit = result_.strides[d];
      if (stride < unit || stride >= unit * result_.sizes[d]) continue;
      moves_.push_back({dim, int64_t(d), stride == unit ? 1 : stride / unit});
      return moves_.back().step * unit == stride;
    }
    return false;
  }

  // An index can be pushed through if it picks among the whole of one dimension.
  bool follow(const Access::Indirect& indirect) {
    for (size_t d = 0; d < start_.size(); ++d) {
      if (result_.strides[d] == indirect.stride && result_.sizes[d] == indirect.size && !last(d))
        indirect_dim_ = d, indirect_ = indirect;
    }
    return indirect_dim_ >= 0;
  }

  int64_t last(int64_t d) const {
    int64_t index = start_[d];
    for (const Move& move : moves_)
      index += move.along == d ? (sizes_[move.dim] - 1) * move.step : 0;
    return index;
  }

  const Move& longest_move(int64_t d) const {
    return *std::max_element(moves_.begin(), moves_.end(), [&](const Move& a, const Move& b) {
      return a.step * (a.along == d) < b.step * (b.along == d);
    });
  }

  // The access runs over the end of dimension d, into the next.
  Obstacle unflattening(int64_t d) const {
    const Move& move = longest_move(d);
    const int64_t inner = result_.sizes[d] / move.step, size = sizes_[move.dim];
    if (result_.sizes[d] % move.step || size % inner || size == inner)
      return {Obstacle::Cure::Store, node_};
    return {Obstacle::Cure::Unflatten, node_, move.dim, inner};
  }

  Node* node_;
  const at::DimVector& sizes_;
  const Layout& result_;
  at::DimVector start_;
  c10::SmallVector<Move, 6> moves_;
  Access::Indirect indirect_;
  int64_t indirect_dim_ = -1;
};

}  // namespace add2::fuse
