// The kernel that reduces along rows, with any pointwise work before, between and after.
//
// A row is read once, in packs, and stays in its threads' registers. For each reduction its terms
// go to shared memory, where one warp at most adds them up in torch's order. So how a row is moved
// owes nothing to that order.
#pragma once

#include "add2/device/orders.h"
#include "add2/device/pack.h"
#include "add2/device/row_shape.h"
#include "add2/functor.h"

namespace add2::cuda {

template <class T, int Reach>
struct Slot {
  using Type = T;
  static constexpr Extent kExtent = Extent(Reach);
};

// `Program` lists its Slots and Orders. It is called with the results of the reductions, of which
// those that are still to come are of no account, and one element of each input. It returns its
// outputs, then a term and a scale for each reduction, and last its witness. Each pass keeps what
// it needs of that, and the compiler drops the rest.
template <class Program, int Width, int Threads, int Packs, int Sure, int Block>
class Rowwise {
  static constexpr RowShape kShape{Width, Threads, Packs, Sure, Block};
  static constexpr int kLeast = kShape.least(), kMost = clamped(kShape.most(), 0, kLongestRow);
  static constexpr int kRows = kShape.block_rows();
  static constexpr int kLanes = clamped(Threads, 1, 32), kWarps = Threads / kLanes;
  static constexpr int kOutputs = Program::kOutputs, kOperands = Program::kOperands;

  template <int K>
  using SlotAt = TypeAt<K, typename Program::Slots>;
  template <int K>
  static constexpr bool kIsPerRow = SlotAt<K>::kExtent == Extent::PerRow;
  template <int K>
  using Memory = Packed<typename SlotAt<K>::Type, kIsPerRow<K> ? 1 : Width>;

 public:
  using Arguments = RowwiseArguments<kOperands>;
  static constexpr int kThreads = kShape.block_threads();

  __device__ __forceinline__ Rowwise(const Arguments& arguments, const Program& program)
      : arguments_(arguments), program_(program) {
    const uint32_t block = arguments.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const uint32_t wanted = block * kRows + place_, part = at_most(wanted, arguments.all_parts - 1);
    const bool is_cut = Program::kReductions == 0 && arguments.parts > 1;
    has_row_ = wanted == part;
    row_ = is_cut ? arguments.by_parts.quotient(part) : part;
    first_ = lane_ * Width + (is_cut ? (part - row_ * arguments.parts) * kMost : 0);
    static_for<0, kOperands>([&](auto k) {
      const auto& operand = arguments.operand[k];
      constexpr bool kIsShared = SlotAt<k.value>::kExtent == Extent::Shared;
      start_[k] = operand.data + int64_t{kIsShared ? 0 : operand.row.offset(row_)} *
                                     int(sizeof(typename SlotAt<k.value>::Type));
    });
  }

  __device__ __forceinline__ void run() {
    load</*Shared=*/false>();
    static_for<0, Program::kReductions>([&](auto phase) { reduce<phase.value>(); });
    if (!has_row_) return;
    load</*Shared=*/true>();  // They come from the cache, and so need no registers until now.
    static_for<0, kOutputs>([&](auto k) { store<k.value>(); });
    if (arguments_.witnesses && first_ == 0)
      arguments_.witnesses[row_] = output<kOutputs + 2 * Program::kReductions>(evaluate(0, 0));
  }

 private:
  __device__ __forceinline__ bool has(int pack) const {
    return pack < Sure || first_ + pack * Threads * Width < arguments_.length;
  }

  template <int K>
  __device__ __forceinline__ char* address(int pack) const {
    constexpr int kSize = kIsPerRow<K> ? 0 : sizeof(typename SlotAt<K>::Type);
    return start_[K] + first_ * kSize + pack * Threads * Width * kSize;
  }

  template <int K = kOutputs, class... Values>
  __device__ __forceinline__ auto evaluate(int pack, int j, Values... values) const {
    if constexpr (K == kOperands) {
      return program_(reduced_, values...);
    } else {
      const Pack& held = held_[K - kOutputs][kIsPerRow<K> ? 0 : pack];
      return evaluate<K + 1>(pack, j, values...,
                             held.get<typename SlotAt<K>::Type>(kIsPerRow<K> ? 0 : j));
    }
  }

  // A pack past the end is the row's first once more, which changes no maximum.
  template <bool Shared>
  __device__ __forceinline__ void load() {
    static_for<kOutputs, kOperands>([&](auto k) {
      constexpr int K = decltype(k)::value;
      if constexpr (Shared == (SlotAt<K>::kExtent == Extent::Shared)) {
        ADD2_UNROLL
        for (int p = 0; p < (kIsPerRow<K> ? 1 : Packs); ++p)
          held_[K - kOutputs][p] = Memory<K>::load(has(p) ? address<K>(p) : start_[K], 0);
      }
    });
  }

