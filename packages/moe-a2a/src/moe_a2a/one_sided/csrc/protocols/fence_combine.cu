// Combine, fence protocol. Three link crossings: a flag, then a remote load.
//
//   1. Each rank stages its experts' rows in its own combine region, unless they lie there.
//   2. Each block releases its progress to the matching block of every peer.
//   3. The tokens' owners pull the rows and sum them.
//
// A block stages exactly the pieces that its matching blocks pull. It works in waves of one piece
// a worker, so that a wave is pulled while it is still in L2 and the next is being staged.
// The region is free again once the next dispatch has acquired the peers' flags, or has heard
// from a peer that has left (see regrouping.cuh). No grid ends before every peer has staged
// everything, so the rows may come from the receive region if a rank then stages its own rows too.
#include <mnnvl/registry.cuh>
#include "../regrouping.cuh"
#include "../sums.cuh"

namespace moe_a2a {
namespace {

constexpr int kPicksInFlight = 4;
constexpr int kWavesAhead = 2;  // Enough to hide a release; more would not stay in L2.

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
template <class Bits>
__device__ __forceinline__ void prefetch_rows(const CombineArgs& args, const Piece<Bits>& piece,
                                              uint32_t first_word) {
  if (!is_present(first_word, piece)) return;
  const char* source = args.source + piece.offset(args, lane());
#pragma unroll
  for (int start = 0; start < kWarpSize * sizeof(Bits); start += ptx::kCacheLineBytes) {
    if (start < piece.lanes * sizeof(Bits)) ptx::prefetch_line_to_l2(source + start);
  }
}

// `first_word` is presence_word(step, 0, piece.token), loaded ahead.
template <class Wire>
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
    load_then_use<kRowsInFlight>(
        __ballot_sync(kWholeWarp, wanted),
        [&](int bit) { return piece.load(args.source + offset(bit)); },
        [&](int bit, auto bits) {
          Wire::store(args, piece, step.local(args.region_offset) + offset(bit), bits);
        });
  }
}

