// Turns expert ids into the index lists of an exchange, and tells each peer how many rows to
// expect.
//
// Block p lists the tokens that go to rank p, in token order, and stores their count with the round
// number into p's `announced` word for this rank. The word is its own flag, so it needs no fence.
// Only the last block to start waits for the peers' words: it cannot keep another from running.
//
// Reuse of a word is safe because an exchange follows every routing. A rank finishes that exchange
// only after it has acquired a message from each peer, which the peer sent after reading the word.
#pragma once

#include "workspace.cuh"

namespace two_sided {

constexpr int kRouteThreads = 512;
static_assert(kRouteThreads >= kMaxRanks, "one thread waits for each peer");

struct RouteArgs {
  Workspace workspace;
  const int32_t* expert_ids;  // [tokens, top_k]
  int32_t* send_cumsum;       // [world_size]
  int32_t* send_indices;      // The token of each row sent.
  int32_t* backward_indices;  // Its place in [tokens, returns_per_token].
  int32_t* fan_out;           // [tokens]: how many ranks each goes to.
  int32_t* recv_cumsum;       // [world_size]
  int32_t* recv_indices;      // [recv_rows]: gets 0, 1, 2...
  int32_t tokens;
  int32_t top_k;
  int32_t num_experts;
  int32_t returns_per_token;
  int32_t recv_rows;
  int32_t by_pick;  // A row returns to its first pick of that rank; otherwise in rank order.
};

// Where a token goes, as far as one peer's block cares.
struct Destinations {
  int below_peer = 0;
  int to_peer = 0;
  int first_pick = 0;
};

// The first num_experts % world_size ranks hold one expert more.
__device__ __forceinline__ int owner_of(int expert, int each, int extra) {
  return expert < extra * (each + 1) ? expert / (each + 1) : (expert - extra) / each;
}

__device__ __forceinline__ Destinations destinations_of(const RouteArgs& args, int token,
                                                        int peer) {
  constexpr int kWords = kMaxRanks / 64;
  Destinations found;
  if (token >= args.tokens) return found;
  const int each = args.num_experts / args.workspace.world_size;
  const int extra = args.num_experts % args.workspace.world_size;
  uint64_t below[kWords] = {};
  for (int pick = 0; pick < args.top_k; ++pick) {
    const int expert = args.expert_ids[int64_t{token} * args.top_k + pick];
    if (expert < 0 || expert >= args.num_experts) continue;
    const int owner = owner_of(expert, each, extra);
    if (owner > peer || !args.workspace.is_active(owner)) continue;
    if (owner == peer && !found.to_peer) found.first_pick = pick;
    found.to_peer |= owner == peer;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      below[word] |= uint64_t{owner < peer && owner / 64 == word} << owner % 64;
    }
  }
#pragma unroll
  for (int word = 0; word < kWords; ++word) found.below_peer += __popcll(below[word]);
  return found;
}

struct Prefix {
  int before;  // The sum over lower threads.
  int total;
};

// Every thread of the block must call.
__device__ __forceinline__ Prefix block_prefix(int value) {
  __shared__ int warp_sums[kRouteThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int inclusive = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int lower = __shfl_up_sync(kWholeWarp, inclusive, distance);
    if (lane >= distance) inclusive += lower;
  }
  if (lane == kWarpSize - 1) warp_sums[warp] = inclusive;
  __syncthreads();
  const int sum = lane < kRouteThreads / kWarpSize ? warp_sums[lane] : 0;
  __syncthreads();  // The next call overwrites warp_sums.
  return {inclusive - value + __reduce_add_sync(kWholeWarp, lane < warp ? sum : 0),
          __reduce_add_sync(kWholeWarp, sum)};
}

__device__ __forceinline__ void list_tokens(const RouteArgs& args, int peer, int position) {
  const bool sees_all_ranks = peer == args.workspace.world_size - 1;
  for (int first = 0; first < args.tokens; first += kRouteThreads) {
    const int token = first + threadIdx.x;
    const Destinations found = destinations_of(args, token, peer);
    const Prefix prefix = block_prefix(found.to_peer);
    if (found.to_peer) {
      args.send_indices[position + prefix.before] = token;
      args.backward_indices[position + prefix.before] =
          token * args.returns_per_token + (args.by_pick ? found.first_pick : found.below_peer);
    }
    if (sees_all_ranks && token < args.tokens) {
      args.fan_out[token] = found.below_peer + found.to_peer;
    }
    position += prefix.total;
  }
}

// A peer that is excluded or does not arrive counts as sending nothing.
__device__ __forceinline__ void collect_counts(const RouteArgs& args, uint32_t round) {
  const Workspace& workspace = args.workspace;
  const int source = threadIdx.x;
  int rows = 0;
  if (source < workspace.world_size && workspace.is_active(source) &&
      !workspace.watchdog.has_tripped()) {
    uint64_t word;
    const bool arrived = workspace.wait({source, kDispatch, round}, true, [&] {
      word = ptx::ld_relaxed_sys(&workspace.control(workspace.rank)->announced[source]);
      return word >> 32 == round;
    });
    if (arrived) rows = uint32_t(word);
  }
  const int rows_before = block_prefix(rows).before;
  if (source < workspace.world_size) args.recv_cumsum[source] = rows_before + rows;
}

__global__ void __launch_bounds__(kRouteThreads) route(const __grid_constant__ RouteArgs args) {
  ptx::wait_for_prior_grids();
  ptx::launch_dependent_grids();
  const Workspace& workspace = args.workspace;
  const int peer = blockIdx.x;
  __shared__ Ticket ticket;  // The barriers of block_prefix publish it.
  if (threadIdx.x == 0) {
    ticket = draw_ticket(&workspace.control(workspace.rank)->route_tickets, gridDim.x);
  }

  Destinations own;
  for (int token = threadIdx.x; token < args.tokens; token += kRouteThreads) {
    const Destinations found = destinations_of(args, token, peer);
    own.below_peer += found.below_peer;
    own.to_peer += found.to_peer;
  }
  const int rows = block_prefix(own.to_peer).total;
  const int first_position = block_prefix(own.below_peer).total;
  if (threadIdx.x == 0) {
    args.send_cumsum[peer] = first_position + rows;
    if (workspace.is_active(peer) && !workspace.watchdog.has_tripped()) {
      ptx::st_relaxed_sys(&workspace.control(peer)->announced[workspace.rank],
                          uint64_t{ticket.launch} << 32 | uint32_t(rows));
      workspace.watchdog.tally->count_rows(peer, rows);
    }
    if (peer == 0) workspace.watchdog.tally->count_step(kDispatch, args.tokens);
  }

  list_tokens(args, peer, first_position);
  const int threads = gridDim.x * kRouteThreads;
  for (int row = peer * kRouteThreads + threadIdx.x; row < args.recv_rows; row += threads) {
    args.recv_indices[row] = row;
  }
  if (ticket.number == workspace.world_size - 1) collect_counts(args, ticket.launch);
}

}  // namespace two_sided
