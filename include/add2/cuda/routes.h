// Chooses the route for a plan. A route is a struct that is both the kernel's argument and its
// body; nothing here needs CUDA, so the tests also run every route on the CPU.
#pragma once

#include <stdexcept>

#include "add2/cuda/flat.h"
#include "add2/cuda/general.h"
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

template <class Sig, class Op, class Launcher>
bool try_typed_routes(const Plan& plan, const Op& op, Launcher& launch) {
  if (!Sig::matches(plan)) return false;
  if (is_flat(plan, Sig::kWidth)) {
    launch(Flat<Op, Sig>(plan, op));
    return true;
  }
  if constexpr (!Sig::kFlatOnly) {
    if (plan.rank > kTypedRank) return false;
    if (const int y = tile_dim(plan); y == 0) {
      launch(Strided<Op, Sig>(plan, op));
    } else if (tiles_have_packs(plan, y, Sig::kWidth)) {
      launch(Tiled<Op, Sig, Sig::kWidth>(plan, y, op));
    } else {
      launch(Tiled<Op, Sig, 1>(plan, y, op));
    }
  }
  return !Sig::kFlatOnly;
}

template <class Op, class Launcher, class... Sigs>
bool try_each_signature(const Plan& plan, const Op& op, Launcher& launch, std::tuple<Sigs...>) {
  return (try_typed_routes<Sigs>(plan, op, launch) || ...);
}

// Calls launch(route) once for each piece of the plan.
template <class Op, class Launcher>
void route(const Plan& whole, const Op& op, Launcher&& launch, int64_t max_index = kMaxIndex) {
  for_each_piece(whole, max_index, [&](const Plan& plan) {
    visit(plan.dtype, [&](auto tag) {
      using Common = typename decltype(tag)::type;
      if constexpr (Op::template kSupports<Common>) {
        if (try_typed_routes<Uniform<Common, Op::kOperands>>(plan, op, launch)) return;
        if (try_each_signature(plan, op, launch, typename MixedSignatures<Op>::type{})) return;
        launch(General<Op, GeneralCompute<Common>>(plan, op));
      } else {
        throw std::invalid_argument("add2: this operator has no kernel for that dtype");
      }
    });
  });
}

}  // namespace add2::cuda
