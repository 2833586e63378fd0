// All the gradients of layer_norm or rms_norm, in one pass over the memory.
//
// The input's gradient is made row by row, and the weights' are sums down the columns. So blocks
// walk the rows in the order of those sums, and add up each stretch while the cache still has it.
// On an H100, staging the columns in shared memory gained little, and prefetching rows lost.
#pragma once

#include "add2/device/chains.h"
#include "add2/device/rowwise.h"
#include "add2/functors/norms.h"

namespace add2::cuda {

// A Program for rowwise.h. rms_norm does not centre, and ignores the mean.
template <class T, bool Centres, int Length>
struct InputGradient : Functor<5> {
  enum Operand { kResult, kGrad, kInput, kMean, kInverse, kWeight };
  using Whole = Slot<T, int(Extent::Whole)>;
  using PerRow = Slot<float, int(Extent::PerRow)>;
  using Slots = Types<Whole, Whole, Whole, PerRow, PerRow, Whole>;
  using Orders = Types<Order<ScaledSum, 32, 4, 4>, Order<Sum, 32, 4, 4>>;
  static constexpr int kReductions = 1 + Centres;

  static ADD2_FN float centred(T x, float mean) {
    return Centres ? Difference()(cast<float>(x), mean) : cast<float>(x);
  }

  ADD2_FN auto operator()(const Array<uint64_t, kReductions + 1>& reduced, T grad, T x, float mean,
                          float inverse, T weight) const {
    const auto sum = [&](int i) { return bit_cast<float>(uint32_t(reduced[i])); };
    const float g = cast<float>(grad), w = cast<float>(weight), c = centred(x, mean);
    const float weighted = rounded_product(g, w);
    const float result = NormBackward{{}, Scalar(Length)}(g, c, inverse, w, sum(0), sum(1));
    return Tuple<float, float, float, float, float, uint32_t>{
        result, rounded_product(weighted, c), inverse, weighted, 0, 0};
  }
};

// What rowwise.h asks of its arguments, for contiguous operands. All but the addresses is constant.
struct DenseRows {
  struct Operand {
    struct Map {
      uint32_t stride;

      ADD2_FN uint32_t offset(uint32_t row) const { return row * stride; }
    };

    char* data;
    Map row;
  };

  uint32_t length, all_parts;
  Operand operand[6];
  uint32_t parts = 1;
  Divisor by_parts = {};
  uint32_t* checksums = nullptr;
};

// One thread's columns of one chain. The whole warp must call add_up_to().
template <class T, bool Centres, int Length>
class ColumnSums {
  using Program = InputGradient<T, Centres, Length>;
  static constexpr int kWidth = Crew::kWordBytes / sizeof(T);
  static constexpr int kRun = 32, kTile = 8;  // Steps that are loaded at once; the shortest tile.

 public:
  __device__ __forceinline__ ColumnSums(const DenseRows& rows, const Chains& chains, Crew crew)
      : rows_(rows), chains_(chains), chain_(blockIdx.x / crew.blocks) {
    const uint32_t first = blockIdx.x % crew.blocks * crew.columns;
    const uint32_t end = at_most(first + crew.columns, Length);
    has_columns_ = first + threadIdx.x * kWidth < end;
    column_ = at_most(first + threadIdx.x * kWidth, end - kWidth);
    steps_ = first + threadIdx.x / 32 * 32 * kWidth < end ? chains.steps_of(chain_) : 0;
  }

  __device__ __forceinline__ void add_up_to(uint32_t step) {
    for (; done_ < at_most(step, steps_); done_ += kRun) add_run();
  }

  // `sums` is [weight and bias, chains, columns], of T if they are rounded, or else of floats.
  __device__ __forceinline__ void store(char* sums, bool rounds) const {
    if (!has_columns_) return;
    ADD2_UNROLL
    for (int i = 0; i < kWidth * (1 + Centres); ++i) {
      const float sum = i < kWidth ? of_weight_[i % kWidth].value : of_bias_[i % kWidth].value;
      const uint32_t place = (i / kWidth * chains_.count + chain_) * Length + column_ + i % kWidth;
      rounds ? store_element(sums, place, cast<T>(sum)) : store_element(sums, place, sum);
    }
  }

 private:
  // Past the last row, these two give zeros.
  __device__ __forceinline__ float statistic(int operand, uint32_t row) const {
    return row < rows_.all_parts ? load_element<float>(rows_.operand[operand].data, row) : 0;
  }

