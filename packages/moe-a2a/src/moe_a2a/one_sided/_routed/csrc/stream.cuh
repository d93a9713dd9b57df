// Moves any number of rows through an inbox of a fixed size, in either direction.
//
// All ranks cut the tokens into the same tasks, each a piece of token t, and a worker talks only to
// the same worker of its peers. In each wave it
//
//   1. gives: stores what it has of its task into a cell of each peer's ring,
//   2. passes the wave to the gate warp, which releases what all workers have given (relay.cuh),
//   3. takes the task of `lead` waves ago, once the control warp has acquired that from every peer.
//
// Before it gives wave i, a worker has seen each peer give wave i - lead - 1, and that peer had by
// then taken wave i - 2·lead - 2. So a ring of 2·lead + 2 waves is safe, with no credits. The rows
// are taken while they are still in L2. meeting.cuh keeps the steps apart.
#pragma once

#include "meeting.cuh"

namespace moe_a2a {

constexpr int kLineBytes = kWarpSize * kVectorBytes;
constexpr int kLinesInFlight = 8;

// A task's piece is `kSpan` lines. Where a token has few ranks, that keeps as many loads in flight.
template <int kSpan>
struct Lines {
  uint4 vectors[kSpan];
};

// A warp's piece of token t, and what the handle says of it. Lane i looks at rank `base + i`.
// Constructing it only starts the loads.
class Task {
 public:
  __device__ Task(const StreamArgs& args, int most_tokens, int index) {
    const Divided place = args.step.pieces.divide(index);
    token = place.quotient, piece = place.remainder;
    exists = token < most_tokens;
    look_at(args, 0);
  }

  // Calls action(base) for each 32 ranks.
  template <class Action>
  __device__ __forceinline__ void for_all_ranks(const StreamArgs& args, Action action) {
#pragma unroll 1
    for (int base = 0; base < args.step.ranks(); base += kWarpSize) {
      if (base > 0) look_at(args, base);
      action(base);
    }
  }

  // Whether this rank's token t goes to the lane's rank.
  __device__ __forceinline__ bool goes_there() const { return position_ >= 0; }

  // The row of the lane's rank's token t here, or -1.
  __device__ __forceinline__ int row() const {
    const uint32_t bit = 1u << token % kWarpSize;
    return arrivals_.tokens & bit ? arrivals_.first_row + __popc(arrivals_.tokens & (bit - 1)) : -1;
  }

  int token;
  int piece;
  bool exists;

 private:
  __device__ __forceinline__ void look_at(const StreamArgs& args, int base) {
    const int ranks = args.step.ranks(), rank = base + lane();
    position_ = -1, arrivals_ = {};
    if (!exists || rank >= ranks) return;
    arrivals_ = args.arrivals[token / kWarpSize * ranks + rank];
    if (token < args.step.tokens) position_ = args.positions[int64_t{token} * ranks + rank];
  }

  int position_;
  Arrivals arrivals_;
};

// A worker's cells in one wave of the ring: one for each source. Each lane sees its own vectors.
template <int kSpan>
class Cells {
 public:
  __device__ Cells(const Step& step, int wave) : step_(step) {
    const int64_t before = (wave * gridDim.x + blockIdx.x) * step.workers + worker();
    offset_ = step.inbox_offset + before * step.ranks() * kBytes + lane() * kVectorBytes;
  }

  __device__ __forceinline__ char* at(int peer) const {
    return step_.peers.at(peer, offset_ + step_.rank * kBytes);
  }
  __device__ __forceinline__ const char* from(int source) const {
    return step_.local(offset_ + source * kBytes);
  }

 private:
  static constexpr int kBytes = kSpan * kLineBytes;
  const Step& step_;
  int64_t offset_;
};

// A lane's vectors of a task's piece.
template <int kSpan>
class Span {
 public:
  __device__ Span(const StreamArgs& args, int piece)
      : row_bytes_(args.row_bytes), start_(piece * kSpan * kLineBytes + lane() * kVectorBytes) {}

  __device__ __forceinline__ int64_t offset(int row) const {
    return int64_t{row} * row_bytes_ + start_;
  }

  __device__ __forceinline__ Lines<kSpan> load(const char* first) const {
    Lines<kSpan> lines = {};
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const auto* vector = reinterpret_cast<const uint4*>(first + i * kLineBytes);
      if (start_ + i * kLineBytes < row_bytes_) lines.vectors[i] = ptx::ld_evict_first(vector);
    }
    return lines;
  }

  __device__ __forceinline__ void store(char* first, const Lines<kSpan>& lines) const {
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      auto* vector = reinterpret_cast<uint4*>(first + i * kLineBytes);
      if (start_ + i * kLineBytes < row_bytes_) *vector = lines.vectors[i];
    }
  }

 private:
  const int row_bytes_;
  const int start_;
};

