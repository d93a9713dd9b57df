// Works out the routes that a handle keeps, so that its rows can lie one after another.
//
//   count_picks     Local: from the ids, which ranks each token goes to, and the counts.
//   announce_routes Tells each rank which tokens it gets, and adds up what it is told itself.
//   list_rows       Local: turns the announcements, which are still in the inbox, into the tables
//                   of the handle. The host may size those in between.
//   place_picks     Local, if there is to be a row for each pick: sorts the received ids.
#include <mnnvl/registry.cuh>
#include "meeting.cuh"

namespace moe_a2a {
namespace {

struct Scanned {
  int before;
  int total;
};

// The whole block calls this. It has kMaxThreads threads.
__device__ __forceinline__ Scanned scan_block(int value) {
  __shared__ int of_warps[kWarpSize];
  int through = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (lane() >= distance) through += earlier;
  }
  const int warp = threadIdx.x / kWarpSize;
  __syncthreads();
  if (lane() == kWarpSize - 1) of_warps[warp] = through;
  __syncthreads();
  const int of_warp = of_warps[lane()];
  return {through - value + __reduce_add_sync(kWholeWarp, lane() < warp ? of_warp : 0),
          __reduce_add_sync(kWholeWarp, of_warp)};
}

__global__ void __launch_bounds__(kMaxThreads) count_picks(const __grid_constant__ CountArgs args) {
  extern __shared__ int counts[];
  for (int rank = blockIdx.x; rank < args.ranks; rank += gridDim.x) {
    const int first = args.placement.first(rank), experts = args.placement.count(rank);
    for (int expert = threadIdx.x; expert < experts; expert += kMaxThreads) counts[expert] = 0;
    __syncthreads();
    int tokens = 0;
    for (int token = threadIdx.x; token < args.tokens; token += kMaxThreads) {
      bool goes = false;
#pragma unroll 4
      for (int k = 0; k < args.top_k; ++k) {
        const int expert = args.ids.among(int64_t{token} * args.top_k + k, first, experts);
        if (expert >= 0) atomicAdd(&counts[expert], 1), goes = true;
      }
      args.goes_to[int64_t{token} * args.ranks + rank] = goes;
      tokens += goes;
    }
    tokens = scan_block(tokens).total;
    if (threadIdx.x == 0) args.per_rank[rank] = tokens;
    for (int expert = threadIdx.x; expert < experts; expert += kMaxThreads) {
      args.per_expert[first + expert] = counts[expert];
    }
  }
}

// What one rank tells another, in that source's part of the receiver's inbox.
class Announcement {
 public:
  __device__ Announcement(const RouteArgs& args, int receiver, int source)
      : words_(args.step.peers.at<int32_t>(receiver,
                                           args.step.inbox_offset + source * args.inbox_stride)),
        most_experts_(args.placement.each + 1) {}

  __device__ int32_t& tokens() const { return words_[0]; }
  __device__ int32_t& rows() const { return words_[1]; }
  __device__ int32_t& rows_for(int rank) const { return words_[2 + rank]; }
  __device__ int32_t& picks_of(int expert) const { return words_[2 + kMaxRanks + expert]; }
  // Its rows count from the source's first.
  __device__ Arrivals& arrivals(int group) const {
    return reinterpret_cast<Arrivals*>(words_ + 2 + kMaxRanks)[ceil_div(most_experts_, 2) + group];
  }

