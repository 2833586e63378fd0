// Chooses the route for a plan. A route is a struct that is both the kernel's argument and its
// body; nothing here needs CUDA, so the tests also run every route on the CPU.
#pragma once

#include <stdexcept>

#include "add2/cuda/flat.h"
#include "add2/cuda/narrow.h"
#include "add2/cuda/offset.h"
#include "add2/cuda/patches.h"
#include "add2/cuda/scattered.h"
#include "add2/cuda/strided.h"
#include "add2/cuda/tiled.h"

namespace add2::cuda {

// Kernels index with 32 bits. The margin is for the threads past the end of the last block.
constexpr int64_t kMaxIndex = (int64_t{1} << 31) - (1 << 20);

// Calls `body` on parts of the plan whose indices and offsets all stay below `limit`.
template <class Body>
void for_each_piece(const Plan& plan, int64_t limit, const Body& body) {
  int widest = 0;
  int64_t widest_reach = 0;
  bool fits = plan.numel <= limit;
  for (int k = 0; k < plan.operands; ++k) {
    int64_t span = 0;
    for (int d = 0; d < plan.rank; ++d) {
      const int64_t reach = (plan.dim[d].size - 1) * std::abs(plan.dim[d].stride[k]);
      if (reach > widest_reach) widest = d, widest_reach = reach;
      span += reach;
    }
    fits &= span < limit;
  }
  if (fits) return body(plan);

  const int64_t size = plan.dim[widest].size;
  const int64_t cut = int64_t{1} << (ceil_log2(size) - 1);  // A power of two keeps the alignment.
  for (const auto& [start, length] : {std::pair{int64_t{0}, cut}, std::pair{cut, size - cut}}) {
    Plan piece = plan;
    piece.narrow(widest, start, length);
    for_each_piece(piece, limit, body);
  }
}

// Whether a block of the scattered route comes back to each sector of transposed input k soon
// enough to find it in L1. So it does if the dimensions before that input's fastest are short.
inline bool l1_can_transpose(const Plan& plan, int k) {
  int64_t bytes = size_of(plan.operand[k].dtype);
  for (int d = 0; d < plan.fastest_dim(k); ++d) bytes *= plan.dim[d].size;
  return bytes <= tuning::kShortRowBytes;
}

// The routes through shared memory. `k` is the transposed input.
template <class Sig, class Op, class Launcher>
bool try_transposing(const Plan& plan, int k, const Op& op, Launcher& launch) {
  const auto launch_if_it_fits = [&](const auto& route) {
    return route.shared_bytes <= kMaxSharedBytes && (launch(route), true);
  };
  const TileDims tile(plan, k);
  const bool has_tiles = tile.shortest_run >= tuning::kMinTileExtent;
  if (has_tiles && tile.have_packs(plan, Sig::kWidth)) {
    return launch_if_it_fits(Tiled<Op, Sig, Sig::kWidth>(plan, tile, op));
  }
  // With an element a pack, the tiles above take every shape that has sides.
  if constexpr (Sig::kWidth > 1) {
    for (const NarrowDims dims :
         {NarrowDims{0, plan.fastest_dim(k)}, NarrowDims{plan.fastest_dim(k), 0}}) {
      if (Narrow<Op, Sig>::suits(plan, dims))
        return launch_if_it_fits(Narrow<Op, Sig>(plan, dims, op));
    }
  }
  return has_tiles && launch_if_it_fits(Tiled<Op, Sig, 1>(plan, tile, op));
}

// `size` is the number of elements, as far as the choice goes.
template <class Sig, class Op, class Launcher>
void route_by_layout(const Plan& plan, const Op& op, Launcher& launch, int64_t size) {
  if (const int k = plan.transposed_input(); k && !plan.has_constant()) {
    const bool pays = l1_can_transpose(plan, k)
                          ? Sig::kLargestSize < 8 && size > tuning::kShortTiledAbove
                          : size > tuning::kTiledAbove;
    if (pays && try_transposing<Sig>(plan, k, op, launch)) return;
  }
  if constexpr (Sig::kWidth > 1) {
    if (suits_strided(plan, Sig::kWidth, size)) return launch(Strided<Op, Sig>(plan, op));
  }
  launch(Scattered<Op, Sig>(plan, op));
}

template <class Sig, class Op, class Launcher>
bool try_signature(const Plan& plan, const Op& op, Launcher& launch, int64_t size) {
  if (!Sig::matches(plan)) return false;
  if (is_flat(plan, Sig::kWidth)) return launch(Flat<Op, Sig>(plan, op)), true;
  if constexpr (!Sig::kFlatOnly && Sig::kWidth > 1) {
    if (suits_offset(plan, Sig::kWidth)) return launch(Offset<Op, Sig>(plan, op)), true;
  }
  if constexpr (!Sig::kFlatOnly) {
    if (plan.rank <= kTypedRank) return route_by_layout<Sig>(plan, op, launch, size), true;
  }
  return false;
}

template <class Op, class Launcher, class... Sigs>
bool try_signatures(const Plan& plan, const Op& op, Launcher& launch, [[maybe_unused]] int64_t size,
                    std::tuple<Sigs...>) {
  return (try_signature<Sigs>(plan, op, launch, size) || ...);
}

// Tests change these to reach every route with small operands.
struct Limits {
  int64_t max_index = kMaxIndex;
  int64_t magnification = 1;  // The route is chosen as for this many times the elements.
};

// Calls launch(route) once for each piece of a plan whose common dtype is Common.
template <class Common, class Signatures, class Op, class Launcher>
void route_as(const Plan& whole, const Op& op, Launcher&& launch, Limits limits = {}) {
  for_each_piece(whole, limits.max_index, [&](const Plan& plan) {
    const int64_t size = plan.numel * limits.magnification;
    if (try_signatures(plan, op, launch, size, Signatures{})) return;
    const auto scatter = [&](const Plan& part) {
      launch(Scattered<Op, AnyDTypesFor<Common>>(part, op));
    };
    const bool is_large = size > tuning::kPatchedAbove || plan.bytes() > tuning::kPatchedBytes;
    if (!is_large || !suits_patches(plan)) return scatter(plan);
    for_each_patched(plan, scatter);
  });
}

template <class Op, class Launcher>
void route(const Plan& plan, const Op& op, Launcher&& launch, Limits limits = {}) {
  visit(plan.dtype, [&](auto tag) {
    using Common = typename decltype(tag)::type;
    if constexpr (Op::template kSupports<Common>) {
      using Signatures = decltype(std::tuple_cat(std::tuple<Uniform<Common, Op::kOperands>>{},
                                                 typename MixedSignatures<Op>::type{}));
      route_as<Common, Signatures>(plan, op, launch, limits);
    } else {
      throw std::invalid_argument("add2: this operator has no kernel for that dtype");
    }
  });
}

}  // namespace add2::cuda
