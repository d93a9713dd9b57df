// What keeps single buffers safe when the set of ranks changes. The handshake alone does not: it
// holds two ranks within a phase of each other only while both take part.
//
//   joining  A rank cannot tell whether a peer is still in a round without it. So in the first
//            round after set_active_ranks, and in every round where masks may be passed, it sends
//            nothing but its header until it has each peer's.
//   leaving  A rank that is dropped may still be pulling its last partials. So a fence combine
//            tells the peers when it has pulled, and the first dispatch without a rank does not end
//            before that rank has. The other protocols push, and need nothing.
//
// Nothing here reads or writes the memory of a rank that takes no part.
#pragma once

#include "handshake.cuh"

namespace moe_a2a {

// In place of enter_grid, for every warp of a dispatch.
__device__ __forceinline__ void enter_dispatch(const DispatchArgs& args) {
  // Read while the kernel before still runs, so that a usual round waits for no load. Only a copy
  // from the host sets it, which no kernel overlaps; to miss its clearing costs only time.
  const uint32_t regrouped = ptx::ld_relaxed_gpu(&args.step.control->regrouped);
  enter_grid(args);
  if (!(regrouped || args.may_be_masked) || !args.step.sends) return;
  const Handshake<DispatchArgs> handshake(args);
  const bool speaks = is_first_block() && is_control_warp();
  if (speaks) handshake.send_headers();
  handshake.await_headers(speaks);
}

__device__ __forceinline__ int pulled_offset(const Step& step, int block, int source) {
  return step.flag_offset(kPhases, block, source);
}

// Each worker of a fence combine calls this last.
__device__ __forceinline__ void finish_pulling(const Step& step) {
  if (step.waits) ptx::barrier_arrive<2>((step.workers + 1) * kWarpSize);
}

// And its control warp this. The word publishes no data, so it needs no release: every pulled
// value has gone into a store that was issued before the barrier.
__device__ __forceinline__ void announce_pulled(const Step& step,
                                                const Handshake<CombineArgs>& handshake) {
  if (!step.waits) return;
  ptx::barrier_sync<2>((step.workers + 1) * kWarpSize);
  if (step.relays && !is_last_to_arrive(step)) return;
  const int offset = pulled_offset(step, step.relays ? 0 : blockIdx.x, step.rank);
  handshake.for_each_peer([&](int peer, uint64_t round) {
    ptx::st_relaxed_sys(step.peers.at<uint64_t>(peer, offset), round);
  });
}

// One warp of a dispatch calls this.
__device__ __forceinline__ void await_leavers(const Step& step,
                                              const Handshake<DispatchArgs>& handshake) {
  if (handshake.failed()) return;
  uint8_t* pulling_blocks = step.control->pulling_blocks;
#pragma unroll 1
  for (int base = 0; base < step.ranks(); base += kWarpSize) {
    const bool is_absent = base + lane() < step.ranks() && handshake.round(base + lane()) == 0;
    uint32_t leavers = __ballot_sync(kWholeWarp, is_absent && pulling_blocks[base + lane()] != 0);
    for (; leavers != 0; leavers &= leavers - 1) {
      const int peer = base + __ffs(leavers) - 1;
      const uint64_t round = step.control->finished_rounds[peer];
#pragma unroll 1
      for (int block = lane(); block < pulling_blocks[peer]; block += kWarpSize) {
        const uint64_t* word = step.local<uint64_t>(pulled_offset(step, block, peer));
        step.watchdog.wait({peer, kCombine, round},
                           [&] { return ptx::ld_relaxed_sys(word) == round; });
      }
      __syncwarp();
      if (lane() == 0) pulling_blocks[peer] = 0;
    }
  }
}

}  // namespace moe_a2a
