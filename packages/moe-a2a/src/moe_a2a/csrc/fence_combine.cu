// Combine, fence protocol. Three link crossings: a flag, then a remote load.
//
//   1. Each rank stages its experts' rows in its own combine region, unless they lie there.
//   2. Each block releases its progress to the matching block of every peer.
//   3. The tokens' owners pull the rows and sum them.
//
// A block stages exactly the pieces that its matching blocks pull. It works in waves of one piece
// a worker, so that a wave is pulled while it is still in L2 and the next is being staged.
// The region is free again once the next dispatch has acquired the peers' flags. No kernel ends
// before every peer has staged everything, so the rows may come from the receive region.
#include "registry.cuh"
#include "sums.cuh"

namespace moe_a2a {
namespace {

constexpr int kPicksInFlight = 4;

// A rank's own tokens can be summed straight from the experts' output.
template <class Wire>
__device__ __forceinline__ bool own_rows_skip_staging(const CombineArgs& args) {
  return Wire::kExact && args.picks == nullptr;
}

template <class Wire>
__device__ __forceinline__ void stage_rows(const CombineArgs& args,
                                           const Piece<typename Wire::Bits>& piece) {
  const Step& step = args.step;
  for (int base = 0; base < step.ranks(); base += kWarpSize) {
    const int source = base + lane();
    const bool wanted = source < step.ranks() && step.is_present(source, piece.token) &&
                        !(source == step.rank && own_rows_skip_staging<Wire>(args));
    const uint32_t source_stride = step.rows.value;
    const int64_t first = piece.offset(args, base);
    const auto offset = [&](uint32_t bit) {
      return first + uint64_t{bit * source_stride} * static_cast<uint32_t>(args.row_bytes());
    };
    load_then_use<kRowsInFlight>(
        __ballot_sync(kWholeWarp, wanted),
        [&](int bit) { return piece.load(args.source + offset(bit), step.hints[0]); },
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
          return piece.load(args.source + slot * args.row_bytes() + piece.start, step.hints[0]);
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
    const bool unstaged = staged && target == step.rank && own_rows_skip_staging<Wire>(args);
    return (unstaged ? args.source : step.peers.at(target, args.region_offset)) +
           piece.offset(args, step.rank);
  }
};

// A worker's tasks among this rank's tokens. It loads their targets one task ahead.
class PullQueue {
 public:
  __device__ explicit PullQueue(const Step& step) : step_(step) { rewind(); }

  __device__ __forceinline__ void rewind() { move_to(packed_share().first); }

  __device__ __forceinline__ bool has_more() const {
    return step_.waits && task_ < step_.tokens * step_.pieces.value;
  }

  template <class Wire>
  __device__ __forceinline__ Pull<Wire> pop(const CombineArgs& args, bool staged) {
    const Pull<Wire> pull(args, task_, target_, staged);
    move_to(task_ + packed_share().stride);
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

// The rows lie in the region already, so there is one wave. Peers that stage may have more.
template <class Wire>
__global__ void __launch_bounds__(kMaxThreads, 1)
    fence_combine_in_place(const __grid_constant__ CombineArgs args) {
  __shared__ bool ready;
  enter_grid(args);
  const Step& step = args.step;
  if (is_control_warp()) {
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) handshake.open(kFence);
    if (step.sends) handshake.release(blockIdx.x);
    const bool acquired =
        step.waits && handshake.await_headers() && handshake.acquire(blockIdx.x) != kFailed;
    if (lane() == 0) ready = acquired;
    __barrier_sync(0);
    return;
  }
  PullQueue queue(step);
  const bool has_pull = queue.has_more();
  Pull<Wire> pull = queue.pop<Wire>(args, false);
  __barrier_sync(0);
  for (const bool failed = !ready; has_pull; pull = queue.pop<Wire>(args, false)) {
    pull.run(args, failed);
    if (!queue.has_more()) break;
  }
}

// The wave after `wave`, or kAllDone if no rank has a token in this block's part of it.
__device__ __forceinline__ int next_wave(const Step& step, int wave, int most_tokens) {
  const int block_start = blockIdx.x * workers();
  const int64_t first_task = int64_t{wave + 1} * packed_share().stride + block_start;
  return wave == kAllDone || first_task >= most_tokens * step.pieces.value ? kAllDone : wave + 1;
}

// In each turn the workers stage one wave and pull those that are ready, while the control warp
// releases the wave of the turn before and acquires it from the peers.
template <class Wire>
__global__ void __maxnreg__(80) fence_combine(const __grid_constant__ CombineArgs args) {
  __shared__ int verdicts[2];
  enter_grid(args);
  const Step& step = args.step;
  const bool stages = step.sends && args.stages;
  // After a failure a late peer may still be pulling an earlier round.
  const int most_tokens = stages && !failed_earlier(step) ? step.control->most_tokens : 0;
  int staged = stages ? 0 : kAllDone;
  int ready = 0;  // The waves that every peer has staged.

  if (is_control_warp()) {
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) handshake.open(kFence);
    int released = step.sends ? 0 : kAllDone;
    for (int turn = 0; ready != kAllDone && ready != kFailed; ++turn) {
      if (staged > released && (step.waits || staged == kAllDone)) {
        handshake.release(blockIdx.x, released = staged);
      }
      if (!step.waits) {
        ready = staged == kAllDone ? kAllDone : 0;
      } else if (turn == 0 && !handshake.await_headers()) {
        ready = kFailed;
      } else if (staged > 0) {
        ready = handshake.acquire(blockIdx.x, min(staged, ready + 1));
      }
      if (lane() == 0) verdicts[turn % 2] = ready;
      __barrier_sync(0);
      staged = next_wave(step, staged, most_tokens);
    }
    return;
  }

  const Share share = packed_share();
  PullQueue queue(step);
  for (int turn = 0, pulled = 0;; ++turn) {
    const int task = staged == kAllDone ? INT_MAX : share.first + staged * share.stride;
    if (task < most_tokens * step.pieces.value) {
      const Piece<typename Wire::Bits> piece(args, task);
      args.picks == nullptr ? stage_rows<Wire>(args, piece)
                            : stage_weighted_sums<Wire>(args, piece);
    }
    const bool failed = ready == kFailed;
    if (failed) queue.rewind();  // Every row of a failed round is NaN.
    for (; (pulled < ready || failed) && queue.has_more(); ++pulled) {
      queue.pop<Wire>(args, true).run(args, failed);
    }
    if (ready == kAllDone || failed) return;
    __barrier_sync(0);
    ready = verdicts[turn % 2];
    staged = next_wave(step, staged, most_tokens);
  }
}

const Registered registered[] = {
    {"fence_combine_in_place_bfloat16", fence_combine_in_place<ExactWire<__nv_bfloat16>>},
    {"fence_combine_in_place_float16", fence_combine_in_place<ExactWire<__half>>},
    {"fence_combine_in_place_float32", fence_combine_in_place<ExactWire<float>>},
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
