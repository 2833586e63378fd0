// Enough of CUDA to run a kernel whose threads wait for each other: each is a thread of the host.
#pragma once

#include <barrier>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.

struct Coordinate {
  uint32_t x;
};

inline thread_local Coordinate threadIdx, blockIdx;
inline Coordinate gridDim, blockDim;

struct Warp {
  std::barrier<> barrier{32};
  uint64_t offered[32];
};

inline thread_local Warp* own_warp;
inline std::barrier<>* block_barrier;

inline void __syncwarp() { own_warp->barrier.arrive_and_wait(); }
inline void __syncthreads() { block_barrier->arrive_and_wait(); }

template <class T>
T __shfl_sync(uint32_t, T value, int source, int width = 32) {
  const int lane = threadIdx.x % 32;
  __builtin_memcpy(&own_warp->offered[lane], &value, sizeof value);
  __syncwarp();
  __builtin_memcpy(&value, &own_warp->offered[lane / width * width + source], sizeof value);
  __syncwarp();
  return value;
}

template <class T>
T __shfl_down_sync(uint32_t mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

template <class Kernel>
void run_grid(uint32_t blocks, int threads, const Kernel& kernel) {
  std::barrier<> barrier(threads);
  std::deque<Warp> warps(threads / 32);
  std::vector<std::jthread> running;
  gridDim.x = blocks, blockDim.x = threads, block_barrier = &barrier;
  for (int t = 0; t < threads; ++t) {
    running.emplace_back([&, t] {
      threadIdx.x = t, own_warp = &warps[t / 32];
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) kernel(), __syncthreads();
    });
  }
}
