// A whole MoE layer in one launch: one resident block an SM, and three flags to each peer.
//
//   routes   One block sorts this rank's picks into a list for each rank. The others encode the
//            tokens that each rank's first experts need, and store them there.
//   rows     A few blocks send the remaining tokens, while the others already multiply.
//   results  Every finished tile of the second GEMM goes to the ranks whose tokens it holds. Once
//            all ranks have finished, each sums its own tokens' rows.
//
// Why single buffers are safe: no kernel ends before it has every rank's results flag, which says
// that the rank has read all its lists and rows. And nobody sends results before it has every
// rank's routes, which were sent after that rank's last sums. The set of ranks changes only in a
// recovery, which gives them new memory.
//
// Layers share a workspace, so flags carry a label. If two ranks' labels differ, every rank finds
// one unlike its own among the routes flags, before it reads a peer's rows.
//
// That, or a wait that times out, ends the block's tiles. The rank then announces nothing more, and
// gives NaN.
#include <mnnvl/registry.cuh>

#include "adjustments.cuh"
#include "counts.cuh"
#include "epilogues.cuh"
#include "lists.cuh"
#include "loaders.cuh"
#include "multipliers/bf16.cuh"
#include "multipliers/fp8.cuh"
#include "schedule.cuh"
#include "send.cuh"
#include "sum.cuh"
#include "warming.cuh"

namespace moe_a2a::one_launch {
namespace {

constexpr int kMathRegisters = 224, kOtherRegisters = 56;

// False if the workspace has failed.
__device__ __forceinline__ bool open_round(const Args& args) {
  Shared& block = shared();
  if (threadIdx.x == 0) init_barriers();
  if (warp() == kWeightWarp && lane() < kGemms) {
    if (args.shape.experts_of(args.rank) > 0) ptx::prefetch_tensor_map(&args.weights[0][lane()]);
    if (kHasSharedExpert) ptx::prefetch_tensor_map(&args.weights[1][lane()]);
  }
  ptx::wait_for_prior_grids();
  const Control& control = args.control();
  if (warp() == 1 && lane() < kMaxRanks / 32) block.active[lane()] = control.active[lane()];
  if (warp() == 2 && lane() == 0) block.round = control.finished_rounds + 1;
  return !__syncthreads_or(warp() == 3 && args.watchdog.has_tripped());
}

// A flag waits only for the blocks that have something to send. The last block has the lists.
__device__ __forceinline__ void dispatch(const Args& args) {
  const bool has_lists = blockIdx.x == gridDim.x - 1;
  const bool has_hints = is_small_round(args) && blockIdx.x + 2 == gridDim.x;
  if (has_hints && uniform(warp()) == kWarps - 1) send_hints(args);
  if (has_lists) send_lists(args);
  ptx::fence_proxy_async_shared();  // The copy engine will overwrite the barriers and the lists.
#pragma unroll 1
  for (Phase phase = kRoutes; phase != kResults; phase = static_cast<Phase>(phase + 1)) {
    const int senders =
        phase == kRoutes ? min(max(gridDim.x - 1, 1), row_pieces(args)) : args.late_senders;
    const bool is_sender = blockIdx.x < senders;
    if (is_sender) {
      send_rows<false>(args, phase, senders);
      if (kHasSharedExpert && phase == kRoutes) send_rows<true>(args, phase, senders);
    } else if (phase == kRows) {
      return;
    }
    __syncthreads();
    const int awaited = senders + (phase == kRoutes && senders < gridDim.x);
    if (warp() == 0 && (is_sender || has_lists) && is_last_to_finish(args, phase, awaited)) {
      announce(args, phase, args.late_senders == 0 ? kRows : phase);
    }
  }
}

template <class P>
__device__ __forceinline__ void compute_tile(const Args& args, const Tile& tile, Gemm gemm,
                                             int depth, float gain, Turn<kStages>& stage) {
  using Multiplier = std::conditional_t<P::kIsFp8, Fp8Multiplier<P>, Bf16Multiplier<P>>;
  const int rows = uniform(tile.rows);
  Sums sums = {};
  if constexpr (P::kNarrowRows < P::kUnitRows) {
    if (rows > P::kNarrowRows) {
      Multiplier::wide(sums, depth, stage);
      adjust_wide<P>(args, tile, sums);
      return gemm == kFirst ? activate<P, true>(args, tile, sums, gain)
                            : send_wide({args, tile}, sums);
    }
  }
  const Quarters quarters(gemm, tile.run(args));
  const NarrowAdjustments<P> adjustments(args, tile, quarters);
  with_least_width<P::kNarrowRows>(rows, [&](auto width) {
    Multiplier::template narrow<decltype(width)::value>(sums, quarters, depth, stage);
  });
  adjustments.apply(sums);
  gemm == kFirst ? activate<P, false>(args, tile, sums, gain) : send_narrow<P>({args, tile}, sums);
}

__device__ __forceinline__ void compute_tiles(const Args& args) {
  Shared& block = shared();
  const float gain = *args.gain;
  Turn<kStages> stage;
  for (Turn<kPostedTiles> turn;; ++turn.count) {
    turn.await(block.ready);
    const Tile& tile = block.tiles[turn.place()];
    const Gemm gemm = static_cast<Gemm>(uniform(tile.gemm));
    if (gemm == kGemms) return;
    const bool is_shared = kHasSharedExpert && uniform(tile.is_shared());
    const int depth = args.depth(args.banks[is_shared], gemm);
    with_product(is_shared, [&](auto product) {
      compute_tile<decltype(product)>(args, tile, gemm, depth, gain, stage);
    });
    turn.signal(block.finished);
  }
}

// One warp of each block. Once all have come here, none reads the round's counters again.
__device__ __forceinline__ void close_round(const Args& args) {
  if (!is_last_to_finish(args, kResults, gridDim.x)) return;
  announce(args, kResults, kResults);
  for (int unit = lane(); unit < shared_units(args) + routed_units(args); unit += kWarpSize) {
    args.local<uint32_t>(args.regions.progress)[unit] = 0;
  }
  if (lane() == 0) args.control().tickets = 0, args.control().finished_rounds = shared().round;
}

__device__ __forceinline__ void combine(const Args& args, bool is_sound) {
  sync_math_warps();
  if (is_sound && warp() == kMathWarps - 1) close_round(args);
  Summer summer(args);
  if (is_sound && warp() == kMathWarps - 1) is_sound = await_all_ranks(args, kResults).is_sound;
  is_sound = !ptx::barrier_any<kMathBarrier>(kMathThreads, !is_sound);
  ptx::launch_dependent_grids();
  summer.run(is_sound);
}

__global__ void __launch_bounds__(kThreads, 1) layer(const __grid_constant__ Args args) {
  const bool is_sound = uniform(open_round(args));
  if (is_sound) dispatch(args);
  __syncwarp();
  if (uniform(warp()) < kMathWarps) {
    ptx::take_registers<kMathRegisters>();
    if (is_sound && is_small_round(args) && uniform(warp()) == 0) warm_weights(args);
    __syncwarp();
    if (is_sound) compute_tiles(args);
    combine(args, is_sound);
  } else {
    ptx::give_up_registers<kOtherRegisters>();
    if (!is_sound) return;
    if (warp() == kSchedulerWarp) {
      Scheduler(args).run();
    } else if (warp() != kWeightWarp) {
      load_rows(args);
      count_round(args);
    } else if (lane() < kWeightThreads) {
      load_weights(args);
    }
  }
}

const Registered registered = {"layer", layer};

}  // namespace
}  // namespace moe_a2a::one_launch
