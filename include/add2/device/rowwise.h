// The kernel that reduces along rows, with any pointwise work before, between and after.
//
// A row is read once, in packs, and stays in its threads' registers. For each reduction its terms
// go to shared memory, where a few threads add them up in torch's order. So how a row is moved owes
// nothing to that order.
#pragma once

#include "add2/device/index_map.h"
#include "add2/device/orders.h"
#include "add2/device/pack.h"
#include "add2/functor.h"

namespace add2::cuda {

constexpr int kHeldElements = 16;  // Of a row, by each thread.
constexpr int kMostParts = 32, kPartBytes = sizeof(Moments);

template <int N>
struct RowwiseArguments {
  struct Operand {
    char* data;
    IndexMap<kUsualRank - 1> row;
  };

  uint32_t rows, length, rows_per_block, threads_per_row;
  uint32_t pitch;  // Of a row in shared memory.
  Divisor by_threads_per_row;
  bool backwards;
  uint32_t* witnesses;  // Null but in a self-check, which gets a word from the start of each row.
  Operand operand[N];  // Outputs first.
};

// An operand with an element for each column, or with one for the row.
template <class T, bool IsPerRow>
struct Slot {
  using Type = T;
  static constexpr bool kIsPerRow = IsPerRow;
};

#ifdef __CUDACC__
// `Program` lists its Slots and Orders. It is called with the results of the reductions, of which
// those that are still to come are of no account, and one element of each input. It returns its
// outputs, then a term and a scale for each reduction, and last its witness. Each pass keeps what it needs of that.
template <class Program, int Width>
class Rowwise {
  static constexpr int kPacks = kHeldElements / Width;
  static constexpr int kOutputs = Program::kOutputs, kOperands = Program::kOperands;

  template <int K>
  using SlotAt = TypeAt<K, typename Program::Slots>;
  template <int K>
  using Memory = Packed<typename SlotAt<K>::Type, SlotAt<K>::kIsPerRow ? 1 : Width>;

 public:
  using Arguments = RowwiseArguments<kOperands>;

  __device__ __forceinline__ Rowwise(const Arguments& arguments, const Program& program)
      : arguments_(arguments), program_(program) {
    const uint32_t block = arguments.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const uint32_t first_row = block * arguments.rows_per_block;
    const uint32_t place = arguments.by_threads_per_row.quotient(threadIdx.x);
    rows_here_ = at_most(arguments.rows - first_row, arguments.rows_per_block);
    lane_ = threadIdx.x - place * arguments.threads_per_row;
    has_row_ = place < rows_here_;
    place_ = at_most(place, rows_here_ - 1);
    row_ = first_row + place_;
  }

  __device__ __forceinline__ void run() {
    static_for<kOutputs, kOperands>([&](auto k) { load<k.value>(); });
    static_for<0, Program::kReductions>([&](auto phase) { reduce<phase.value>(); });
    if (!has_row_) return;
    static_for<0, kOutputs>([&](auto k) { store<k.value>(); });
    if (arguments_.witnesses && lane_ == 0)
      arguments_.witnesses[row_] = output<kOutputs + 2 * Program::kReductions>(evaluate(0, 0));
  }

 private:
  __device__ __forceinline__ uint32_t column(int pack) const {
    return (lane_ + pack * arguments_.threads_per_row) * Width;
  }

  template <int K = kOutputs, class... Values>
  __device__ __forceinline__ auto evaluate(int pack, int j, Values... values) const {
    if constexpr (K == kOperands) {
      return program_(reduced_, values...);
    } else {
      constexpr bool kIsOne = SlotAt<K>::kIsPerRow;
      const Pack& held = held_[K - kOutputs][kIsOne ? 0 : pack];
      return evaluate<K + 1>(pack, j, values...,
                             held.get<typename SlotAt<K>::Type>(kIsOne ? 0 : j));
    }
  }

