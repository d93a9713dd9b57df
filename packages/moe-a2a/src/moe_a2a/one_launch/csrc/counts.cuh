// What a round adds to the workspace's counters. flags.cuh counts the waits.
#pragma once

#include "routes.cuh"

namespace moe_a2a::one_launch {

// The warps that load rows call this after their last tile, when nothing waits for them.
__device__ __forceinline__ void count_round(const Args& args) {
  constexpr int kRowWarps = kRowThreads / kWarpSize;
  const Shape& shape = args.shape;
  Tally& tally = *args.watchdog.tally;
  const uint32_t warps = gridDim.x * kRowWarps, own = warp() % kRowWarps * gridDim.x + blockIdx.x;
  const uint32_t row_bytes =
      OfRouted::kIsFp8 ? shape.hidden + shape.hidden / kBlock * sizeof(float) : 2 * shape.hidden;
#pragma unroll 1
  for (uint32_t token = own; token < args.picks.tokens; token += warps) {
    const int peer = routes_of(args, token).rank;
    if (lane() == __ffs(__match_any_sync(kWholeWarp, peer)) - 1 && peer >= 0) {
      tally.count_rows(peer, 1), tally.count_bytes(peer, row_bytes);
    }
  }
  if (own != warps - 1) return;
  if (lane() == 0) tally.count_step(0, args.picks.tokens);
#pragma unroll 1
  for (int peer = lane(); peer < shape.ranks; peer += kWarpSize) {
    const uint64_t results = shared().starts[(peer + 1) * shape.starts_pitch - 1];
    if (results > 0) tally.count_bytes(peer, results * 2 * shape.hidden);
  }
}

}  // namespace moe_a2a::one_launch
