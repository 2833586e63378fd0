// Sums over the first and last dimension of [outer, rows, length], with the threads that torch
// gives them: those of its `sum`, and those of its softmax's backward pass.
#pragma once

#include "add2/device/terms.h"

namespace add2::cuda {

// Calls take(pack) for the packs at `first`, `first + step` and so on, up to `end`, in order.
template <class Pack, class Load, class Take>
__device__ __forceinline__ void for_each_pack(uint32_t first, uint32_t end, uint32_t step,
                                              const Load& load, const Take& take) {
  constexpr int kInFlight = Pack::in_flight(/*registers=*/16);
  for (; first + (kInFlight - 1) * step < end; first += kInFlight * step) {
    Pack packs[kInFlight];
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) load(packs[i], first + i * step);
    ADD2_UNROLL
    for (const Pack& pack : packs) take(pack);
  }
  for (Pack pack; first < end; first += step) load(pack, first), take(pack);
}

// A block's threads are `width` x `height`. A row has `width` of them, or if `shares_rows` the
// whole of `stack` blocks. With a stack, the sink's results are [rows, stack].
template <class Sink>
struct RowSumWords {
  Sink sink;
  int64_t width, height, shares_rows, stack;
};

// With a Vector of 1, torch deals single terms out to four accumulators. Otherwise there is no
// outer dimension, and each element of a vector has an accumulator of its own.
template <class Program, class Sink, int Vector>
__global__ void __launch_bounds__(kRowSumThreads)
    row_sums(const __grid_constant__ RowSumWords<Sink> words,
             const __grid_constant__ TermArguments<Program::kInputs> inputs,
             const __grid_constant__ Program program) {
  using Single = TermPack<Program, 1, /*Along=*/2>;
  constexpr int kAccumulators = Vector > 1 ? Vector : 4;
  const uint32_t width = words.width, height = words.height, stack = words.stack;
  const uint32_t x = threadIdx.x % width, y = threadIdx.x / width, length = inputs.size[2];
  const uint32_t wanted = words.shares_rows ? blockIdx.x / stack : blockIdx.x * height + y;
  const uint32_t row = at_most(wanted, inputs.size[1] - 1);
  const uint32_t thread = words.shares_rows ? blockIdx.x % stack * blockDim.x + threadIdx.x : x;
  const uint32_t threads = words.shares_rows ? stack * blockDim.x : width;
  wait_for_kernel_before();

  PlainSum::State sums[kAccumulators];
  if constexpr (Vector == 1) {
    const uint32_t count = inputs.size[0] * length;
    for (uint32_t first = thread; first < count; first += 4 * threads) {
      Single terms[4];
      ADD2_UNROLL
      for (int a = 0; a < 4; ++a) {
        const uint32_t i = at_most(first + a * threads, count - 1);
        terms[a].load(inputs, i / length, row, i % length);
      }
      ADD2_UNROLL
      for (int a = 0; a < 4; ++a) {
        if (first + a * threads < count) sums[a].push(terms[a].terms(program, 0));
      }
    }
  } else {
    using Pack = TermPack<Program, Vector, /*Along=*/2>;
    const auto take_single = [&](uint32_t i) {
      Single term;
      term.load(inputs, 0, row, i);
      sums[0].push(term.terms(program, 0));
    };
    // The first threads take the terms before the first aligned vector, and those after the last.
    const uint32_t skew = row * length % Vector, head = (Vector - skew) % Vector;
    const uint32_t tail = length - (length - head) % Vector;
    if (skew > 0 && thread >= skew && thread < Vector) take_single(thread - skew);
    for_each_pack<Pack>(
        head + thread * Vector, tail, threads * Vector,
        [&](Pack& pack, uint32_t i) { pack.load(inputs, 0, row, i); },
        [&](const Pack& pack) {
          ADD2_UNROLL
          for (int j = 0; j < Vector; ++j) sums[j].push(pack.terms(program, j));
        });
    if (tail + thread < length) take_single(tail + thread);
  }
  ADD2_UNROLL
  for (int a = 1; a < kAccumulators; ++a) sums[0].absorb(sums[a]);

  // The threads pair off along the width, and then along the height.
  Sum* const table = shared_states<Sum, kRowSumThreads>();
  table[x * height + y] = sums[0];
  halve_rows(table, width, height);
  if (words.shares_rows) halve_rows(table, height, 1);
  if (words.shares_rows ? threadIdx.x == 0 : x == 0 && wanted == row)
    words.sink.store(words.shares_rows ? blockIdx.x : row, table[y]);
}

