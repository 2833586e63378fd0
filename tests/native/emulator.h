// Runs GPU kernels on the CPU, thread by thread, and counts the routes that the router took.
#pragma once

#include <map>
#include <string>

#include "add2/cuda/ahead.h"
#include "add2/cuda/router.h"

inline std::map<std::string, int> taken;

namespace add2::cuda {

using EmulatedKernel = void (*)(const Launch&, const void* op, const void* numbers);

template <class Body>
struct EmulatedEntry {
  using Sig = typename Body::Signature;

  static const void* address() { return reinterpret_cast<const void*>(&run); }

  // As in a launch, it is given no more of each argument than its own types hold.
  static void run(const Launch& launch, const void* op, const void* all_numbers) {
    const auto body = read<Body>(launch.arguments);
    const auto numbers = read<typename Arithmetic<Sig>::OwnNumbers>(all_numbers);
    const Arithmetic<Sig> arithmetic{*static_cast<const typename Sig::Op*>(op), numbers};
    if (launch.threads != Body::kThreads) throw std::logic_error("the block has another shape");
    for (uint32_t block = 0; block < launch.blocks; ++block) {
      if constexpr (Body::kUsesSharedMemory) {
        std::vector<char> shared(launch.shared_bytes);
        std::vector<typename Body::State> state(Body::kThreads);
        for (int t = 0; t < Body::kThreads; ++t)
          body.load(arithmetic, block, t, shared.data(), state[t]);
        for (int t = 0; t < Body::kThreads; ++t) body.store(arithmetic, shared.data(), state[t]);
      } else {
        for (int t = 0; t < Body::kThreads; ++t) body.run(arithmetic, block, t);
      }
    }
  }
};

class Emulator : public Router {
 public:
  Emulator(Table& table, const Plan& plan, const void* op, Limits limits)
      : Router(table, limits), plan_(plan), op_(op), numbers_(numbers_of(plan)) {}

 private:
  void start_in(Family& family, const Launch& launch) override {
    ++taken[name_of(launch)];
    const void* kernel = family.kernel[int(launch.route)].built;
    reinterpret_cast<EmulatedKernel>(const_cast<void*>(kernel))(launch, op_, &numbers_);
  }

  std::string name_of(const Launch& launch) const {
    if (launch.route == Route::Strided) {
      const char* names[] = {"aligned", "shifted", "splat", "gather", "number"};
      const auto& strided = *static_cast<const StridedArguments<kMaxOperands>*>(launch.arguments);
      return std::string("strided_") + names[int(strided.operand[plan_.outputs].access)];
    }
    if (launch.route == Route::Narrow) {
      const auto& narrow = *static_cast<const NarrowArguments<kMaxOperands>*>(launch.arguments);
      return narrow.operand[0].interleaved ? "narrow_interleaved" : "narrow_planar";
    }
    if (launch.route == Route::Untyped) {
      // A walk in patches has more turns than the plan has dimensions.
      const auto& walk =
          *static_cast<const ScatteredArguments<kMaxOperands, kAnyRank>*>(launch.arguments);
      return walk.operand[0].map.terms >= plan_.rank ? "patches" : "scattered_any_dtypes";
    }
    if (launch.route == Route::Scattered) {
      const auto& walk =
          *static_cast<const ScatteredArguments<kMaxOperands, kUsualRank>*>(launch.arguments);
      return walk.is_tiny ? "scattered_tiny" : "scattered";
    }
    const char* names[] = {
        "flat",           "offset", "broadcast", "",        "gapped", "tiled_packs",
        "tiled_elements", "skewed", "",          "batched", "",       "scattered_any_rank"};
    return names[int(launch.route)];
  }

  const Plan& plan_;
  const void* op_;
  Numbers<kMaxOperands> numbers_;
};

}  // namespace add2::cuda

template <class Op>
void emulate(const add2::Plan& plan, const Op& op, add2::cuda::Limits limits) {
  using namespace add2::cuda;
  static Table table;
  table.is_heavy = Op::kIsHeavy;
  if (!std::exchange(table.takes_numbers, true))
    BuiltFor<Op>::template add_to<EmulatedEntry, Op>(table);
  Emulator(table, plan, &op, limits).run(plan);
}
