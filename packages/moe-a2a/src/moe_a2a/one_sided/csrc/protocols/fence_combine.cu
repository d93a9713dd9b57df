// Combine, fence protocol. Three link crossings: a header or a flag, then a remote load.
//
//   1. A rank whose experts' rows lie in its combine region says so in its header, and that is all.
//      Earlier kernels wrote them, so this rests on the assumption in handshake.cuh.
//   2. Any other rank stages them there, and each block releases its progress (relay.cuh).
//   3. The tokens' owners pull the rows and sum them.
//
// A block stages exactly the pieces that its matching blocks pull. It works in waves of one task
// a worker, so that a wave is pulled while it is still in L2 and the next is being staged.
// The region is free again once the next dispatch has acquired the peers' headers, or has heard
// from a peer that has left (see regrouping.cuh). No grid ends before every peer has staged
// everything, so the rows may come from the receive region if a rank then stages its own rows too.
//
// Where a token has at most two partials, a task spans four pieces to keep as many loads in flight.
#include <mnnvl/registry.cuh>
#include "../late_weights.cuh"
#include "../regrouping.cuh"
#include "../relay.cuh"
#include "../sums.cuh"

namespace moe_a2a {
namespace {

constexpr int kPicksInFlight = 4;
constexpr int kWavesAhead = 2;  // Enough to hide a release; more would not stay in L2.
[[maybe_unused]] constexpr int kWideSpan = 4;

// What a kernel can stage. The usual grouped step has its own, because the code for weights that
// come late slows it even when that does not run. So does the code that skips absent sources.
enum Sources { kAnySource, kWeighedPicks, kPresentPicks };

// For lane i, the presence bits of source `base + i` for the group that holds `token`.
__device__ __forceinline__ uint32_t presence_word(const Step& step, int base, int token) {
  const bool exists = base + lane() < step.ranks() && token < step.rows.value;
  return exists ? *step.present(base + lane(), static_cast<uint32_t>(token) / kGroupTokens) : 0;
}

template <class Bits>
__device__ __forceinline__ bool is_present(uint32_t word, const Piece<Bits>& piece) {
  return word >> static_cast<uint32_t>(piece.token) % kGroupTokens & 1;
}

// On few SMs a worker's time is its wait for memory, so it asks for the next rows early: those of
// the 32 sources in `first_word`. Where memory bandwidth is the limit, this only crowds L2.
template <int kSpan, class Bits>
__device__ __forceinline__ void prefetch_rows(const CombineArgs& args, const Piece<Bits>& piece,
                                              uint32_t first_word) {
  if (!is_present(first_word, piece)) return;
  const char* source = args.source + piece.offset(args, lane());
#pragma unroll
  for (int start = 0; start < kSpan * piece.kBytes; start += ptx::kCacheLineBytes) {
    if (piece.start + start < args.row_bytes()) ptx::prefetch_line_to_l2(source + start);
  }
}

// `first_word` is presence_word(step, 0, piece.token), loaded ahead.
template <class Wire, int kSpan>
__device__ __forceinline__ void stage_rows(const CombineArgs& args,
                                           const Piece<typename Wire::Bits>& piece,
                                           uint32_t first_word) {
  const Step& step = args.step;
  for (int base = 0; base < step.ranks(); base += kWarpSize) {
    const uint32_t word = base == 0 ? first_word : presence_word(step, base, piece.token);
    const bool wanted =
        is_present(word, piece) && (base + lane() != step.rank || args.stages_own_rows);
    const uint32_t source_stride = step.rows.value;
    const int64_t first = piece.offset(args, base);
    const auto offset = [&](uint32_t bit) {
      return first + uint64_t{bit * source_stride} * static_cast<uint32_t>(args.row_bytes());
    };
    struct Span {
      typename Wire::Bits pieces[kSpan];
    };
    load_then_use<kRowsInFlight / kSpan>(
        __ballot_sync(kWholeWarp, wanted),
        [&](int bit) {
          Span span = {};
          piece.template for_span<kSpan>(args, [&](int index, const auto& part) {
            span.pieces[index] = part.load(args.source + offset(bit) + index * part.kBytes);
          });
          return span;
        },
        [&](int bit, const Span& span) {
          char* target = step.local(args.region_offset) + offset(bit);
          piece.template for_span<kSpan>(args, [&](int index, const auto& part) {
            Wire::store(args, part, target + index * part.kBytes, span.pieces[index]);
          });
        });
  }
}

// The sources whose token of this number came here. The loads do not wait for one another.
template <class Bits>
__device__ __forceinline__ PeerBits present_sources(const Step& step, const Piece<Bits>& piece,
                                                    uint32_t first_word) {
  uint32_t words[kMaxRanks / kWarpSize] = {first_word};
  if (step.ranks() <= kWarpSize) return is_present(first_word, piece);
#pragma unroll
  for (int i = 1; i < kMaxRanks / kWarpSize; ++i) {
    words[i] = presence_word(step, i * kWarpSize, piece.token);
  }
  PeerBits sources = 0;
#pragma unroll
  for (int i = 0; i < kMaxRanks / kWarpSize; ++i) sources |= is_present(words[i], piece) << i;
  return sources;
}

// Removes the lowest `count` of `sources`. A lane gets the one at its `index`, or kMaxRanks.
__device__ __forceinline__ int take_lowest(PeerBits& sources, int count, int index) {
  int taken = kMaxRanks;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int own = sources != 0 ? lane() + (__ffs(sources) - 1) * kWarpSize : kMaxRanks;
    const int lowest = __reduce_min_sync(kWholeWarp, own);
    if (lowest == kMaxRanks) break;
    if (lowest == own) sources &= sources - 1;
    if (i == index) taken = lowest;
  }
  return taken;
}

// Stages, for each source, the weighted sum of its token's picks among the grouped rows. A turn
// loads the picks of as many sources as fit the warp. kPresentPicks skips the sources whose token
// went elsewhere, so that the turns do not grow with the ranks.
template <class Wire, Sources kSources>
__device__ __forceinline__ void stage_weighted_sums(const CombineArgs& args,
                                                    const Piece<typename Wire::Bits>& piece,
                                                    uint32_t first_word) {
  const Step& step = args.step;
  typename Wire::Values sum = {};
  int summed_source = -1;
  const auto begin_source = [&](int source) {
    if (summed_source >= 0) {
      char* target = step.local(args.region_offset + piece.offset(args, summed_source));
      Wire::store(args, piece, target, Wire::pack(sum));
    }
    summed_source = source;
#pragma unroll
    for (float& value : sum) value = 0.0f;
  };
  constexpr bool kSkips = kSources == kPresentPicks;
  PeerBits left = kSkips ? present_sources(step, piece, first_word) : 0;
  for (int base = 0;
       kSkips ? __any_sync(kWholeWarp, left != 0) : base < step.ranks() * step.top_k();
       base += kWarpSize) {
    Divided place = args.picks_per_row.divide(kSkips ? lane() : base + lane());
    if constexpr (kSkips) {
      const int fitting = args.picks_per_row.divide(kWarpSize).quotient;
      place.quotient = take_lowest(left, fitting, place.quotient);
    }
    Pick pick = {-1};
    if (place.quotient < step.ranks()) {
      pick = args.picks[step.row(place.quotient, piece.token) * step.top_k() + place.remainder];
      if (kSources == kAnySource && args.weights_offset != 0) {
        LateWeight weight(args, place.quotient, piece.token, place.remainder);
        if (pick.slot >= 0) pick.weight *= weight.await(step);
      }
    }
    load_then_use<kPicksInFlight>(
        __ballot_sync(kWholeWarp, pick.slot >= 0),
        [&](int holder) {
          const int64_t slot = __shfl_sync(kWholeWarp, pick.slot, holder);
          return piece.load(args.source + slot * args.row_bytes() + piece.start);
        },
        [&](int holder, auto bits) {
          const int source = __shfl_sync(kWholeWarp, place.quotient, holder);
          const float weight = __shfl_sync(kWholeWarp, pick.weight, holder);
          if (source != summed_source) begin_source(source);
          typename Wire::Values values;
          Wire::unpack(bits, values);
#pragma unroll
          for (int i = 0; i < Wire::kValues; ++i) {
            sum[i] = __fadd_rn(sum[i], __fmul_rn(weight, values[i]));
          }
        });
  }
  begin_source(-1);
}

// A task among this rank's tokens, with everything worked out that needs no peer.
template <class Wire, int kSpan>
struct Pull {
  Piece<typename Wire::Bits> piece;
  Partials partials;

