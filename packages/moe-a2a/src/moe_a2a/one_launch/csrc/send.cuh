// What a rank sends: to each rank a list of its picks there, and each token once.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

struct Route {
  int rank;  // -1 if the pick goes nowhere.
  int expert;
};

__device__ __forceinline__ Route route_of(const Args& args, int slot) {
  const Shape& shape = args.shape;
  if (slot < 0) return {-1};
  const bool is_on_larger = slot < shape.larger_ranks * (shape.share + 1);
  const uint32_t among_equals = is_on_larger ? slot : slot - shape.larger_ranks;
  const int rank = among_equals / (shape.share + is_on_larger);
  return {shared().is_active(rank) ? rank : -1, slot - shape.first_slot_of(rank)};
}

// Lane k gets the token's pick k.
__device__ __forceinline__ Route routes_of(const Args& args, int token) {
  return route_of(args, lane() < args.picks.top_k ? args.picks.slot(token, lane()) : -1);
}

// Calls visit(slot, token, pick) for every pick that names an expert, spread over the block.
template <class Visit>
__device__ __forceinline__ void for_each_pick(const Picks& picks, Visit visit) {
  constexpr int kAtOnce = 8;
  const int stride = kThreads / picks.top_k, pick = threadIdx.x % picks.top_k;
  if (threadIdx.x >= stride * picks.top_k) return;
#pragma unroll 1
  for (int first = threadIdx.x / picks.top_k; first < picks.tokens; first += kAtOnce * stride) {
    int slots[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      slots[i] = picks.slot(min(first + i * stride, picks.tokens - 1), pick);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int token = first + i * stride;
      if (token >= picks.tokens) return;
      if (slots[i] >= 0) visit(slots[i], token, pick);
    }
  }
}

