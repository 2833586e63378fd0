// Chooses the kernels for a plan. Nothing here depends on the functor, or needs CUDA.
#pragma once

#include <memory>
#include <stdexcept>

#include "add2/backends.h"
#include "add2/cuda/gapped.h"
#include "add2/cuda/narrow.h"
#include "add2/cuda/patches.h"
#include "add2/cuda/scattered.h"
#include "add2/cuda/skewed.h"
#include "add2/cuda/table.h"

namespace add2::cuda {

// Tests and self-checks change these to reach every route with small operands.
struct Limits {
  // Kernels index with 32 bits. The margin is for the threads past the end of the last block.
  int64_t max_index = (int64_t{1} << 31) - (1 << 20);
  int64_t magnification = 1;  // The route is chosen as for this many times the elements.
  double skewed_fill = tuning::kSkewedFill;
  Routes allowed = kTypedRoutes;  // If none of these suits a plan, nothing is started.

  // For a self-check: that route, however small the plan.
  static Limits only(Route route) {
    Limits limits;
    limits.magnification = 1 << 20, limits.skewed_fill = 0, limits.allowed = routes(route);
    return limits;
  }
};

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
    const auto piece = std::make_unique<Plan>(plan);  // Too large for a deep stack of them.
    piece->slice(widest, start, length);
    for_each_piece(*piece, limit, body);
  }
}

// Whether a block of the scattered route comes back to each sector of transposed input k soon
// enough to find it in L1. So it does if the dimensions before that input's fastest are short.
inline bool l1_can_transpose(const Plan& plan, int k) {
  int64_t bytes = size_of(plan.operand[k].dtype);
  for (int d = 0; d < plan.fastest_dim(k); ++d) bytes *= plan.dim[d].size;
  return bytes <= tuning::kShortRowBytes;
}

class Router : Launcher {
 public:
  Router(Table& table, Limits limits = {}) : table_(table), limits_(limits) {}

  void run(const Plan& plan) {
    if (plan.has_constant() && !table_.takes_numbers) {
      throw std::invalid_argument("add2: this operator takes no numbers");
    }
    typed_ = &table_.family(key_of(plan));
    if (plan.batch) return run_batch(plan);
    for_each_piece(plan, limits_.max_index, [&](const Plan& piece) { run_piece(piece); });
  }

 protected:
  // The route's kernel in that family may still have to be compiled.
  virtual void start_in(Family& family, const Launch& launch) = 0;

  Table& table_;

 private:
  void start(const Launch& launch) final {
    start_in(launch.route == Route::Untyped ? *untyped_ : *typed_, launch);
  }

  bool can_compile() const { return !table_.source.empty(); }

  void run_batch(const Plan& plan) {
    if (typed_->built & routes(Route::Batched) || (can_compile() && !table_.untyped(plan))) {
      return start_batch(plan, int64_t{1} << (ceil_log2(limits_.max_index) - 1), *this);
    }
    const auto call = std::make_unique<Plan>(plan);
    call->batch = nullptr;
    call->rank = 1;
    std::fill_n(call->dim[0].stride, plan.operands, 1);
    for (size_t i = 0; i < plan.batch->numel.size(); ++i) {
      call->numel = call->dim[0].size = plan.batch->numel[i];
      for (int k = 0; k < plan.operands; ++k) {
        call->operand[k].data = plan.batch->data[i * plan.operands + k];
      }
      if (call->numel > 0) run(*call);
    }
  }

  // The compiler is for calls that no built kernel can take, and large ones that none suits.
  void run_piece(const Plan& plan) {
    int64_t size = plan.numel * limits_.magnification;
    if (table_.has_two_sizes) {
      if (size <= tuning::kTinyElements && start_best(plan, size, routes(Route::Scattered))) return;
      size = INT64_MAX;
    }
    const bool makes_do = size <= tuning::kCompiledAbove || !can_compile() || table_.untyped(plan);
    if (makes_do && start_best(plan, size, typed_->built)) return;
    if ((untyped_ = table_.untyped(plan))) return run_untyped(plan, size);
    if (!can_compile()) throw NoKernel("add2: this operator has no kernel for those dtypes");
    // The strided kernel does the work of these three, and of large calls as fast.
    const Routes covered = typed_->built & routes(Route::Strided)
                               ? routes(Route::Flat, Route::Offset, Route::Broadcast)
                               : 0;
    start_best(plan, size, (typed_->built | ~covered) & limits_.allowed);
  }

