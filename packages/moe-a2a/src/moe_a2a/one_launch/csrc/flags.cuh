// How ranks tell each other that a phase is over. A whole warp calls each function.
//
// Blocks release to their own GPU, and the last one releases once to all ranks. Ordering is
// transitive, so its flag covers every block's stores.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

// True in the last of `blocks`. It covers what the block did before its last barrier.
__device__ __forceinline__ bool is_last_to_finish(const Args& args, Phase phase, int blocks) {
  bool is_last = false;
  if (lane() == 0) is_last = ptx::arrive_acq_rel_gpu(&args.control().arrivals[phase], blocks - 1);
  return __any_sync(kWholeWarp, is_last);
}

// A rank that has failed says nothing more, so that no peer takes its results for whole.
__device__ __forceinline__ void announce(const Args& args, Phase first, Phase last) {
  const uint64_t round = shared().round;
  __syncwarp();
  const bool has_failed = args.watchdog.has_tripped();
  ptx::fence_release_sys();
#pragma unroll 1
  for (int peer = lane(); peer < args.shape.ranks; peer += kWarpSize) {
    if (has_failed || !shared().is_active(peer)) continue;
    Control& theirs = *args.peers.at<Control>(peer, 0);
    for (int phase = first; phase <= last; ++phase) {
      ptx::st_flag_relaxed_sys(&theirs.flags[phase][args.rank], round);
    }
  }
}

// For a wait on this rank itself. It is late whenever a peer is, and that peer should be named.
__device__ __forceinline__ Watchdog patient_watchdog(const Args& args) {
  Watchdog watchdog = args.watchdog;
  watchdog.timeout_ns += watchdog.timeout_ns / 4;
  return watchdog;
}

// False if a rank is missing, or the workspace has failed.
__device__ __forceinline__ bool await_all_ranks(const Args& args, Phase phase) {
  const uint64_t round = shared().round;
  bool arrived = true;
#pragma unroll 1
  for (int peer = lane(); peer < args.shape.ranks; peer += kWarpSize) {
    if (!shared().is_active(peer)) continue;
    const uint64_t* flag = &args.control().flags[phase][peer];
    const Watchdog watchdog = peer == args.rank ? patient_watchdog(args) : args.watchdog;
    arrived &= watchdog.wait({peer, phase, round},
                             [&] { return ptx::ld_flag_relaxed_sys(flag) == round; });
  }
  ptx::fence_acquire_sys();
  __syncwarp();
  return __all_sync(kWholeWarp, arrived);
}

}  // namespace moe_a2a::one_launch