 private:
  int32_t* const words_;
  const int most_experts_;
};

__device__ __forceinline__ void announce_to(const RouteArgs& args, int peer, bool agreed) {
  const Step& step = args.step;
  const Announcement told(args, peer, step.rank);
  int rows = 0;
  for (int base = 0; base < step.tokens; base += kMaxThreads) {
    const int token = base + threadIdx.x;
    const int64_t index = int64_t{token} * step.ranks() + peer;
    const bool goes = token < step.tokens && args.goes_to[index];
    const auto [before, total] = scan_block(goes);
    const uint32_t tokens = __ballot_sync(kWholeWarp, goes);
    if (token < step.tokens) {
      args.positions[index] = goes ? rows + before : -1;
      if (agreed && lane() == 0) told.arrivals(token / kWarpSize) = {tokens, rows + before};
    }
    rows += total;
  }
  if (!agreed) return;
  if (threadIdx.x == 0) told.tokens() = step.tokens, told.rows() = rows;
  if (threadIdx.x < step.ranks()) {
    told.rows_for(threadIdx.x) = threadIdx.x == peer ? rows : args.per_rank[threadIdx.x];
  }
  for (int expert = threadIdx.x; expert < args.placement.count(peer); expert += kMaxThreads) {
    told.picks_of(expert) = args.per_expert[args.placement.first(peer) + expert];
  }
}

// After a failure every count is zero.
__device__ __forceinline__ void add_up(const RouteArgs& args, bool arrived) {
  const Step& step = args.step;
  const int sources = arrived ? step.ranks() : 0, experts = args.placement.count(step.rank);
  const auto from = [&](int source) { return Announcement(args, step.rank, source); };
  if (threadIdx.x < step.ranks()) {
    int rows = 0, most = 0;
    for (int source = 0; source < step.ranks(); ++source) {
      if (arrived)
        rows += from(source).rows_for(threadIdx.x), most = max(most, from(source).tokens());
      args.prefix_matrix[source * step.ranks() + threadIdx.x] = rows;
      if (threadIdx.x == step.rank) args.source_ends[source] = rows;
    }
    if (threadIdx.x == step.rank) {
      const uint64_t round = round_with(args, step.rank);
      if (most > args.room_for_tokens || rows > args.room_for_rows) {
        step.watchdog.trip(kMisuse, {step.rank, Handshake<RouteArgs>::kPhase, round});
        most = rows = 0;
      }
      *args.summary = {static_cast<int32_t>(round), most, rows};
      if (args.for_host != nullptr) args.for_host[0] = most, args.for_host[1] = rows;
    }
  }
  int end = 0;
  for (int base = 0; base < experts; base += kMaxThreads) {
    const int expert = base + threadIdx.x;
    int count = 0;
    for (int source = 0; source < sources && expert < experts; ++source) {
      count += from(source).picks_of(expert);
    }
    const int padded = ceil_div(count, args.alignment) * args.alignment;
    const auto [before, total] = scan_block(padded);
    if (expert < experts) {
      args.expert_counts[expert] = count;
      args.expert_ends[expert] = end + before + (args.expands ? count : padded);
      if (args.cumulative_counts != nullptr) args.cumulative_counts[expert] += count;
      if (args.for_host != nullptr) args.for_host[2 + expert] = count;
    }
    end += total;
  }
}

// Block b speaks to ranks b, b + blocks and so on, so one block of each peer speaks to this rank.
__global__ void __launch_bounds__(kMaxThreads)
    announce_routes(const __grid_constant__ RouteArgs args) {
  const Step& step = args.step;
  const Handshake<RouteArgs> handshake(args);
  const bool agreed = __syncthreads_and(!is_control_warp() || meet(args, handshake));
  for (int peer = blockIdx.x; peer < step.ranks(); peer += gridDim.x)
    announce_to(args, peer, agreed);
  __syncthreads();  // The release then covers the whole block's stores.
  bool arrived = agreed;
  if (agreed && is_control_warp()) {
    Publisher<RouteArgs> publisher(args, handshake);
    while (publisher.publish(kAllDone)) continue;
    arrived = handshake.acquire(matching_slot(step)) != kFailed;
  }
  arrived = __syncthreads_and(arrived);
  if (blockIdx.x == step.rank % gridDim.x) add_up(args, arrived);
  count_round(step);
  if (is_first_block() && threadIdx.x == 0) step.watchdog.tally->count_step(kRoute, 0);
}

// A row's origin is its token, its source, and -1 for each pick. Spare rows have -1 throughout.
__global__ void __launch_bounds__(kMaxThreads) list_rows(const __grid_constant__ RouteArgs args) {
  const Step& step = args.step;
  const Summary summary = *args.summary;
  const int thread = blockIdx.x * kMaxThreads + threadIdx.x, threads = gridDim.x * kMaxThreads;
  const int entries = ceil_div(summary.most_tokens, kWarpSize) * step.ranks();
  for (int entry = thread / kWarpSize; entry < entries; entry += threads / kWarpSize) {
    const int group = entry / step.ranks(), source = entry % step.ranks();
    const Announcement told(args, step.rank, source);
    Arrivals arrivals = group * kWarpSize < told.tokens() ? told.arrivals(group) : Arrivals{};
    arrivals.first_row += args.source_ends[source] - told.rows();
    if (lane() == 0) args.arrivals[entry] = arrivals;
    if (!(arrivals.tokens >> lane() & 1)) continue;
    const int64_t row = arrivals.first_row + __popc(arrivals.tokens & ((1u << lane()) - 1));
    int32_t* origin = args.origins + row * args.origin_columns;
    origin[0] = source * args.origin_stride + group * kWarpSize + lane();
    for (int column = 1; column < args.origin_columns; ++column) {
      origin[column] = column == 1 ? source : -1;
    }
  }
  for (int64_t spare = int64_t{summary.rows} * args.origin_columns + thread;
       spare < int64_t{args.room_for_rows} * args.origin_columns; spare += threads) {
    args.origins[spare] = -1;
  }
}

// A block gives the picks of an expert their rows, in order, and notes them among the origins.
__global__ void __launch_bounds__(kMaxThreads) place_picks(const __grid_constant__ RouteArgs args) {
  constexpr int kRun = 8;
  const Step& step = args.step;
  const int picks = args.summary->rows * step.top_k();
  for (int expert = blockIdx.x; expert < args.placement.count(step.rank); expert += gridDim.x) {
    int next = args.expert_ends[expert] - args.expert_counts[expert];
    for (int base = 0; base < picks; base += kRun * kMaxThreads) {
      const int first = base + threadIdx.x * kRun;
      uint32_t found = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        found |= (first + i < picks && args.received_ids[first + i] == expert) << i;
      }
      const auto [before, total] = scan_block(__popc(found));
      for (int slot = next + before; found != 0; found &= found - 1) {
        const int pick = first + __ffs(found) - 1;
        const int64_t row = pick / step.top_k();
        args.origins[row * args.origin_columns + 2 + pick % step.top_k()] = slot++;
      }
      next += total;
    }
  }
}

const Registered registered[] = {
    {"count_picks", count_picks},
    {"announce_routes", announce_routes},
    {"list_rows", list_rows},
    {"place_picks", place_picks},
};

}  // namespace
}  // namespace moe_a2a
