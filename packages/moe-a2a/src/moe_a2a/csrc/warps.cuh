// The roles of a block's warps: warp 0 talks to the peers, and the others move rows.
#pragma once

#include "args.cuh"

namespace moe_a2a {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ bool is_control_warp() { return threadIdx.x < kWarpSize; }
__device__ __forceinline__ bool is_first_block() { return blockIdx.x == 0; }
__device__ __forceinline__ bool is_last_block() { return blockIdx.x == gridDim.x - 1; }

// The tasks of one warp: first, first + stride, and so on.
struct Share {
  int first;
  int stride;
};

__device__ __forceinline__ int worker() { return threadIdx.x / kWarpSize - 1; }
__device__ __forceinline__ int workers() { return blockDim.x / kWarpSize - 1; }

// Neighbouring tasks go to one block, which suits DRAM.
__device__ __forceinline__ Share packed_share() {
  const int block = blockIdx.x, blocks = gridDim.x;
  return {block * workers() + worker(), blocks * workers()};
}

// Neighbouring tasks go to different blocks, so that even a few use many SMs.
__device__ __forceinline__ Share spread_share(int warp = worker()) {
  const int block = blockIdx.x, blocks = gridDim.x;
  return {warp * blocks + block, blocks * workers()};
}

__device__ __forceinline__ Share control_share() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
}

// Every kernel starts here: nothing may be read before it.
template <class Args>
__device__ __forceinline__ void enter_grid(const Args& args) {
#ifdef MOE_A2A_WARM
  uint32_t all = 0;
#pragma unroll
  for (int i = 0; i < sizeof(Args) / 4; i += 16) all ^= reinterpret_cast<const uint32_t*>(&args)[i];
  if (all == 0x12345679 && threadIdx.x == 1025) __nanosleep(1);
  if (all == 0x12345679) __nanosleep(1);
#endif
  ptx::wait_for_prior_grids();
  ptx::launch_dependent_grids();
}

// Calls use(i, load(i)) for each set bit i, ascending, with kDepth loads in flight.
template <int kDepth, class Load, class Use>
__device__ __forceinline__ void load_then_use(uint32_t bits, Load load, Use use) {
  while (bits != 0) {
    decltype(load(0)) items[kDepth] = {};
    uint32_t loaded = bits;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (bits != 0) items[i] = load(__ffs(bits) - 1);
      bits &= bits - 1;
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (loaded != 0) use(__ffs(loaded) - 1, items[i]);
      loaded &= loaded - 1;
    }
  }
}

}  // namespace moe_a2a