  // Packs past the end are moved to the last one, so that loads need no guard.
  template <int K>
  __device__ __forceinline__ void load() {
    const auto& operand = arguments_.operand[K];
    const int32_t start = operand.row.offset(row_);
    ADD2_UNROLL
    for (int p = 0; p < (SlotAt<K>::kIsPerRow ? 1 : kPacks); ++p) {
      const int32_t along =
          SlotAt<K>::kIsPerRow ? 0 : at_most(column(p), arguments_.length - Width);
      held_[K - kOutputs][p] = Memory<K>::load(operand.data, start + along);
    }
  }

  template <int Phase>
  __device__ __forceinline__ void reduce() {
    using Order = TypeAt<Phase, typename Program::Orders>;
    using State = typename Order::State;
    struct alignas(Width >= 4 ? 16 : 4 * Width) Terms {
      float item[Width];
    };
    extern __shared__ __align__(16) float terms[];
    float* const scales = terms + arguments_.rows_per_block * arguments_.pitch;
    State* const parts = reinterpret_cast<State*>(scales + arguments_.rows_per_block);
    float* const own = terms + place_ * arguments_.pitch;

    State ahead;
    ADD2_UNROLL
    for (int p = 0; p < kPacks; ++p) {
      Terms some;
      ADD2_UNROLL
      for (int j = 0; j < Width; ++j) {
        some.item[j] = output<kOutputs + 2 * Phase>(evaluate(p, j));
        if constexpr (State::kIsOrderFree) ahead.push(some.item[j]);
      }
      if (!State::kIsOrderFree && has_row_ && column(p) < arguments_.length)
        *reinterpret_cast<Terms*>(own + column(p)) = some;
    }
    if constexpr (State::kIsOrderFree) {
      if (has_row_) own[lane_] = ahead.value;
    }
    if (has_row_ && lane_ == 0) scales[place_] = output<kOutputs + 2 * Phase + 1>(evaluate(0, 0));
    __syncthreads();

    const uint32_t length = State::kIsOrderFree ? arguments_.threads_per_row : arguments_.length;
    const uint32_t count = Order::parts_in(length), items = rows_here_ * count;
    for (uint32_t first = threadIdx.x / 32 * (32 / kTeam); first < items;
         first += blockDim.x / kTeam) {
      const uint32_t wanted = first + threadIdx.x % 32 / kTeam, item = at_most(wanted, items - 1);
      const uint32_t place = Order::kParts > 1 ? item / count : item;
      const State state = Order::of_part(terms + place * arguments_.pitch, length,
                                         item - place * count, scales[place]);
      if (wanted == item && threadIdx.x % kTeam == 0) parts[item] = state;
    }
    __syncthreads();
    reduced_[Phase] = Order::of_row(parts + place_ * count, count).bits();
  }

  template <int K>
  __device__ __forceinline__ void store() const {
    constexpr bool kIsOne = SlotAt<K>::kIsPerRow;
    const auto& operand = arguments_.operand[K];
    const int32_t start = operand.row.offset(row_);
    ADD2_UNROLL
    for (int p = 0; p < (kIsOne ? 1 : kPacks); ++p) {
      Array<decltype(output<K>(evaluate(0, 0))), kIsOne ? 1 : Width> values;
      ADD2_UNROLL
      for (int j = 0; j < (kIsOne ? 1 : Width); ++j) values[j] = output<K>(evaluate(p, j));
      if (kIsOne ? lane_ == 0 : column(p) < arguments_.length)
        Memory<K>::store(operand.data, start + column(p), Memory<K>::from(values));
    }
  }

  const Arguments& arguments_;
  const Program& program_;
  uint32_t rows_here_, place_, lane_, row_;
  bool has_row_;
  Pack held_[Program::kInputs][kPacks];
  Array<uint64_t, Program::kReductions> reduced_{};
};

template <class Program, int Width, int MostThreads>
__global__ void __launch_bounds__(MostThreads)
    rowwise(const __grid_constant__ RowwiseArguments<Program::kOperands> arguments,
            const __grid_constant__ Program program) {
  Rowwise<Program, Width> block(arguments, program);
  wait_for_kernel_before();
  block.run();
}
#endif

}  // namespace add2::cuda
