// A token goes once to each rank that has one of its experts.
#pragma once

#include "routes.cuh"

namespace moe_a2a::one_launch {

// One lane for each rank that a token goes to in this phase.
__device__ __forceinline__ uint32_t lanes_that_send(const Args& args, Route route, Phase phase) {
  const uint32_t to_same_rank = __match_any_sync(kWholeWarp, route.rank);
  const uint32_t early =
      __ballot_sync(kWholeWarp, args.late_senders == 0 || route.expert < args.shape.early_experts);
  const bool is_due = ((to_same_rank & early) != 0) == (phase == kRoutes);
  return __ballot_sync(kWholeWarp, route.rank >= 0 && is_due && lane() == __ffs(to_same_rank) - 1);
}

// A warp encodes a part of a token at a time.
constexpr int kPartValues = kWarpSize / kBlockLanes * kBlock, kMostParts = 4;

// A warp's task is a piece of a token: one part if there are warps to spare, or else several, whose
// loads are then in flight together.
struct Pieces {
  uint32_t values;
  uint32_t of_token;

  __device__ explicit Pieces(const Args& args) {
    const uint32_t parts = ceil_div<uint32_t>(args.shape.hidden, kPartValues);
    const bool are_few = args.picks.tokens * parts <= (gridDim.x - 1) * kWarps;
    values = are_few ? kPartValues : kMostParts * kPartValues;
    of_token = are_few ? parts : ceil_div<uint32_t>(parts, kMostParts);
  }
};

__device__ __forceinline__ uint32_t row_pieces(const Args& args) {
  return args.picks.tokens * Pieces(args).of_token;
}

// The first `blocks` call this. The shared expert's rows stay on this rank.
template <bool kIsShared>
__device__ __forceinline__ void send_rows(const Args& args, Phase phase, int blocks) {
  using P = std::conditional_t<kIsShared, OfShared, OfRouted>;
  using Rows = typename P::Rows;
  const Shape& shape = args.shape;
  const Bank& bank = args.banks[kIsShared];
  const auto [values, pieces] = Pieces(args);
  const uint32_t tasks = row_pieces(args);
#pragma unroll 1
  for (uint32_t task = warp() * blocks + blockIdx.x; task < tasks; task += kWarps * blocks) {
    const int token = task / pieces, first = task % pieces * values;
    const int end = min(first + values, shape.hidden);
    const auto column = [&](int part) {  // Where this lane's block begins.
      return first + part * kPartValues + lane() / kBlockLanes * kBlock;
    };
    const __nv_bfloat16* source = args.x + int64_t{token} * shape.hidden;
    uint4 loaded[kMostParts][Rows::kOctets];
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) {
      if (part > 0 && values == kPartValues) break;
#pragma unroll
      for (int i = 0; i < Rows::kOctets; ++i) {
        const int start = P::kIsFp8 ? min(column(part), shape.hidden - kBlock) + 8 * Rows::octet(i)
                                    : min(column(part) + 8 * Rows::octet(i), shape.hidden - 8);
        loaded[part][i] = ptx::ld_at_once(reinterpret_cast<const uint4*>(source + start));
      }
    }
    if (const uint32_t next = task + kWarps * blocks; next < tasks) {
      const int start = min(next % pieces * values + lane() * values / kWarpSize, shape.hidden - 1);
      ptx::prefetch_line_to_l2(args.x + int64_t{next / pieces} * shape.hidden + start);
    }
    const Route route = kIsShared ? Route{args.rank} : routes_of(args, token);
    uint32_t senders = kIsShared ? 1 : lanes_that_send(args, route, phase);
    if (senders == 0) continue;

    Encoded<Rows::kLines> encoded[kMostParts];
    float scale = 0;  // Lane i ends with that of the piece's block i.
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) {
      if (first + part * kPartValues >= end) break;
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
      for (int part = 0; part < kMostParts; ++part) {
        if (column(part) < end) store_block(row + column(part) * Rows::kLines, encoded[part]);
      }
      if (P::kIsFp8 && first + lane() * kBlock < end) {
        reinterpret_cast<float*>(row + shape.hidden)[first / kBlock + lane()] = scale;
      }
    }
  }
}

}  // namespace moe_a2a::one_launch