  __device__ Pull(const CombineArgs& args, int task, int target, bool staged)
      : piece(args, task, kSpan), partials(target, address(args, target, staged)) {}

  __device__ __forceinline__ void run(const CombineArgs& args, bool failed) const {
    if constexpr (kSpan > 1) return run_span(args, failed);
    typename Wire::Values sum = {};
    if (!failed) sum_partials<Wire>(args, piece, partials, sum);
    store_sum<Wire>(args, piece, sum, failed);
  }

  // A packet beyond the count is +0, which changes no sum.
  __device__ __forceinline__ void run_span(const CombineArgs& args, bool failed) const {
    constexpr int kMostPartials = kRowsInFlight / kSpan;
    typename Wire::Packet packets[kSpan][kMostPartials] = {};
#pragma unroll
    for (int i = 0; i < kMostPartials; ++i) {
      const char* row = partials[i];
      if (failed || i >= partials.count()) break;
      piece.template for_span<kSpan>(args, [&](int index, const auto& part) {
        packets[index][i] = Wire::load(args, part, row + index * part.kBytes);
      });
    }
    piece.template for_span<kSpan>(args, [&](int index, const auto& part) {
      typename Wire::Values sum = {};
#pragma unroll
      for (const auto& packet : packets[index]) add<Wire>(packet, sum);
      store_sum<Wire>(args, part, sum, failed);
    });
  }

