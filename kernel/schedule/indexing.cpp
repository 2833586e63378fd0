#include "indexing.h"

namespace add2::fuse {

Access Access::of(Node* node, const Layout& layout) {
  Access access{node, layout.dtype, layout.offset, layout.strides};
  for (size_t d = 0; d < layout.sizes.size(); ++d) access.strides[d] *= layout.sizes[d] > 1;
  return access;
}

bool Access::is_transpose_of(const Access& other) const {
  const size_t own = fastest_dim(), others = other.fastest_dim();
  return own != others && strides[others] && other.strides[own];
}

size_t Access::fastest_dim() const {
  const auto is_faster = [](int64_t a, int64_t b) { return a && (!b || a < b); };
  return std::min_element(strides.begin(), strides.end(), is_faster) - strides.begin();
}

Indexing::Indexing(const Access& access, const at::DimVector& sizes, const Layout& result)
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

const Concat::Part* Indexing::enter(const Concat& concat) {
  const Concat::Part* part = concat.parts.data();
  for (; start_[concat.dim] >= part->length; ++part) start_[concat.dim] -= part->length;
  if (last(concat.dim) < part->length) return part;
  const Move& move = longest_move(concat.dim);
  const int64_t before = ceil_div(part->length - start_[concat.dim], move.step);
  obstacle = before < sizes_[move.dim] ? Obstacle{Obstacle::Cure::Split, node_, move.dim, before}
                                       : Obstacle{Obstacle::Cure::Store, node_};
  return nullptr;
}

Access Indexing::through(Node* node, const Layout& operand) const {
  const size_t rank = start_.size();
  Access access{node, operand.dtype, operand.offset, at::DimVector(sizes_.size(), 0)};
  for (const Move& move : moves_)
    access.strides[move.dim] = move.step * operand.stride_in(rank, move.along);
  for (size_t d = 0; d < rank; ++d) access.offset += start_[d] * operand.stride_in(rank, d);
  if (indirect_dim_ >= 0 && operand.stride_in(rank, indirect_dim_))
    access.indirect = {indirect_.index, indirect_.size, operand.stride_in(rank, indirect_dim_)};
  return access;
}

bool Indexing::add_move(int64_t dim, int64_t stride) {
  for (size_t d = 0; d < start_.size(); ++d) {
    const int64_t unit = result_.strides[d];
    if (stride < unit || stride >= unit * result_.sizes[d]) continue;
    moves_.push_back({dim, int64_t(d), stride == unit ? 1 : stride / unit});
    return moves_.back().step * unit == stride;
  }
  return false;
}

bool Indexing::follow(const Access::Indirect& indirect) {
  for (size_t d = 0; d < start_.size(); ++d) {
    if (result_.strides[d] == indirect.stride && result_.sizes[d] == indirect.size && !last(d))
      indirect_dim_ = d, indirect_ = indirect;
  }
  return indirect_dim_ >= 0;
}

int64_t Indexing::last(int64_t d) const {
  int64_t index = start_[d];
  for (const Move& move : moves_) index += move.along == d ? (sizes_[move.dim] - 1) * move.step : 0;
  return index;
}

const Indexing::Move& Indexing::longest_move(int64_t d) const {
  return *std::max_element(moves_.begin(), moves_.end(), [&](const Move& a, const Move& b) {
    return a.step * (a.along == d) < b.step * (b.along == d);
  });
}

Obstacle Indexing::unflattening(int64_t d) const {
  const Move& move = longest_move(d);
  const int64_t inner = result_.sizes[d] / move.step, size = sizes_[move.dim];
  if (result_.sizes[d] % move.step || size % inner || size == inner)
    return {Obstacle::Cure::Store, node_};
  return {Obstacle::Cure::Unflatten, node_, move.dim, inner};
}

}  // namespace add2::fuse
