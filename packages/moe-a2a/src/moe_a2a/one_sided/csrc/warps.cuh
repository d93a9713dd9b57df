// The roles of a block's warps. Warp 0, the control warp, talks to the peers, and the workers after
// it move rows. A combine that stages adds one more warp, the gate, which releases them.
#pragma once

#include <mnnvl/copy.cuh>
#include "args.cuh"

namespace moe_a2a {

__device__ __forceinline__ bool is_control_warp() { return threadIdx.x < kWarpSize; }
__device__ __forceinline__ bool is_first_block() { return blockIdx.x == 0; }
__device__ __forceinline__ bool is_last_block() { return blockIdx.x == gridDim.x - 1; }

// The tasks of one warp: first, first + stride, and so on.
struct Share {
  int first;
  int stride;

  __device__ __forceinline__ int operator[](int turn) const { return first + turn * stride; }
};

__device__ __forceinline__ int worker() { return threadIdx.x / kWarpSize - 1; }
__device__ __forceinline__ bool is_gate_warp(const Step& step) { return worker() == step.workers; }

// The control warp and the workers meet.
__device__ __forceinline__ void sync_workers(const Step& step) {
  ptx::sync_warps(step.workers + 1);
}

// One warp of each block calls this once. The last of them sees what the others did before.
__device__ __forceinline__ bool is_last_to_arrive(const Step& step) {
  __syncwarp();
  const bool last =
      lane() == 0 && ptx::arrive_acq_rel_gpu(&step.control->counted_blocks, gridDim.x - 1);
  __syncwarp();
  return __any_sync(kWholeWarp, last);
}

// Neighbouring tasks go to different blocks, so that even a few use many SMs.
__device__ __forceinline__ Share worker_share(const Step& step) {
  const int block = blockIdx.x, blocks = gridDim.x;
  return {worker() * blocks + block, blocks * step.workers};
}

// Of two small jobs, the second runs beside the first if it is shared out from the other end.
__device__ __forceinline__ Share reversed(Share share) {
  return {share.stride - 1 - share.first, share.stride};
}

__device__ __forceinline__ Share control_share() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
}

// No memory may be touched before this. Whatever needs only the arguments is best done first,
// while the kernel before is still running.
template <class Args>
__device__ __forceinline__ void enter_grid(const Args& args, bool triggers_late) {
  ptx::prefetch_kernel_arguments(args);
  ptx::wait_for_prior_grids();
  if (!triggers_late) ptx::launch_dependent_grids();
}

// A next kernel that starts while this one waits for a peer could take the SMs that another
// stream's round needs, and the peer may be waiting for that round.
template <class Args>
__device__ __forceinline__ void enter_grid(const Args& args) {
  enter_grid(args, args.step.triggers_late);
}

// Most tasks of a large group concern tokens that went elsewhere. So each lane asks about one task,
// and run(tasks, bits) gets those that are wanted: tasks[i] for each bit i.
template <class Wanted, class Run>
__device__ __forceinline__ void sift_tasks(Share share, int count, Wanted is_wanted, Run run) {
#pragma unroll 1
  for (int first = share.first; first < count; first += kWarpSize * share.stride) {
    const Share tasks = {first, share.stride};
    run(tasks, __ballot_sync(kWholeWarp, tasks[lane()] < count && is_wanted(tasks[lane()])));
  }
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