  __device__ __forceinline__ const char* address(const CombineArgs& args, int target,
                                                 bool staged) const {
    const Step& step = args.step;
    const bool unstaged = staged && target == step.rank && !args.stages_own_rows;
    return (unstaged ? args.source : step.peers.at(target, args.region_offset)) +
           piece.offset(args, step.rank);
  }
};

// A worker's tasks among this rank's tokens. It loads their targets one task ahead.
class PullQueue {
 public:
  __device__ explicit PullQueue(const Step& step) : step_(step) {
    move_to(worker_share(step).first);
  }

  __device__ __forceinline__ bool has_more() const {
    return step_.waits && task_ < step_.tokens * step_.pieces.value;
  }

  template <class Wire, int kSpan>
  __device__ __forceinline__ Pull<Wire, kSpan> pop(const CombineArgs& args, bool staged) {
    const Pull<Wire, kSpan> pull(args, task_, target_, staged);
    move_to(task_ + worker_share(step_).stride);
    return pull;
  }

 private:
  __device__ __forceinline__ void move_to(int task) {
    task_ = task;
    target_ = target_of(step_, step_.pieces.divide(task).quotient);
  }

  const Step& step_;
  int task_;
  int target_;
};

// Waits until every row can be pulled. This kernel may share the rows out differently from a peer
// that stages, so for such a peer the matching block is not enough.
__device__ __forceinline__ bool await_all_rows(const Step& step,
                                               const CombineHandshake& handshake) {
  const auto [agreed, staging] = handshake.await_headers();
  if (!agreed || !__any_sync(kWholeWarp, staging != 0)) return agreed;
  return step.relays ? handshake.acquire(kGridSlot, kAllDone, staging) != kFailed
                     : handshake.acquire_every_block(staging);
}

// The rows lie in the region already, so there is one wave.
template <class T, int kSpan = 1>
__global__ void __maxnreg__(72) fence_combine_in_place(const __grid_constant__ CombineArgs args) {
  using Wire = ExactWire<T, true, Eviction::kNormal>;
  __shared__ bool arrived;
  enter_grid(args);
  const Step& step = args.step;
  if (is_control_warp()) {
    const uint32_t returns = first_returns(step);
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) handshake.open(kFence);
    const bool all_arrived = step.waits && await_all_rows(step, handshake);
    if (lane() == 0) arrived = all_arrived;
    sync_workers(step);
    count_returns(args, returns);
    return announce_pulled(step, handshake);
  }
  PullQueue queue(step);
  for (bool first = true;; first = false) {
    const bool has_pull = queue.has_more();
    const auto pull = queue.pop<Wire, kSpan>(args, false);
    if (first) sync_workers(step);
    if (has_pull) pull.run(args, !arrived);
    if (!queue.has_more()) return finish_pulling(step);
  }
}

