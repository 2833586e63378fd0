// The kernel that reduces along rows, with any pointwise work before, between and after.
//
// A row is read once, in packs, and stays in its threads' registers. For each reduction its terms
// go to shared memory, where they are added up in torch's order. So how a row is moved
// owes nothing to that order.
#pragma once

#include "add2/device/orders.h"
#include "add2/device/pack.h"
#include "add2/device/row_shape.h"
#include "add2/functor.h"

namespace add2::cuda {

// `Program` lists its Slots and Orders, and is prepared once by each thread. It is called with the
// results of the reductions, of which those that are still to come are of no account, and one
// element of each input. It returns its outputs, then a term and a scale for each reduction, and
// last its checksum. Each pass keeps what it needs of that, and the compiler drops the rest.
template <class Program, class Arguments, int Width, int Threads, int Packs, int Sure>
class Rowwise {
  static constexpr RowShape kShape{Width, Threads, Packs, Sure};
  static constexpr int kLeast = kShape.least(), kMost = clamped(kShape.most(), 0, kLongestRow);
  static constexpr int kLanes = clamped(Threads, 1, 32), kWarps = Threads / kLanes;
  static constexpr int kOutputs = Program::kOutputs, kOperands = Program::kOperands;

  template <int Phase>
  using OrderOf = TypeAt<Phase, typename Program::Orders>;
  template <int K>
  using SlotAt = TypeAt<K, typename Program::Slots>;
  template <int K>
  static constexpr bool kIsPerRow = SlotAt<K>::kExtent == Extent::PerRow;
  template <int K>
  static constexpr bool kIsIota = SlotAt<K>::kExtent >= Extent::Iota;
  template <int K>
  using Memory = Packed<typename SlotAt<K>::Type, kIsPerRow<K> || kIsIota<K> ? 1 : Width>;

 public:
  static constexpr int kThreads = kShape.block_threads(), kRows = kShape.block_rows();

  // `row_for(i)` is the block's i-th row, which may lie past the end.
  template <class RowFor>
  __device__ __forceinline__ Rowwise(const Arguments& arguments, const Program& program,
                                     const RowFor& row_for)
      : arguments_(arguments), program_(program) {
    const uint32_t wanted = row_for(place_), part = at_most(wanted, arguments.all_parts - 1);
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
    // The program's own loads, as in a gather, could not be moved past a store.
    Pack results[kOutputs][Packs];
    static_for<0, kOutputs>([&](auto k) { compute<k.value>(results[k]); });
    static_for<0, kOutputs>([&](auto k) { store<k.value>(results[k]); });
    if (arguments_.checksums && first_ == 0)
      arguments_.checksums[row_] = output<kOutputs + 2 * Program::kReductions>(evaluate(0, 0));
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
    } else if constexpr (kIsIota<K>) {
      return evaluate<K + 1>(pack, j, values..., iota<K>(pack, j));
    } else {
      const Pack& held = held_[K - kOutputs][kIsPerRow<K> ? 0 : pack];
      return evaluate<K + 1>(pack, j, values...,
                             held.get<typename SlotAt<K>::Type>(kIsPerRow<K> ? 0 : j));
    }
  }

  // The mask tells the compiler that neighbours differ in their last bits alone. It can then share
  // one draw of random numbers among them.
  template <int K>
  __device__ __forceinline__ int32_t iota(int pack, int j) const {
    const uint32_t start = reinterpret_cast<uintptr_t>(start_[K]) / sizeof(int32_t);
    const uint32_t column = has(pack) ? first_ + pack * Threads * Width : 0;
    if constexpr (SlotAt<K>::kExtent == Extent::Iota) return ((start + column) & -Width) | j;
    return start + (column + j) * arguments_.operand[K].step;
  }

  // A pack past the end is the row's first once more, which changes no maximum.
  template <bool Shared>
  __device__ __forceinline__ void load() {
    static_for<kOutputs, kOperands>([&](auto k) {
      constexpr int K = decltype(k)::value;
      if constexpr (!kIsIota<K> && Shared == (SlotAt<K>::kExtent == Extent::Shared)) {
        ADD2_UNROLL
        for (int p = 0; p < (kIsPerRow<K> ? 1 : Packs); ++p)
          held_[K - kOutputs][p] = Memory<K>::load(has(p) ? address<K>(p) : start_[K], 0);
      }
    });
  }