// Stages, for each source, the weighted sum of its token's picks among the grouped rows.
template <class Wire>
__device__ __forceinline__ void stage_weighted_sums(const CombineArgs& args,
                                                    const Piece<typename Wire::Bits>& piece) {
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
  for (int base = 0; base < step.ranks() * step.top_k(); base += kWarpSize) {
    const Divided place = args.picks_per_row.divide(base + lane());
    Pick pick = {-1};
    if (place.quotient < step.ranks()) {
      pick = args.picks[step.row(place.quotient, piece.token) * step.top_k() + place.remainder];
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

// A piece of this rank's tokens, with everything worked out that needs no peer.
template <class Wire>
struct Pull {
  Piece<typename Wire::Bits> piece;
  Partials partials;

  __device__ Pull(const CombineArgs& args, int task, int target, bool staged)
      : piece(args, task), partials(target, address(args, target, staged)) {}

  __device__ __forceinline__ void run(const CombineArgs& args, bool failed) const {
    typename Wire::Values sum = {};
    if (!failed) sum_partials<Wire>(args, piece, partials, sum);
    store_sum<Wire>(args, piece, sum, failed);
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

  template <class Wire>
  __device__ __forceinline__ Pull<Wire> pop(const CombineArgs& args, bool staged) {
    const Pull<Wire> pull(args, task_, target_, staged);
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

// Waits until every row can be pulled. This kernel may cut the rows differently from a peer that
// stages, so for such a peer the matching block is not enough.
__device__ __forceinline__ bool await_all_rows(const CombineHandshake& handshake) {
  int least = handshake.acquire(blockIdx.x);
#pragma unroll 1
  for (int slot = 0; least == kAllDone && slot < gridDim.x; ++slot) {
    least = min(least, handshake.acquire(slot));
  }
  return least != kFailed;
}

// The rows lie in the region already, so there is one wave.
template <class T>
__global__ void __maxnreg__(72) fence_combine_in_place(const __grid_constant__ CombineArgs args) {
  using Wire = ExactWire<T, true, Eviction::kNormal>;
  __shared__ bool acquired, agreed;
  enter_grid(args);
  const Step& step = args.step;
  if (is_control_warp()) {
    const CombineHandshake handshake(args);
    if (step.sends) handshake.release(blockIdx.x, kNeverStaged);
    const bool arrived = step.waits && await_all_rows(handshake);
    if (lane() == 0) acquired = arrived;
    sync_workers(step);
    return announce_pulled(step, handshake);
  }
  if (worker() == 0) {  // It has time for the headers while the release is under way.
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) handshake.open(kFence);
    const bool headers_agree = step.waits && handshake.await_headers();
    if (lane() == 0) agreed = headers_agree;
  }
  PullQueue queue(step);
  for (bool first = true;; first = false) {
    const bool has_pull = queue.has_more();
    const Pull<Wire> pull = queue.pop<Wire>(args, false);
    if (first) sync_workers(step);
    if (has_pull) pull.run(args, !(acquired & agreed));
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
  for (int released = 0; released != kAllDone;) {
    const int staged = __reduce_min_sync(kWholeWarp, ptx::ld_acquire_cta(&progress.staged[lane()]));
    if (staged == kFailed) return;
    if (staged > released) handshake.release(blockIdx.x, released = staged);
  }
}

// The control warp acquires them from the peers.
__device__ __forceinline__ void acquire_waves(const CombineArgs& args, Progress& progress) {
  const CombineHandshake handshake(args);
  if (args.step.sends && is_first_block()) handshake.open(kFence);
  if (!args.step.waits) return;
  for (int ready = handshake.await_headers() ? 0 : kFailed;;) {
    if (ready != kFailed) ready = handshake.acquire(blockIdx.x, ready + 1);
    __syncwarp();
    if (lane() == 0) ptx::st_release_cta(&progress.ready, ready);
    if (ready == kFailed || ready >= kAllDone) return announce_pulled(args.step, handshake);
  }
}

// A worker stages a piece of each wave, and pulls a piece of the wave a few before.
template <class Wire>
__device__ __forceinline__ void stage_and_pull(const CombineArgs& args, Progress& progress) {
  const Step& step = args.step;
  const Share share = worker_share(step);
  PullQueue queue(step);
  uint32_t presence = presence_word(step, 0, step.pieces.divide(share.first).quotient);
  const int tasks = step.control->most_tokens * step.pieces.value;
  int staged = step.sends && args.stages ? 0 : kAllDone;
  // After a failure the region stays as it is: a late peer may still be pulling an earlier round.
  if (__any_sync(kWholeWarp, failed_earlier(step))) staged = kFailed;
  for (int pulled = 0;;) {
    if (staged != kAllDone && staged != kFailed) {
      const int task = share.first + staged * share.stride;
      const uint32_t upcoming =
          presence_word(step, 0, step.pieces.divide(task + share.stride).quotient);
      if (task < tasks) {
        const Piece<typename Wire::Bits> piece(args, task);
        args.picks == nullptr ? stage_rows<Wire>(args, piece, presence)
                              : stage_weighted_sums<Wire>(args, piece);
      }
      if (args.prefetches && task + share.stride < tasks) {
        prefetch_rows(args, Piece<typename Wire::Bits>(args, task + share.stride), upcoming);
      }
      presence = upcoming;
      staged = task + share.stride < tasks ? staged + 1 : kAllDone;
    }
    __syncwarp();
    if (lane() == 0) ptx::st_release_cta(&progress.staged[worker()], staged);
    const bool is_staging = staged != kAllDone && staged != kFailed;
    if (!is_staging && !queue.has_more()) return finish_pulling(step);
    if (is_staging && (!queue.has_more() || staged - pulled <= kWavesAhead)) continue;
    const Pull<Wire> pull = queue.pop<Wire>(args, true);
    int ready;
    do {
      ready = ptx::ld_acquire_cta(&progress.ready);
    } while (ready != kFailed && ready <= pulled);
    pull.run(args, __any_sync(kWholeWarp, ready == kFailed));
    ++pulled;
  }
}

template <class Wire>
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
  if (!is_gate_warp(step)) return stage_and_pull<Wire>(args, progress);
  if (step.sends) release_waves(args, progress);
}

const Registered registered[] = {
    {"fence_combine_in_place_bfloat16", fence_combine_in_place<__nv_bfloat16>},
    {"fence_combine_in_place_float16", fence_combine_in_place<__half>},
    {"fence_combine_in_place_float32", fence_combine_in_place<float>},
    {"fence_combine_bfloat16", fence_combine<ExactWire<__nv_bfloat16>>},
    {"fence_combine_float16", fence_combine<ExactWire<__half>>},
    {"fence_combine_float32", fence_combine<ExactWire<float>>},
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