// The lane's pick of a received row: its row among the expanded ones, or -1.
__device__ __forceinline__ int slot_of(const StreamArgs& args, int row, int pick) {
  const int slot =
      pick < args.step.top_k() ? args.slots[int64_t{row} * args.slots_stride + pick] : -1;
  return static_cast<uint32_t>(slot) < args.rows ? slot : -1;
}

// How a block's warps tell each other how far they are, in waves.
struct Waves {
  static constexpr int kNotMet = -2;

  int given[kWarpSize];  // By each worker.
  int ready;             // By the matching block of every rank.

  __device__ __forceinline__ bool await(int count) const {
    int seen;
    do {
      seen = ptx::ld_acquire_cta(&ready);
    } while (seen != kFailed && seen < count);
    return __all_sync(kWholeWarp, seen != kFailed);
  }
};

__device__ __forceinline__ void release_waves(const StreamArgs& args, const Waves& waves) {
  const Handshake<StreamArgs> handshake(args);
  Publisher<StreamArgs> publisher(args, handshake);
  int given;
  do {
    given = __reduce_min_sync(kWholeWarp, ptx::ld_acquire_cta(&waves.given[lane()]));
  } while (given != kFailed && publisher.publish(given));
}

__device__ __forceinline__ void acquire_waves(const StreamArgs& args, Waves& waves) {
  const Handshake<StreamArgs> handshake(args);
  int ready = meet(args, handshake) ? 0 : kFailed;
  while (true) {
    __syncwarp();
    if (lane() == 0) ptx::st_release_cta(&waves.ready, ready);
    if (ready == kFailed || ready == kAllDone) return;
    ready = handshake.acquire(matching_slot(args.step), ready + 1);
  }
}

// Returns whether every wave has arrived.
template <class Direction, int kSpan>
__device__ __forceinline__ bool give_and_take(const StreamArgs& args, Waves& waves) {
  const Step& step = args.step;
  const Share share = worker_share(step);
  const int most = args.summary->most_tokens, depth = 2 * args.lead + 2;
  const int count = max(ceil_div(most * step.pieces.value, share.stride), 1);
  Task given(args, most, share.first);
  bool is_well = waves.await(0);
  for (int wave = 0, giving = 0, taking = 0; wave < count + args.lead; ++wave) {
    const int earlier = wave - args.lead;
    Task taken(args, earlier < 0 ? 0 : most, share[max(earlier, 0)]);
    if (wave < count) {
      if (is_well && given.exists) Direction::give(args, given, Cells<kSpan>(step, giving));
      giving = giving + 1 < depth ? giving + 1 : 0;
      const int progress = !is_well ? kFailed : wave + 1 < count ? wave + 1 : kAllDone;
      __syncwarp();
      if (lane() == 0) ptx::st_release_cta(&waves.given[worker()], progress);
      given = Task(args, most, share[wave + 1]);
    }
    if (earlier < 0) continue;
    is_well = is_well && waves.await(earlier + 1);
    if (is_well && taken.exists) Direction::take(args, taken, Cells<kSpan>(step, taking));
    taking = taking + 1 < depth ? taking + 1 : 0;
  }
  return is_well;
}

// Thread i of the first block counts what went to rank i. A step whose rows have no values is a
// part of making the routes.
__device__ __forceinline__ void count_sent(const StreamArgs& args, Phase phase) {
  const Step& step = args.step;
  if (!is_first_block() || args.row_bytes == 0) return;
  Tally& tally = *step.watchdog.tally;
  if (threadIdx.x == 0) tally.count_step(phase, phase == kDispatch ? step.tokens : 0);
#pragma unroll 1
  for (int peer = threadIdx.x; peer < step.ranks(); peer += blockDim.x) {
    const int source = phase == kDispatch ? step.rank : peer;
    const int32_t* end = args.prefix_matrix + source * step.ranks() + (peer + step.rank - source);
    const uint32_t rows = *end - (source == 0 ? 0 : end[-step.ranks()]);
    if (phase == kDispatch) tally.count_rows(peer, rows);
    tally.count_bytes(peer, uint64_t{rows} * args.token_bytes);
  }
}

// `Direction` has kPhase, give, take, and finish(args, whether all went well), which the whole
// block calls.
template <class Direction, int kSpan>
__device__ __forceinline__ void stream(const StreamArgs& args) {
  __shared__ Waves waves;
  const Step& step = args.step;
  if (is_control_warp()) {
    waves.given[lane()] = lane() < step.workers ? 0 : kAllDone;
    if (lane() == 0) waves.ready = Waves::kNotMet;
  }
  __syncthreads();
  bool is_well = true;
  if (is_control_warp()) {
    acquire_waves(args, waves);
  } else if (is_gate_warp(step)) {
    release_waves(args, waves);
  } else {
    is_well = give_and_take<Direction, kSpan>(args, waves);
  }
  Direction::finish(args, __syncthreads_and(is_well));
  count_round(step);
  count_sent(args, Direction::kPhase);
}

}  // namespace moe_a2a