template <class Sink>
struct RowStackWords {
  const Sum* partials;
  Sink sink;
  int64_t width, height, stack;
};

// A block for each row. Here the threads pair off along the height first.
template <class Sink>
__global__ void __launch_bounds__(kRowSumThreads)
    row_stacks(const __grid_constant__ RowStackWords<Sink> words) {
  wait_for_kernel_before();
  Sum sum;
  for (uint32_t i = threadIdx.x; i < words.stack; i += blockDim.x)
    sum.absorb(words.partials[blockIdx.x * words.stack + i]);
  Sum* const table = shared_states<Sum, kRowSumThreads>();
  table[threadIdx.x] = sum;
  halve_rows(table, words.height, words.width);
  halve_rows(table, words.width, 1);
  if (threadIdx.x == 0) words.sink.store(blockIdx.x, table[0]);
}

struct GradientSumWords {
  float* sums;
};

// The sum of a row in the backward pass of softmax, with a block for each row. If torch `Stages`
// the row in shared memory, its threads take vectors to the end and then pair off. Otherwise they
// take whole rounds of vectors between single terms, and are added up from left to right.
template <class Program, int Vector, bool Stages>
__global__ void __launch_bounds__(kRowSumThreads)
    gradient_sums(GradientSumWords words,
                  const __grid_constant__ TermArguments<Program::kInputs> inputs,
                  const __grid_constant__ Program program) {
  using Single = TermPack<Program, 1, /*Along=*/2>;
  using Pack = TermPack<Program, Vector, /*Along=*/2>;
  const uint32_t row = blockIdx.x, length = inputs.size[2], thread = threadIdx.x;
  const uint32_t skew = row * length % Vector, round = blockDim.x * Vector;
  const uint32_t head = skew > 0 ? at_most(blockDim.x - skew, length) : 0;
  const uint32_t tail = Stages ? length : length - (length - head) % round;
  wait_for_kernel_before();

  PlainSum::State sum;
  const auto load = [&](auto& pack, uint32_t i) { pack.load(inputs, 0, row, i); };
  const auto take_single = [&](const Single& term) { sum.push(term.terms(program, 0)); };
  if (thread >= skew) for_each_pack<Single>(thread - skew, head, blockDim.x, load, take_single);
  for_each_pack<Pack>(head + thread * Vector, tail, round, load, [&](const Pack& pack) {
    ADD2_UNROLL
    for (int j = 0; j < Vector; ++j) sum.push(pack.terms(program, j));
  });
  for_each_pack<Single>(tail + thread, length, blockDim.x, load, take_single);

  const auto over_warp = [](Sum own) {
    if constexpr (Stages) return over_lanes(own);
    Sum all;
    ADD2_UNROLL
    for (int lane = 0; lane < 32; ++lane) all.absorb({__shfl_sync(~0u, own.value, lane)});
    return all;
  };
  Sum* const of_warp = shared_states<Sum, 32>();
  const Sum own = over_warp(sum);
  if (thread % 32 == 0) of_warp[thread / 32] = own;
  __syncthreads();
  if (thread >= 32) return;
  const Sum all = over_warp(thread < blockDim.x / 32 ? of_warp[thread] : Sum{});
  if (thread == 0) words.sums[row] = all.value;
}

}  // namespace add2::cuda
