// Reductions down the columns of [batch, rows, columns], in the order of torch's `sum` and of its
// batch norm with the channels last.
//
// torch gives each column a stack of blocks, each of which is Height threads high. Thread t of the
// stack takes every so many rows from row t on, and deals them out to four accumulators. It folds
// those from left to right, and the threads of a block then pair off. A second kernel here adds up
// the blocks of a stack. Each of our threads plays one accumulator, for a pack of columns.
#pragma once

#include "add2/device/terms.h"

namespace add2::cuda {

template <class Source, class Sink>
struct ColumnWords {
  Source source;
  Sink sink;  // With several blocks in a stack, its results are [batch, stack, columns].
  int64_t stack;
};

template <class Program, class Source, class Sink, int Width, int Height, int Lanes>
__global__ void __launch_bounds__(4 * Height * Lanes)
    column_chains(const __grid_constant__ ColumnWords<Source, Sink> words,
                  const __grid_constant__ TermArguments<Program::kInputs> inputs,
                  const __grid_constant__ Program program) {
  using State = typename Source::State;
  using Pack = TermPack<Program, Width, /*Along=*/2>;
  constexpr int kThreads = 4 * Height * Lanes, kColumns = Lanes * Width;
  constexpr int kInFlight = Pack::in_flight(/*registers=*/32);
  const uint32_t rows = inputs.size[1], columns = inputs.size[2], stack = words.stack;
  const uint32_t across = (columns + kColumns - 1) / kColumns, place = blockIdx.x / across;
  const uint32_t lane = threadIdx.x % Lanes, chain = threadIdx.x / Lanes, batch = place / stack;
  const uint32_t first_column = blockIdx.x % across * kColumns;
  const uint32_t column = at_most(first_column + lane * Width, columns - Width);
  const uint32_t step = 4 * Height * stack;
  uint32_t row = chain % Height + Height * (place % stack + chain / Height * stack);
  wait_for_kernel_before();

  State states[Width];
  ADD2_UNROLL
  for (int j = 0; j < Width; ++j) states[j] = words.source.start(column + j);
  const auto take = [&](const Pack& pack) {
    State::push_each(states, [&](int j) { return pack.terms(program, j); });
  };
  const bool ends_early = rows % step != 0 && row >= rows % step;
  for (; row < rows; row += kInFlight * step) {
    Pack packs[kInFlight];
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i == 0 || row + i * step < rows) packs[i].load(inputs, batch, row + i * step, column);
    }
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i == 0 || row + i * step < rows) take(packs[i]);
    }
  }

  // The table has a row for each chain. Its columns are interleaved, to avoid bank conflicts.
  State* const table = shared_states<State, kThreads * Width>();
  ADD2_UNROLL
  for (int j = 0; j < Width; ++j) {
    if (ends_early) states[j].skip();
    table[chain * kColumns + j * Lanes + lane] = states[j];
  }
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < Height * kColumns; i += kThreads) {
    State state = table[i];
    ADD2_UNROLL
    for (int a = 1; a < 4; ++a) state.fold(table[i + a * Height * kColumns]);
    table[i] = state;
  }
  halve_rows(table, Height, kColumns);
  for (uint32_t i = threadIdx.x; i < kColumns && first_column + i < columns; i += kThreads)
    words.sink.store(place * columns + first_column + i, table[i % Width * Lanes + i / Width]);
}

template <class State, class Sink>
struct StackWords {
  const State* partials;
  Sink sink;
  int64_t stack, columns;
};

// Thread y of a column absorbs blocks y, y + Height and so on. The threads then pair off.
template <class Source, class Sink, int Height>
__global__ void __launch_bounds__(kColumnThreads)
    column_stacks(const __grid_constant__ StackWords<typename Source::State, Sink> words) {
  using State = typename Source::State;
  constexpr int kColumns = kColumnThreads / Height, kInFlight = 192 / sizeof(State);
  const uint32_t stack = words.stack, columns = words.columns;
  const uint32_t across = (columns + kColumns - 1) / kColumns, batch = blockIdx.x / across;
  const uint32_t column = blockIdx.x % across * kColumns + threadIdx.x % kColumns;
  const State* const partials =
      words.partials + batch * stack * columns + at_most(column, columns - 1);
  wait_for_kernel_before();

  State state;
  for (uint32_t first = threadIdx.x / kColumns; first < stack; first += kInFlight * Height) {
    State loaded[kInFlight];
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * Height < stack) loaded[i] = partials[(first + i * Height) * columns];
    }
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * Height < stack) state.absorb(loaded[i]);
    }
  }
  State* const table = shared_states<State, kColumnThreads>();
  table[threadIdx.x] = state;
  halve_rows(table, Height, kColumns);
  if (threadIdx.x < kColumns && column < columns)
    words.sink.store(batch * columns + column, table[threadIdx.x]);
}

}  // namespace add2::cuda
