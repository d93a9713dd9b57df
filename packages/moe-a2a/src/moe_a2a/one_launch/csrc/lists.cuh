// To each rank goes a list of this rank's picks there, sorted by expert.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

template <int kAtOnce, class Visit>
__device__ __forceinline__ void visit_picks(const Picks& picks, Visit visit) {
  const uint32_t top_k = picks.top_k, stride = kThreads / top_k, pick = threadIdx.x % top_k;
  if (threadIdx.x >= stride * top_k) return;
#pragma unroll 1
  for (int first = threadIdx.x / top_k; first < picks.tokens; first += kAtOnce * stride) {
    int slots[kAtOnce];
    picks.look_up(
        pick, [&](int i) -> uint32_t { return min(first + i * stride, picks.tokens - 1); }, slots);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int token = first + i * stride;
      if (token >= picks.tokens) return;
      if (slots[i] >= 0) visit(slots[i], token, pick);
    }
  }
}

// Calls visit(slot, token, pick) for every pick that names an expert, spread over the block. A
// small batch's time is its instructions, and a large one's its waits for memory.
template <class Visit>
__device__ __forceinline__ void for_each_pick(const Picks& picks, Visit visit) {
  constexpr int kFew = 4, kMany = 12;
  const bool are_few = picks.tokens * picks.top_k <= kFew * kThreads;
  are_few ? visit_picks<kFew>(picks, visit) : visit_picks<kMany>(picks, visit);
}

// Copies each rank's list from `sorted` in whole vectors. `ends` says where each slot's part ends.
__device__ __forceinline__ void copy_lists(const Args& args, const uint32_t* sorted, int pitch,
                                           const uint32_t* ends) {
  constexpr int kAtOnce = 4;
  const Shape& shape = args.shape;
  // Several warps share the list of a peer, if there are enough of them.
  static_assert(kWarps % 4 == 0);
  const uint32_t shift = shape.ranks <= kWarps / 4 ? 2 : shape.ranks <= kWarps / 2 ? 1 : 0;
  const uint32_t stride = kWarpSize << shift;
#pragma unroll 1
  for (uint32_t task = warp(); task < shape.ranks << shift; task += kWarps) {
    const uint32_t after = args.rank + 1 + (task >> shift), peer = min(after, after - shape.ranks);
    if (!shared().is_active(peer) || shape.experts_of(peer) == 0) continue;
    const uint32_t length =
        ceil_div<uint32_t>(ends[shape.first_slot_of(peer + 1) - 1] - peer * pitch, 4);
    const uint4* source = reinterpret_cast<const uint4*>(sorted + peer * pitch);
    uint4* list = args.peers.at<uint4>(peer, args.regions.lists) + args.rank * shape.list_pitch / 4;
#pragma unroll 1
    for (uint32_t first = threadIdx.x % stride; first < length; first += kAtOnce * stride) {
      uint4 vectors[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) vectors[i] = source[min(first + i * stride, length - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * stride < length) list[first + i * stride] = vectors[i];
      }
    }
  }
}

// A counting sort by one block. The order within an expert varies, and no result depends on it.
__device__ __forceinline__ void send_lists(const Args& args) {
  const Shape& shape = args.shape;
  const int pitch = ceil_div<uint32_t>(args.picks.tokens * args.picks.top_k, 4) * 4;
  uint32_t* counts = shared().sorting.counts;
  for (int slot = threadIdx.x; slot < shape.first_slot_of(shape.ranks); slot += kThreads) {
    counts[slot] = 0;
  }
  __syncthreads();
  for_each_pick(args.picks, [&](int slot, int, int) { atomicAdd(&counts[slot], 1); });
  __syncthreads();
#pragma unroll 1
  for (int peer = warp(); peer < shape.ranks; peer += kWarps) {
    const bool is_active = shared().is_active(peer);
    uint32_t* starts =
        args.peers.at<uint32_t>(peer, args.regions.starts) + args.rank * shape.starts_pitch;
    uint32_t* of_peer = counts + shape.first_slot_of(peer);
    uint32_t total = 0;
#pragma unroll 1
    for (int expert = lane(); expert - lane() < shape.starts_pitch; expert += kWarpSize) {
      const bool exists = expert < shape.experts_of(peer);
      const uint32_t start = running_sum(exists ? of_peer[expert] : 0, total);
      if (exists) of_peer[expert] = peer * pitch + start;
      if (is_active && expert < shape.starts_pitch) starts[expert] = start;
    }
  }
  __syncthreads();
  uint32_t* sorted = shape.ranks * pitch <= Sorting::kEntries
                         ? shared().sorting.lists
                         : args.local<uint32_t>(args.regions.sorted);
  for_each_pick(args.picks, [&](int slot, int token, int pick) {
    sorted[atomicAdd(&counts[slot], 1)] = token << kPickBits | pick;
  });
  __syncthreads();
  copy_lists(args, sorted, pitch, counts);
}

}  // namespace moe_a2a::one_launch
