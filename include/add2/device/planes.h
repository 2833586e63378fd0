// Reductions over the planes of one channel in [batch, channels, area], in the order of torch's
// batch norm on contiguous tensors and of group_norm's backward pass.
//
// torch gives a channel a block of `Threads`, in lines of `width`. Line y takes samples y, y + the
// number of lines, and so on, and in each of them thread x takes positions x, x + width and so on.
// The lanes of each warp are then merged, and last the warps. Each of our threads plays `Width`
// neighbours among torch's, and so loads a pack where those load single elements.
#pragma once

#include "add2/device/terms.h"

namespace add2::cuda {

template <class Source, class Sink>
struct PlaneWords {
  Source source;
  Sink sink;
  int64_t width;
};

// Merges the 32 lanes of one of torch's warps, of which this thread has `Width`. The distances
// between the lanes that meet rise from 1 to 16 if the State says so, and otherwise fall.
template <class State, int Width>
__device__ __forceinline__ State over_played_lanes(State (&states)[Width]) {
  static_for<0, 5>([&](auto level) {
    constexpr int kLevel = decltype(level)::value;
    constexpr int kDistance = State::kMergesNeighboursFirst ? 1 << kLevel : 16 >> kLevel;
    ADD2_UNROLL
    for (int j = 0; j < Width; ++j) {
      if (State::kMergesNeighboursFirst ? j % (2 * kDistance) != 0 : j >= kDistance) continue;
      if constexpr (kDistance < Width) {
        states[j].absorb(states[(j + kDistance) % Width]);
      } else {
        states[j].absorb(from_lane_above(states[j], kDistance / Width));
      }
    }
  });
  return states[0];
}

template <class Program, class Source, class Sink, int Width, int Threads>
__global__ void __launch_bounds__(Threads / Width)
    plane_chains(const __grid_constant__ PlaneWords<Source, Sink> words,
                 const __grid_constant__ TermArguments<Program::kInputs> inputs,
                 const __grid_constant__ Program program) {
  using State = typename Source::State;
  using Pack = TermPack<Program, Width, /*Along=*/2>;
  constexpr int kInFlight = Pack::in_flight(/*registers=*/32, /*most=*/24);
  const uint32_t batch = inputs.size[0], area = inputs.size[2], width = words.width;
  const uint32_t channel = blockIdx.x, played = threadIdx.x * Width, x = played % width;
  uint32_t sample = x < area ? played / width : batch, position = x;
  const uint32_t lines = Threads / width;
  wait_for_kernel_before();

  State states[Width];
  ADD2_UNROLL
  for (int j = 0; j < Width; ++j) states[j] = words.source.start(channel);
  // Each run of packs is loaded while the one before is added up.
  Pack run[kInFlight] = {};
  int count = 0;
  do {
    Pack next[kInFlight] = {};
    int next_count = 0;
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (sample >= batch) break;
      next[i].load(inputs, sample, channel, position), ++next_count;
      if ((position += width) >= area) position = x, sample += lines;
    }
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i >= count) break;
      State::push_each(states, [&](int j) { return run[i].terms(program, j); });
    }
    ADD2_UNROLL
    for (int i = 0; i < kInFlight; ++i) run[i] = next[i];
    count = next_count;
  } while (count > 0);

  State* const of_warp = shared_states<State, Threads / 32>();
  const State own = over_played_lanes(states);
  if (played % 32 == 0) of_warp[played / 32] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  State warps[1] = {threadIdx.x < Threads / 32 ? of_warp[threadIdx.x] : State{}};
  const State all = over_played_lanes(warps);
  if (threadIdx.x == 0) words.sink.store(channel, all);
}

}  // namespace add2::cuda