// How a block's warps tell each other how far they are, in waves.
struct Progress {
  int staged[kWarpSize];  // By each worker.
  int ready;              // By the matching block of every rank.
};

// The gate warp releases the waves that every worker has staged.
__device__ __forceinline__ void release_waves(const CombineArgs& args, const Progress& progress) {
  const CombineHandshake handshake(args);
  Publisher<CombineArgs> publisher(args, handshake);
  int staged;
  do {
    staged = __reduce_min_sync(kWholeWarp, ptx::ld_acquire_cta(&progress.staged[lane()]));
  } while (staged != kFailed && publisher.publish(staged));
}

// The control warp acquires them from the peers.
__device__ __forceinline__ void acquire_waves(const CombineArgs& args, Progress& progress) {
  const uint32_t returns = first_returns(args.step);
  const CombineHandshake handshake(args);
  if (args.step.sends && is_first_block()) handshake.open(kFence);
  count_returns(args, returns);
  if (!args.step.waits) return;
  const auto [agreed, staging] = handshake.await_headers();
  for (int ready = agreed ? 0 : kFailed;;) {
    if (ready != kFailed) ready = handshake.acquire(matching_slot(args.step), ready + 1, staging);
    __syncwarp();
    if (lane() == 0) ptx::st_release_cta(&progress.ready, ready);
    if (ready == kFailed || ready >= kAllDone) return announce_pulled(args.step, handshake);
  }
}

// A worker stages a task of each wave, and pulls a task of the wave a few before.
template <class Wire, int kSpan, Sources kSources>
__device__ __forceinline__ void stage_and_pull(const CombineArgs& args, Progress& progress) {
  const Step& step = args.step;
  const Share share = worker_share(step);
  const bool is_grouped = kSources != kAnySource || (kSpan == 1 && args.picks != nullptr);
  if (kSources == kAnySource && kSpan == 1 && args.weights != nullptr) {
    LateWeight::send_all(args, reversed(share));
  }
  PullQueue queue(step);
  uint32_t presence = presence_word(step, 0, step.pieces.divide(share.first).quotient);
  const int tasks = step.control->most_tokens * step.pieces.value;
  const int waves_ahead = step.relays ? 2 * kWavesAhead : kWavesAhead;
  int staged = step.sends && args.stages ? 0 : kAllDone;
  // After a failure the region stays as it is: a late peer may still be pulling an earlier round.
  if (__any_sync(kWholeWarp, failed_earlier(step))) staged = kFailed;
  for (int pulled = 0;;) {
    if (staged != kAllDone && staged != kFailed) {
      const int task = share.first + staged * share.stride;
      const uint32_t upcoming =
          presence_word(step, 0, step.pieces.divide(task + share.stride).quotient);
      if (task < tasks) {
        const Piece<typename Wire::Bits> piece(args, task, kSpan);
        is_grouped ? stage_weighted_sums<Wire, kSources>(args, piece, presence)
                   : stage_rows<Wire, kSpan>(args, piece, presence);
      }
      if (args.prefetches && task + share.stride < tasks) {
        const Piece<typename Wire::Bits> next(args, task + share.stride, kSpan);
        prefetch_rows<kSpan>(args, next, upcoming);
      }
      presence = upcoming;
      staged = task + share.stride < tasks ? staged + 1 : kAllDone;
    }
    __syncwarp();
    if (lane() == 0) ptx::st_release_cta(&progress.staged[worker()], staged);
    const bool is_staging = staged != kAllDone && staged != kFailed;
    if (!is_staging && !queue.has_more()) return finish_pulling(step);
    if (is_staging && (!queue.has_more() || staged - pulled <= waves_ahead)) continue;
    const auto pull = queue.pop<Wire, kSpan>(args, true);
    int ready;
    do {
      ready = ptx::ld_acquire_cta(&progress.ready);
    } while (ready != kFailed && ready <= pulled);
    pull.run(args, __any_sync(kWholeWarp, ready == kFailed));
    ++pulled;
  }
}