  template <int K>
  __device__ __forceinline__ void store() const {
    constexpr int kCount = kIsPerRow<K> ? 1 : Width;
    ADD2_UNROLL
    for (int p = 0; p < (kIsPerRow<K> ? 1 : Packs); ++p) {
      Array<decltype(output<K>(evaluate(0, 0))), kCount> values;
      ADD2_UNROLL
      for (int j = 0; j < kCount; ++j) values[j] = output<K>(evaluate(p, j));
      if (kIsPerRow<K> ? first_ == 0 : has(p))
        Memory<K>::store(address<K>(p), 0, Memory<K>::from(values));
    }
  }

  template <int Phase>
  __device__ __forceinline__ void reduce() {
    using State = typename TypeAt<Phase, typename Program::Orders>::State;
    __shared__ uint64_t of_warp[kRows][kWarps];
    const uint32_t warp = lane_ / 32;
    if constexpr (State::kIsOrderFree) {
      State state;
      ADD2_UNROLL
      for (int i = 0; i < Packs * Width; ++i) state.push(term<Phase>(i / Width, i % Width));
      state = over_lanes(state, kLanes);
      if constexpr (kWarps > 1) {
        if (lane_ % 32 == 0) of_warp[place_][warp] = state.bits();
        __syncthreads();
        state.value = bit_cast<float>(uint32_t(of_warp[place_][lane_ % kWarps]));
        state = over_lanes(state, kWarps);
      }
      reduced_[Phase] = __shfl_sync(~0u, state.bits(), 0, kLanes);
    } else if constexpr (kWarps == 1) {
      __syncwarp();
      const float* const row = share_terms<Phase>();
      __syncwarp();
      reduced_[Phase] = __shfl_sync(~0u, added_up<Phase>(row), 0, kLanes);
    } else {
      const float* const row = share_terms<Phase>();
      __syncthreads();
      if (warp == blockIdx.x % kWarps) {  // Always the first would keep one scheduler busy.
        const uint64_t bits = added_up<Phase>(row);
        if (lane_ % 32 == 0) of_warp[place_][0] = bits;
      }
      __syncthreads();
      reduced_[Phase] = of_warp[place_][0];
    }
  }

  template <int Phase>
  __device__ __forceinline__ float term(int pack, int j) const {
    return output<kOutputs + 2 * Phase>(evaluate(pack, j));
  }

  __device__ __forceinline__ float* room() const {
    constexpr int kPitch = 32 * ceil_div(spaced(kMost), 32) + (Threads < 32 ? 32 : 0);
    __shared__ Terms<kPitch> rows[kRows];
    return rows[place_].item;
  }

  template <int Phase>
  __device__ __forceinline__ const float* share_terms() const {
    // The rows of one warp start in different banks.
    constexpr int kRead = clamped(TypeAt<Phase, typename Program::Orders>::kVector, 1, 4);
    float* const row = room() + place_ * Threads * kRead % 32;
    ADD2_UNROLL
    for (int p = 0; p < Packs; ++p) {
      Terms<Width> terms;
      ADD2_UNROLL
      for (int j = 0; j < Width; ++j) terms.item[j] = term<Phase>(p, j);
      if (has(p))
        *reinterpret_cast<Terms<Width>*>(row + spaced(first_) + spaced(p * Threads * Width)) =
            terms;
    }
    return row;
  }

  template <int Phase>
  __device__ __forceinline__ uint64_t added_up(const float* row) const {
    const float scale = output<kOutputs + 2 * Phase + 1>(evaluate(0, 0));
    return TypeAt<Phase, typename Program::Orders>::template of_row<kLanes, kLeast, kMost>(
               row, arguments_.length, scale)
        .bits();
  }

  const Arguments& arguments_;
  const Program& program_;
  const uint32_t place_ = kRows > 1 ? threadIdx.x / Threads : 0, lane_ = threadIdx.x % Threads;
  uint32_t row_, first_;
  bool has_row_;
  char* start_[kOperands];
  Pack held_[Program::kInputs][Packs] = {};
  Array<uint64_t, Program::kReductions + 1> reduced_{};
};

template <class Program, int... Shape>
__global__ void __launch_bounds__(Rowwise<Program, Shape...>::kThreads)
    rowwise(const __grid_constant__ RowwiseArguments<Program::kOperands> arguments,
            const __grid_constant__ Program program) {
  Rowwise<Program, Shape...> block(arguments, program);
  wait_for_kernel_before();
  block.run();
}

}  // namespace add2::cuda
