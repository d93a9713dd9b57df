// While a small round's routes travel, memory is idle. So each rank tells its peers at once which
// experts its first picks name, and they begin to read those weights into L2.
//
// These hints are not ordered with anything, and no result depends on them.
#pragma once

#include "routes.cuh"

namespace moe_a2a::one_launch {

// With more picks, the weights' loads would hold up the rows and the lists.
__device__ __forceinline__ bool is_small_round(const Args& args) {
  return args.picks.tokens * args.picks.top_k <= 2 * kWarpSize;
}

// One warp calls this.
__device__ __forceinline__ void send_hints(const Args& args) {
  const uint32_t top_k = args.picks.top_k, token = lane() / top_k;
  const Route route =
      route_of(args, token < args.picks.tokens ? args.picks.slot(token, lane() % top_k) : -1);
  if (route.rank >= 0) {
    ptx::st_relaxed_sys(&args.peers.at<Control>(route.rank, 0)->wanted[route.expert],
                        static_cast<uint32_t>(shared().round));
  }
  __syncwarp();
}

// One warp of each block reads that block's part of each wanted expert, until the block has a tile.
// It asks for a few bytes at each poll, so that no flag has to queue behind many.
__device__ __forceinline__ void warm_weights(const Args& args) {
  constexpr uint32_t kBytesAtOnce = 24 << 10, kMostBytes = 192 << 10;
  const uint32_t experts = args.shape.experts_of(args.rank), round = shared().round;
  const uint32_t part = ceil_div<uint32_t>(args.expert_bytes / kLineBytes, gridDim.x) * kLineBytes;
  const uint32_t start = min(blockIdx.x * part, args.expert_bytes);
  uint32_t taken = 0, left = 0;  // Bit i of `taken` stands for expert 32 i + lane.
  const char* next = nullptr;
  for (uint32_t asked = 0;
       asked < kMostBytes && !uniform(ptx::mbarrier_test(shared().posted, 0));) {
    uint32_t least = ~0u;
#pragma unroll 4
    for (uint32_t expert = lane(); expert < experts; expert += kWarpSize) {
      const bool is_wanted = ptx::ld_relaxed_sys(&args.control().wanted[expert]) == round;
      if (is_wanted && !(taken >> expert / kWarpSize & 1)) least = min(least, expert);
    }
    least = __reduce_min_sync(kWholeWarp, least);
    if (left == 0 && least != ~0u) {
      if (least % kWarpSize == lane()) taken |= 1 << least / kWarpSize;
      next = args.w13 + uint64_t{least} * args.expert_bytes + start;
      left = min(part, args.expert_bytes - start);
    }
    const uint32_t bytes = min(left, kBytesAtOnce);
    if (lane() == 0 && bytes > 0) ptx::bulk_prefetch_to_l2(next, bytes);
    next += bytes, left -= bytes, asked += bytes;
  }
}

}  // namespace moe_a2a::one_launch