template <class Wire, int kSpan = 1, Sources kSources = kAnySource>
__global__ void __maxnreg__(80) fence_combine(const __grid_constant__ CombineArgs args) {
  __shared__ Progress progress;
  const Step& step = args.step;
  if (is_control_warp()) {
    progress.staged[lane()] = lane() < step.workers ? 0 : kAllDone;
    if (lane() == 0) progress.ready = 0;
  }
  __syncthreads();
  enter_grid(args);
  if (is_control_warp()) return acquire_waves(args, progress);
  if (!is_gate_warp(step)) return stage_and_pull<Wire, kSpan, kSources>(args, progress);
  if (step.sends && args.stages) release_waves(args, progress);
}

const Registered registered[] = {
    {"fence_combine_in_place_bfloat16", fence_combine_in_place<__nv_bfloat16>},
    {"fence_combine_in_place_float16", fence_combine_in_place<__half>},
    {"fence_combine_in_place_float32", fence_combine_in_place<float>},
    {"fence_combine_bfloat16", fence_combine<ExactWire<__nv_bfloat16>>},
    {"fence_combine_float16", fence_combine<ExactWire<__half>>},
    {"fence_combine_float32", fence_combine<ExactWire<float>>},
    {"fence_combine_grouped_bfloat16", fence_combine<ExactWire<__nv_bfloat16>, 1, kWeighedPicks>},
    {"fence_combine_grouped_float16", fence_combine<ExactWire<__half>, 1, kWeighedPicks>},
#if MOE_A2A_RANKS > 16 || MOE_A2A_RANKS == 0
    {"fence_combine_sparse_bfloat16", fence_combine<ExactWire<__nv_bfloat16>, 1, kPresentPicks>},
    {"fence_combine_sparse_float16", fence_combine<ExactWire<__half>, 1, kPresentPicks>},
#endif
#if MOE_A2A_RANKS <= 2 || MOE_A2A_TOP_K <= 2
    {"fence_combine_in_place_spanning_bfloat16", fence_combine_in_place<__nv_bfloat16, kWideSpan>},
    {"fence_combine_in_place_spanning_float16", fence_combine_in_place<__half, kWideSpan>},
    {"fence_combine_spanning_bfloat16", fence_combine<ExactWire<__nv_bfloat16>, kWideSpan>},
    {"fence_combine_spanning_float16", fence_combine<ExactWire<__half>, kWideSpan>},
#endif
#if MOE_A2A_COMBINE_ROW_BYTES % 16 != 0 || MOE_A2A_COMBINE_ROW_BYTES == 0
    {"fence_combine_narrow_bfloat16", fence_combine<ExactWire<__nv_bfloat16, false>>},
    {"fence_combine_narrow_float16", fence_combine<ExactWire<__half, false>>},
    {"fence_combine_narrow_float32", fence_combine<ExactWire<float, false>>},
#endif
    {"fence_combine_fp8_bfloat16", fence_combine<Fp8Wire<__nv_bfloat16>>},
    {"fence_combine_fp8_float16", fence_combine<Fp8Wire<__half>>},
};

}  // namespace
}  // namespace moe_a2a