// Copies each rank's list from `sorted` in whole vectors. `ends` says where each slot's part ends.
__device__ __forceinline__ void copy_lists(const Args& args, const uint32_t* sorted, int pitch,
                                           const uint32_t* ends) {
  constexpr int kAtOnce = 4;
  const Shape& shape = args.shape;
  const uint32_t parts = max(kWarps / shape.ranks, 1), stride = parts * kWarpSize;
#pragma unroll 1
  for (uint32_t task = warp(); task < shape.ranks * parts; task += kWarps) {
    const int peer = (args.rank + 1 + task) % shape.ranks;
    if (!shared().is_active(peer) || shape.experts_of(peer) == 0) continue;
    const uint32_t length = ceil_div<uint32_t>(ends[shape.first_slot_of(peer + 1) - 1], 4);
    const uint4* source = reinterpret_cast<const uint4*>(sorted + peer * pitch);
    uint4* list = args.peers.at<uint4>(peer, args.regions.lists) + args.rank * shape.list_pitch / 4;
#pragma unroll 1
    for (uint32_t first = task / shape.ranks * kWarpSize + lane(); first < length;
         first += kAtOnce * stride) {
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
  uint32_t* counts = shared().sorting.counts;
  for (int slot = threadIdx.x; slot < shape.first_slot_of(shape.ranks); slot += kThreads) {
    counts[slot] = 0;
  }
  __syncthreads();
  for_each_pick(args.picks, [&](int slot, int, int) { atomicAdd(&counts[slot], 1); });
  __syncthreads();
#pragma unroll 1
  for (int peer = warp(); peer < shape.ranks; peer += kWarps) {
    if (!shared().is_active(peer)) continue;
    uint32_t* starts =
        args.peers.at<uint32_t>(peer, args.regions.starts) + args.rank * shape.starts_pitch;
    uint32_t* of_peer = counts + shape.first_slot_of(peer);
    uint32_t total = 0;
#pragma unroll 1
    for (int expert = lane(); expert - lane() < shape.starts_pitch; expert += kWarpSize) {
      const bool exists = expert < shape.experts_of(peer);
      const uint32_t start = running_sum(exists ? of_peer[expert] : 0, total);
      if (exists) of_peer[expert] = start;
      if (expert < shape.starts_pitch) starts[expert] = start;
    }
  }
  __syncthreads();
  const int pitch = ceil_div(args.picks.tokens * args.picks.top_k, 4) * 4;
  uint32_t* sorted = shape.ranks * pitch <= Sorting::kEntries
                         ? shared().sorting.lists
                         : args.local<uint32_t>(args.regions.sorted);
  for_each_pick(args.picks, [&](int slot, int token, int pick) {
    const Route route = route_of(args, slot);
    if (route.rank < 0) return;
    sorted[route.rank * pitch + atomicAdd(&counts[slot], 1)] = token * shape.most_picks + pick;
  });
  __syncthreads();
  copy_lists(args, sorted, pitch, counts);
}

// One lane for each rank that a token goes to in this phase.
__device__ __forceinline__ uint32_t lanes_that_send(const Args& args, Route route, Phase phase) {
  const uint32_t to_same_rank = __match_any_sync(kWholeWarp, route.rank);
  const uint32_t early =
      __ballot_sync(kWholeWarp, args.late_senders == 0 || route.expert < args.shape.early_experts);
  const bool is_due = ((to_same_rank & early) != 0) == (phase == kRoutes);
  return __ballot_sync(kWholeWarp, route.rank >= 0 && is_due && lane() == __ffs(to_same_rank) - 1);
}

// A warp sends so many values of a token at a time.
constexpr int kPieceValues = 2048;

__device__ __forceinline__ uint32_t row_pieces(const Args& args) {
  return args.picks.tokens * ceil_div(args.shape.hidden, kPieceValues);
}

// The first `blocks` call this. The shared expert's rows stay on this rank.
template <bool kIsShared>
__device__ __forceinline__ void send_rows(const Args& args, Phase phase, int blocks) {
  using P = std::conditional_t<kIsShared, OfShared, OfRouted>;
  using Rows = typename P::Rows;
  constexpr int kPartValues = kWarpSize / kBlockLanes * kBlock, kParts = kPieceValues / kPartValues;
  const Shape& shape = args.shape;
  const Bank& bank = args.banks[kIsShared];
  const uint32_t pieces = ceil_div(shape.hidden, kPieceValues), tasks = row_pieces(args);
#pragma unroll 1
  for (uint32_t task = warp() * blocks + blockIdx.x; task < tasks; task += kWarps * blocks) {
    const int token = task / pieces, first = task % pieces * kPieceValues;
    const auto column = [&](int part) {  // Where this lane's block begins.
      return first + part * kPartValues + lane() / kBlockLanes * kBlock;
    };
    const __nv_bfloat16* source = args.x + int64_t{token} * shape.hidden;
    uint4 loaded[kParts][Rows::kOctets];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < Rows::kOctets; ++i) {
        const int start = P::kIsFp8 ? min(column(part), shape.hidden - kBlock) + 8 * Rows::octet(i)
                                    : min(column(part) + 8 * Rows::octet(i), shape.hidden - 8);
        loaded[part][i] = ptx::ld_at_once(reinterpret_cast<const uint4*>(source + start));
      }
    }
    if (const uint32_t next = task + kWarps * blocks; next < tasks) {
      const int start =
          min(next % pieces * kPieceValues + lane() * kPieceValues / kWarpSize, shape.hidden - 1);
      ptx::prefetch_line_to_l2(args.x + int64_t{next / pieces} * shape.hidden + start);
    }
    const Route route = kIsShared ? Route{args.rank} : routes_of(args, token);
    uint32_t senders = kIsShared ? 1 : lanes_that_send(args, route, phase);
    if (senders == 0) continue;

    Encoded<Rows::kLines> encoded[kParts];
    float scale = 0;  // Lane i ends with that of the piece's block i.
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (first + part * kPartValues >= shape.hidden) break;
      encoded[part] = Rows::encode(loaded[part], shape.hidden - column(part));
      if constexpr (P::kIsFp8) {
        const float of_block = __shfl_sync(kWholeWarp, encoded[part].scale, lane() * kBlockLanes);
        if (lane() * kBlock / kPartValues == part) scale = of_block;
      }
    }
    const int64_t line =
        (int64_t{kIsShared ? 0 : args.rank} * shape.capacity + token) * bank.row_lines;
    for (; senders != 0; senders &= senders - 1) {
      const int peer = __shfl_sync(kWholeWarp, route.rank, __ffs(senders) - 1);
      char* row = args.peers.at(peer, bank.rows + line * kLineBytes);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (column(part) < shape.hidden)
          store_block(row + column(part) * Rows::kLines, encoded[part]);
      }
      if (P::kIsFp8 && lane() * kBlock < min(kPieceValues, shape.hidden - first)) {
        reinterpret_cast<float*>(row + shape.hidden)[first / kBlock + lane()] = scale;
      }
    }
  }
}

}  // namespace moe_a2a::one_launch
