// How ranks tell each other that a phase is over. A whole warp calls each function.
//
// Blocks release to their own GPU, and the last one releases once to all ranks. Ordering is
// transitive, so its flag covers every block's stores.
//
// A flag has the round's label in its high half, and the round's number in its low bits. Every rank
// writes every flag in every round, so that number may wrap.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

// In a routes flag: all the rank's rows have come before it.
constexpr uint32_t kCoversRows = 1u << 31;

// True in the last of `blocks`. It covers what the block did before its last barrier.
__device__ __forceinline__ bool is_last_to_finish(const Args& args, Phase phase, int blocks) {
  bool is_last = false;
  if (lane() == 0) is_last = ptx::arrive_acq_rel_gpu(&args.control().arrivals[phase], blocks - 1);
  return __any_sync(kWholeWarp, is_last);
}

// A rank that has failed says nothing more, so that no peer takes its results for whole.
__device__ __forceinline__ void announce(const Args& args, Phase first, Phase last) {
  const uint64_t flag =
      uint64_t{args.label} << 32 | (last != first) * kCoversRows | shared().round % kCoversRows;
  __syncwarp();
  const bool has_failed = args.watchdog.has_tripped();
  __syncwarp();  // No lane sees a failure that another lane's flag has led to.
  ptx::fence_release_sys();
#pragma unroll 1
  for (int peer = lane(); peer < args.shape.ranks; peer += kWarpSize) {
    if (has_failed || !shared().is_active(peer)) continue;
    Control& theirs = *args.peers.at<Control>(peer, 0);
    for (int phase = first; phase <= last; ++phase) {
      ptx::st_flag_relaxed_sys(&theirs.flags[phase][args.rank], flag);
    }
  }
}

// For a wait on this rank itself. It is late whenever a peer is, and that peer should be named.
__device__ __forceinline__ Watchdog patient_watchdog(const Args& args) {
  Watchdog watchdog = args.watchdog;
  watchdog.timeout_ns += watchdog.timeout_ns / 4;
  watchdog.warn_ns = watchdog.timeout_ns;
  return watchdog;
}

__device__ __forceinline__ bool is_of_round(uint64_t flag, uint64_t round) {
  return (flag ^ round) % kCoversRows == 0;
}

struct Arrival {
  bool is_sound;  // No rank is missing or has another label, and the workspace has not failed.
  bool covers_rows;
};

__device__ __forceinline__ Arrival await_all_ranks(const Args& args, Phase phase) {
  const uint64_t round = shared().round;
  bool arrived = true, covers_rows = true;
  int stranger = -1;
#pragma unroll 1
  for (int peer = lane(); peer < args.shape.ranks; peer += kWarpSize) {
    if (!shared().is_active(peer)) continue;
    uint64_t flag;
    const Watchdog watchdog = peer == args.rank ? patient_watchdog(args) : args.watchdog;
    const auto has_arrived = [&] {
      flag = ptx::ld_flag_relaxed_sys(&args.control().flags[phase][peer]);
      return is_of_round(flag, round);
    };
    const bool counts = blockIdx.x == 0 && peer != args.rank;
    arrived &= watchdog.timed_wait({peer, phase, round}, has_arrived, counts);
    if (flag >> 32 != args.label) stranger = peer;
    covers_rows &= (flag & kCoversRows) != 0;
  }
  ptx::fence_acquire_sys();
  __syncwarp();
  if (!__all_sync(kWholeWarp, arrived)) return {};
  covers_rows = __all_sync(kWholeWarp, covers_rows);
  // Only now, with its own flags on their way, may this rank fall silent.
  if (phase != kRoutes || __all_sync(kWholeWarp, stranger < 0)) return {true, covers_rows};
  if (stranger >= 0) args.watchdog.trip(Fault::kMismatch, {stranger, phase, round});
  __syncwarp();
  return {};
}

// For what this rank's own blocks stored before its routes flag.
__device__ __forceinline__ bool await_own_routes(const Args& args) {
  const uint64_t round = shared().round;
  const bool arrived = patient_watchdog(args).wait({args.rank, kRoutes, round}, [&] {
    return is_of_round(ptx::ld_flag_relaxed_sys(&args.control().flags[kRoutes][args.rank]), round);
  });
  ptx::fence_acquire_sys();
  __syncwarp();
  return __all_sync(kWholeWarp, arrived);
}

}  // namespace moe_a2a::one_launch