  void run_untyped(const Plan& plan, int64_t size) {
    Operands operands{plan.operands - plan.outputs, 1};
    for (int k = 0; k < plan.operands; ++k) {
      operands.largest = std::max(operands.largest, size_of(untyped_->key.stored[k]));
    }
    const auto scatter = [&](const Plan& part) {
      start_scattered<kAnyRank>(Route::Untyped, part, operands, *this);
    };
    const bool is_large = size > tuning::kPatchedAbove || plan.bytes() > tuning::kPatchedBytes;
    if (is_large && suits_patches(plan)) return for_each_patched(plan, scatter);
    scatter(plan);
  }

  // False if none of the `allowed` routes can take the plan.
  bool start_best(const Plan& plan, int64_t size, Routes allowed) {
    const auto may = [&](Route route) { return (allowed & routes(route)) != 0; };
    Operands operands = operands_of(plan);
    operands.is_heavy = table_.is_heavy;
    const int width = operands.width();
    if (is_dense(plan)) {
      if (may(Route::Flat) && are_aligned(plan, plan.operands, width)) {
        return start_flat(plan, operands, *this), true;
      }
      if (may(Route::Offset) &&
          are_aligned(plan, plan.outputs, width, head_elements(plan, width))) {
        return start_offset(plan, operands, *this), true;
      }
    }
    if (plan.rank > kUsualRank) {
      if (may(Route::AnyRank)) start_scattered<kAnyRank>(Route::AnyRank, plan, operands, *this);
      return may(Route::AnyRank);
    }
    if (start_transposing(plan, size, operands, may)) return true;
    if (suits_strided(plan, width, size)) {
      const bool broadcasts = may(Route::Broadcast) && has_whole_packs(plan, width);
      const Route route = broadcasts ? Route::Broadcast : Route::Strided;
      if (may(route)) return start_strided(route, plan, operands, *this), true;
    }
    if (may(Route::Gapped) && suits_gapped(plan, width, size)) {
      return start_gapped(plan, operands, *this), true;
    }
    if (may(Route::Scattered)) start_scattered<kUsualRank>(Route::Scattered, plan, operands, *this);
    return may(Route::Scattered);
  }

  // The routes through shared memory.
  template <class May>
  bool start_transposing(const Plan& plan, int64_t size, Operands operands, const May& may) {
    const int64_t least = tuning::kTiledAbove * (operands.largest == 1 ? 2 : 1);
    const int k = size > least ? plan.transposed_input() : 0;
    if (k == 0) return false;
    if (l1_can_transpose(plan, k) && (operands.largest >= 8 || size <= tuning::kShortTiledAbove)) {
      return false;
    }
    const TileDims tile(plan, k);
    const bool has_tiles = tile.shortest_run >= tuning::kMinTileExtent;
    if (may(Route::Tiled) && has_tiles && tile.have_packs(plan, operands.width())) {
      return start_tiled(Route::Tiled, plan, tile, operands, *this);
    }
    const int y = plan.fastest_dim(k);
    for (const NarrowDims dims : {NarrowDims{0, y}, NarrowDims{y, 0}}) {
      if (may(Route::Narrow) && operands.width() > 1 && dims.suit(plan, operands)) {
        return start_narrow(plan, dims, operands, *this);
      }
    }
    if (may(Route::Skewed) && size > tuning::kSkewedAbove && operands.width() >= kSkewedWidth) {
      const SkewedTiles skewed(plan, y, operands);
      if (skewed.suit(limits_.skewed_fill) && skewed.start(*this)) return true;
    }
    return may(Route::TiledElements) && has_tiles &&
           start_tiled(Route::TiledElements, plan, tile, operands, *this);
  }

  Limits limits_;
  Family *typed_ = nullptr, *untyped_ = nullptr;
};

// Finds the routes that a plan would take, and starts nothing.
class DryRun : Router {
 public:
  DryRun(Table& table, const Plan& plan, Limits limits = {}) : Router(table, limits) { run(plan); }

  Routes routes = 0;

 private:
  void start_in(Family&, const Launch& launch) override { routes |= cuda::routes(launch.route); }
};

inline Numbers<kMaxOperands> numbers_of(const Plan& plan) {
  Numbers<kMaxOperands> numbers;
  numbers.operands = 0;
  for (int k = plan.outputs; k < plan.operands; ++k) {
    if (!plan.operand[k].is_constant()) continue;
    numbers.operands |= 1u << k;
    numbers.value[k - plan.outputs] = plan.operand[k].constant;
  }
  return numbers;
}

}  // namespace add2::cuda