  template <int K>
  __device__ __forceinline__ void compute(Pack (&packs)[Packs]) const {
    constexpr int kCount = kIsPerRow<K> ? 1 : Width;
    ADD2_UNROLL
    for (int p = 0; p < (kIsPerRow<K> ? 1 : Packs); ++p) {
      Array<decltype(output<K>(evaluate(0, 0))), kCount> values;
      ADD2_UNROLL
      for (int j = 0; j < kCount; ++j) values[j] = output<K>(evaluate(p, j));
      packs[p] = Memory<K>::from(values);
    }
  }

  template <int K>
  __device__ __forceinline__ void store(const Pack (&packs)[Packs]) const {
    ADD2_UNROLL
    for (int p = 0; p < (kIsPerRow<K> ? 1 : Packs); ++p) {
      if (kIsPerRow<K> ? first_ == 0 : has(p)) Memory<K>::store(address<K>(p), 0, packs[p]);
    }
  }

  template <int Phase>
  __device__ __forceinline__ void reduce() {
    if constexpr (OrderOf<Phase>::State::kIsOrderFree) {
      reduced_[Phase] = __shfl_sync(~0u, in_any_order<Phase>().bits(), 0, kLanes);
    } else {
      reduced_[Phase] = __shfl_sync(~0u, in_torchs_order<Phase>().bits(), 0, kLanes);
    }
  }

  template <int Phase>
  __device__ __forceinline__ auto in_any_order() const {
    typename OrderOf<Phase>::State state;
    ADD2_UNROLL
    for (int i = 0; i < Packs * Width; ++i) state.push(term<Phase>(i / Width, i % Width));
    state = over_lanes(state, kLanes);
    if constexpr (kWarps > 1) state = over_lanes(gathered<Phase, kWarps, 32>(state, lane_), kWarps);
    return state;
  }

  template <int Phase>
  __device__ __forceinline__ auto in_torchs_order() const {
    using Teams = typename OrderOf<Phase>::template Teams<Threads, kLeast, kMost>;
    const float scale = output<kOutputs + 2 * Phase + 1>(evaluate(0, 0));
    if constexpr (kWarps == 1) {
      __syncwarp();
      const float* const row = share_terms<Phase>();
      __syncwarp();
      return Teams::along_height(Teams::along_width(row, arguments_.length, scale, lane_),
                                 Teams::kSize);
    } else {
      const float* const row = share_terms<Phase>();
      __syncthreads();
      // Where one warp does, always the first would keep one scheduler busy.
      const uint32_t lane = (lane_ + 32 * blockIdx.x) % Threads;
      typename OrderOf<Phase>::State state;
      if (lane < 32 * ceil_div(Teams::kCount * Teams::kSize, 32))
        state = Teams::along_width(row, arguments_.length, scale, lane);
      return Teams::along_height(gathered<Phase, Teams::kCount, Teams::kSize>(state, lane), 1);
    }
  }

  // From the first lane of each of so many teams, to the first lanes of every warp.
  template <int Phase, int Count, int Size, class State>
  __device__ __forceinline__ State gathered(State state, uint32_t lane) const {
    __shared__ Words<State> of_team[kRows][Count];
    if (lane % Size == 0 && lane < Count * Size)
      of_team[place_][lane / Size] = bit_cast<Words<State>>(state);
    __syncthreads();
    return bit_cast<State>(of_team[place_][lane_ % Count]);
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
    constexpr int kRead = clamped(OrderOf<Phase>::kVector, 1, 4);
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
__global__ void __launch_bounds__(RowShape{Shape...}.block_threads())
    rowwise(const __grid_constant__ RowwiseArguments<Program::kOperands> arguments,
            const __grid_constant__ Program program) {
  using Rows = Rowwise<Program, RowwiseArguments<Program::kOperands>, Shape...>;
  const uint32_t block = arguments.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  Program own = program;
  Rows rows(arguments, own, [&](uint32_t i) { return block * Rows::kRows + i; });
  wait_for_kernel_before();
  own.prepare();
  rows.run();
}

}  // namespace add2::cuda
