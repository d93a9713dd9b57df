// Moves any number of rows through an inbox of a fixed size, in either direction.
//
// All ranks cut the tokens into the same tasks, each a piece of token t, and a worker talks only to
// the same worker of its peers. In each wave it
//
//   1. gives: stores what it has of its task into a ring,
//   2. passes the wave to the gate warp, which releases what all workers have given (relay.cuh),
//   3. takes the task of `lead` waves ago, once the control warp has acquired that from every peer.
//
// In combine each peer gets other values, which are pushed into that peer's ring. In dispatch all
// get the same, so it is staged once in the giver's ring, and they pull it.
//
// Before it gives wave i, a worker has seen each peer give wave i - lead - 1, and that peer had by
// then taken wave i - 2·lead - 2. So a ring of 2·lead + 2 waves is safe, with no credits. The rows
// are taken while they are still in L2. meeting.cuh keeps the steps apart.
//
// A kernel ends when every peer has released kAllDone. Where peers pull, that comes after the last
// take, and not with the last give. So nobody touches a rank's ring after its step, and it may
// leave.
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

// How many workers' places in the ring come before this worker's in `wave`.
__device__ __forceinline__ int64_t place_in_ring(const Step& step, int wave) {
  return (wave * gridDim.x + blockIdx.x) * step.workers + worker();
}

// A worker's cells in one wave of a ring that is pushed into: one for each source. Each lane sees
// its own vectors.
template <int kSpan>
class Cells {
 public:
  static constexpr bool kIsPulled = false;

  __device__ Cells(const Step& step, int wave) : step_(step) {
    const int64_t before = place_in_ring(step, wave);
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

// A worker's only cell in one wave of a ring that is pulled from. Each lane sees its own vectors.
template <int kSpan>
class Stage {
 public:
  static constexpr bool kIsPulled = true;

  __device__ Stage(const Step& step, int wave) : step_(step) {
    const int64_t before = place_in_ring(step, wave);
    offset_ = step.inbox_offset + before * kSpan * kLineBytes + lane() * kVectorBytes;
  }

  __device__ __forceinline__ char* of(int source) const { return step_.peers.at(source, offset_); }

 private:
  const Step& step_;
  int64_t offset_;
};

// Whether a line should stay in L2 for another reader, or make room for the rings.
enum class InL2 { kStays, kLeaves };

__device__ __forceinline__ uint4 ld_staying(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ void st_leaving(uint4* address, uint4 value) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy)
               : "memory");
}

// A lane's vectors of a task's piece.
template <int kSpan>
class Span {
 public:
  __device__ Span(const StreamArgs& args, int piece)
      : row_bytes_(args.row_bytes), start_(piece * kSpan * kLineBytes + lane() * kVectorBytes) {}

  __device__ __forceinline__ int64_t offset(int row) const {
    return int64_t{row} * row_bytes_ + start_;
  }

  __device__ __forceinline__ Lines<kSpan> load(const char* first, InL2 line = InL2::kLeaves) const {
    Lines<kSpan> lines = {};
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const auto* vector = reinterpret_cast<const uint4*>(first + i * kLineBytes);
      if (start_ + i * kLineBytes >= row_bytes_) continue;
      lines.vectors[i] = line == InL2::kStays ? ld_staying(vector) : ptx::ld_evict_first(vector);
    }
    return lines;
  }

  __device__ __forceinline__ void store(char* first, const Lines<kSpan>& lines,
                                        InL2 line = InL2::kStays) const {
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      auto* vector = reinterpret_cast<uint4*>(first + i * kLineBytes);
      if (start_ + i * kLineBytes >= row_bytes_) continue;
      if (line == InL2::kStays) {
        *vector = lines.vectors[i];
      } else {
        st_leaving(vector, lines.vectors[i]);
      }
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
template <class Direction>
__device__ __forceinline__ bool give_and_take(const StreamArgs& args, Waves& waves) {
  using Ring = typename Direction::Ring;
  const Step& step = args.step;
  const Share share = worker_share(step);
  const int most = args.summary->most_tokens, depth = 2 * args.lead + 2;
  const int count = max(ceil_div(most * step.pieces.value, share.stride), 1);
  Task given(args, most, share.first);
  bool is_well = waves.await(0);
  const auto pass_on = [&](int progress) {
    __syncwarp();
    if (lane() == 0) ptx::st_release_cta(&waves.given[worker()], is_well ? progress : kFailed);
  };
  for (int wave = 0, giving = 0, taking = 0; wave < count + args.lead; ++wave) {
    const int earlier = wave - args.lead;
    Task taken(args, earlier < 0 ? 0 : most, share[max(earlier, 0)]);
    if (wave < count) {
      if (is_well && given.exists) Direction::give(args, given, Ring(step, giving));
      giving = giving + 1 < depth ? giving + 1 : 0;
      pass_on(Ring::kIsPulled || wave + 1 < count ? wave + 1 : kAllDone);
      given = Task(args, most, share[wave + 1]);
    }
    if (earlier < 0) continue;
    is_well = is_well && waves.await(earlier + 1);
    if (is_well && taken.exists) Direction::take(args, taken, Ring(step, taking));
    taking = taking + 1 < depth ? taking + 1 : 0;
  }
  if constexpr (Ring::kIsPulled) pass_on(kAllDone);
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

// `Direction` has kPhase, Ring, give, take, and finish(args, whether all went well), which the
// whole block calls.
template <class Direction>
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
    is_well = give_and_take<Direction>(args, waves);
  }
  Direction::finish(args, __syncthreads_and(is_well));
  count_round(step);
  count_sent(args, Direction::kPhase);
}

}  // namespace moe_a2a