  template <bool AllExist>
  __device__ __forceinline__ void load(int operand, Pack (&words)[kRun]) const {
    ADD2_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const uint32_t top = chains_.row_at(chain_, done_ + i / kTile * kTile), below = i % kTile;
      const char* const tile =
          rows_.operand[operand].data + size_t{top * Length + column_} * sizeof(T);
      words[i] = AllExist || top + below < rows_.all_parts
                     ? Packed<T, kWidth>::load(tile, below * Length)
                     : Pack{};
    }
  }

  __device__ __forceinline__ void add_run() {
    const uint32_t own_row = chains_.row_at(chain_, done_ + threadIdx.x % kRun);
    const float own_mean = statistic(Program::kMean, own_row);
    const float own_inverse = statistic(Program::kInverse, own_row);
    Pack grads[kRun], inputs[kRun];
    if (chains_.row_at(chain_, done_ + kRun - 1) < rows_.all_parts) {
      load<true>(Program::kGrad, grads), load<true>(Program::kInput, inputs);
    } else {
      load<false>(Program::kGrad, grads), load<false>(Program::kInput, inputs);
    }
    ADD2_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i % kTile == 0 && done_ + i >= steps_) break;  // One more zero would turn -0 into 0.
      const float mean = __shfl_sync(~0u, own_mean, i), inverse = __shfl_sync(~0u, own_inverse, i);
      ADD2_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const float grad = cast<float>(grads[i].template get<T>(j));
        const float centred = Program::centred(inputs[i].template get<T>(j), mean);
        of_weight_[j].push(rounded_product(grad, centred), {0, inverse});
        of_bias_[j].push(grad, {});
      }
    }
  }

  const DenseRows& rows_;
  const Chains& chains_;
  uint32_t chain_, column_, steps_, done_ = 0;
  bool has_columns_;
  ScaledSum of_weight_[kWidth];
  Sum of_bias_[kWidth];
};

struct NormGradientWords {
  char* operand[6];  // In the order of InputGradient's.
  char* sums;
  int64_t rows, rounds;
  int64_t chains, tile_bits, tiles, crew_blocks, crew_columns;
};

template <class T, bool Centres, int Length, int Width, int Threads, int... Shape>
__global__ void __launch_bounds__(RowShape{Width, Threads}.block_threads(),
                                  Crew::kThreadsPerProcessor /
                                      RowShape{Width, Threads}.block_threads())
    norm_gradients(const __grid_constant__ NormGradientWords words) {
  using Program = InputGradient<T, Centres, Length>;
  using Rows = Rowwise<Program, DenseRows, Width, Threads, Shape...>;
  const Program program{};
  const Chains chains{uint32_t(words.chains), uint32_t(words.tile_bits), uint32_t(words.tiles)};
  const Crew crew{uint32_t(words.crew_blocks), uint32_t(words.crew_columns)};
  DenseRows arguments{Length, uint32_t(words.rows)};
  static_for<0, 6>([&](auto k) {
    const uint32_t stride = k < Program::kMean ? Length : k < Program::kWeight;
    arguments.operand[k] = {words.operand[k], {stride}};
  });
  const uint32_t chain = blockIdx.x / crew.blocks, own = blockIdx.x % crew.blocks * Rows::kRows;
  const uint32_t steps = chains.steps_of(chain), stretch = crew.blocks * Rows::kRows;
  ColumnSums<T, Centres, Length> columns(arguments, chains, crew);
  wait_for_kernel_before();
  for (uint32_t step = 0; step < steps; step += stretch) {
    const auto row_for = [&](uint32_t i) { return chains.row_at(chain, step + own + i); };
    if (step + own < steps) Rows(arguments, program, row_for).run();
    columns.add_up_to(step + stretch);
    __syncthreads();  // Or the warps without columns would run out of the cache's reach.
  }
  columns.store(words.sums, words.rounds);
}

template <class T>
struct PairingWords {
  T *weights, *biases;
  const float* sums;
  int64_t length;
};

// Adds up what few chains have stored. A thread has one column of one of the two gradients.
template <class T>
__global__ void pair_off_chains(PairingWords<T> words) {
  const auto [weights, biases, sums, columns] = words;
  const uint32_t length = columns, thread = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t is_bias = thread / length, column = thread % length;
  wait_for_kernel_before();
  if (is_bias > (biases != nullptr)) return;
  Sum chain[Chains::kFew];
  ADD2_UNROLL
  for (uint32_t i = 0; i < Chains::kFew; ++i)
    chain[i].value = sums[(is_bias * Chains::kFew + i) * length + column];
  (is_bias ? biases : weights)[column] = cast<T>(paired_off(chain).value);
}

}  // namespace add2::cuda
