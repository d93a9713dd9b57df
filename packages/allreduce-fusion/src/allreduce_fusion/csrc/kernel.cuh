// The kernels: a source, a transport and an epilogue, under one of two schedules.
//
// Ranks launch equal grids that fit their SMs, and a block waits only for the blocks that have the
// same rows. A thread that gives up a wait goes on with NaN, so every barrier is reached.
#pragma once

#include "all_gather.cuh"
#include "epilogues.cuh"
#include "one_shot.cuh"
#include "sources.cuh"
#include "two_shot.cuh"

namespace allreduce {

// For few rows, where the time is the length of one thread's path: a row's vectors are spread over
// several blocks, and an extra warp does the round's bookkeeping.
template <class Transport, class Source, class Epilogue>
__global__ void __launch_bounds__(kMaxSpreadThreads) spread(const __grid_constant__ Args args) {
  const Plan& plan = args.plan;
  const uint32_t row = blockIdx.x / static_cast<uint32_t>(plan.blocks_per_row);
  const uint32_t part = blockIdx.x - row * plan.blocks_per_row;
  // The bookkeeper advances the round's state, but not before every thread has used it.
  const auto done_with_state = [] {
    asm volatile("barrier.arrive 2, %0;" ::"r"(blockDim.x) : "memory");
  };
  ptx::wait_for_prior_grids();
  if (!args.trigger_at_end) ptx::launch_dependent_grids();
  Round round(args);
  const Transport transport{args, round};

  if (threadIdx.x < plan.row_threads) {
    SpreadTeam team(args, round, row, part * plan.row_threads + threadIdx.x);
    const Source source{args};
    source.prepare(team, row);
    transport.send(team, row, source);
    done_with_state();
    Epilogue{args}.finish(team, row, [&](uint32_t column) {
      const uint4 vector = transport.receive(team, row, column);
      ptx::launch_dependent_grids();  // From here on this thread waits for no peer.
      return vector;
    });
  } else if (threadIdx.x >= plan.row_threads + plan.reducer_threads) {
    if (blockIdx.x == 0) round.send_headers(), round.await_headers();
    asm volatile("barrier.sync 2, %0;" ::"r"(blockDim.x) : "memory");
    round.announce();
  } else if constexpr (Transport::kHasReducers) {
    const int index = part * plan.reducer_threads + threadIdx.x - plan.row_threads;
    transport.template reduce<SpreadTeam>(row, index, plan.blocks_per_row * plan.reducer_threads);
    done_with_state();
  }
}

__device__ __forceinline__ void prefetch_to_l2(const uint4* start, uint32_t vectors) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(vectors * 16));
}

// For many rows: a block sends `lookahead` rows ahead of the one it finishes. That hides the links'
// latency, and keeps what is in flight small enough for L2.
template <class Transport, class Source, class Epilogue>
__global__ void __launch_bounds__(kMaxThreads) pipelined(const __grid_constant__ Args args) {
  const Plan& plan = args.plan;
  const int first = blockIdx.x, step = gridDim.x;
  ptx::wait_for_prior_grids();
  if (!args.trigger_at_end) ptx::launch_dependent_grids();
  Round round(args);
  const Transport transport{args, round};
  __syncthreads();  // All have read the round's state. No later barrier is block-wide.

  if constexpr (Transport::kHasReducers) {
    if (threadIdx.x >= plan.row_threads) {
#pragma unroll 1
      for (int row = first; row < plan.rows; row += step) {
        transport.template reduce<BlockTeam>(row, threadIdx.x - plan.row_threads,
                                             plan.reducer_threads);
      }
      return;
    }
  }
  BlockTeam team(args);
  const Source source{args};
  const Epilogue epilogue{args};
  if (threadIdx.x < kWarpSize && first == 0) round.send_headers();
#pragma unroll 1
  for (int ahead = first;; ahead += step) {
    const int row = ahead - plan.lookahead * step;
    if (ahead < plan.rows) {
      source.prepare(team, ahead);
      transport.send(team, ahead, source);
    }
    if (threadIdx.x < kWarpSize) {
      if (ahead == first) round.announce();
      if (ahead == 0) round.await_headers();
      if (threadIdx.x == 0 && plan.prefetch) {
        if (ahead + step < plan.rows) source.inputs(ahead + step, prefetch_to_l2);
        if (row + step >= 0 && row + step < plan.rows) epilogue.inputs(row + step, prefetch_to_l2);
      }
    }
    const bool is_last = row + step >= plan.rows;
    if (row >= 0 && row < plan.rows) {
      epilogue.finish(team, row, [&](uint32_t column) {
        const uint4 vector = transport.receive(team, row, column);
        if (is_last && team.is_last(column)) ptx::launch_dependent_grids();
        return vector;
      });
    }
    if (is_last) return;
  }
}

template <class Transport, class Source, class Epilogue>
Kernel kernel(const Variant& variant) {
  return variant.spread ? spread<Transport, Source, Epilogue>
                        : pipelined<Transport, Source, Epilogue>;
}

template <class T, template <class> class Source, template <class> class Epilogue>
Kernel all_reduce_kernel(const Variant& variant) {
  if (variant.transport == Transport::kAllGather) return nullptr;
  if (variant.transport == Transport::kOneShot)
    return kernel<OneShot<T>, Source<T>, Epilogue<T>>(variant);
  return kernel<TwoShot<T>, Source<T>, Epilogue<T>>(variant);
}

template <class T>
Kernel find_all_reduce(const Variant& variant) {
  if (variant.source == SourceKind::kRows && variant.epilogue == EpilogueKind::kStore) {
    return all_reduce_kernel<T, Rows, Store>(variant);
  }
  if (variant.epilogue != EpilogueKind::kNorm) return nullptr;
  if (variant.source == SourceKind::kRows) return all_reduce_kernel<T, Rows, Norm>(variant);
  if (variant.source == SourceKind::kExperts) return all_reduce_kernel<T, Experts, Norm>(variant);
  return nullptr;
}

}  // namespace allreduce
