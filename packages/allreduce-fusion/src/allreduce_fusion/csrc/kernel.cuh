// The one kernel: a source, a transport and an epilogue, as a pipeline over rows.
//
// A block sends `lookahead` rows ahead of the one it finishes. That hides the links' latency and
// keeps what is in flight small enough for L2. Ranks launch equal grids of at most a block an SM,
// and a block waits only for the blocks that have the same rows.
//
// A thread that gives up a wait goes on with NaN, so every barrier is reached.
#pragma once

#include "all_gather.cuh"
#include "epilogues.cuh"
#include "one_shot.cuh"
#include "sources.cuh"
#include "two_shot.cuh"

namespace allreduce {

__device__ __forceinline__ void prefetch_to_l1(const uint4* vector) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(vector));
}

__device__ __forceinline__ void prefetch_to_l2(const uint4* start, uint32_t vectors) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(vectors * 16));
}

template <class Transport, class Source, class Epilogue>
__global__ void __launch_bounds__(kMaxThreads) fused_collective(const __grid_constant__ Args args) {
  const Plan& plan = args.plan;
  const int first = blockIdx.x / plan.blocks_per_row;
  const int step = gridDim.x;  // Past the last row if rows have several blocks.
  const bool is_reducer = Transport::kHasReducers && threadIdx.x >= plan.row_threads;
  ptx::wait_for_prior_grids();
  if (!args.trigger_at_end) ptx::launch_dependent_grids();

  Round round(args);
  RowTeam team(args, round, first);
  const Transport transport{args, round};
  const Source source{args};
  const Epilogue epilogue{args};
  if ((plan.prefetch & 1) && !is_reducer && first < plan.rows) {
    // While the round's state loads. A stretch has one vector for each column, or two.
    const auto fetch = [&](const uint4* start, int vectors) {
      const int vector = vectors > plan.vectors ? 2 * team.index() : team.index();
      if (vector < vectors) prefetch_to_l1(start + vector);
    };
    source.inputs(first, fetch);
    epilogue.inputs(first, fetch);
    epilogue.weights(fetch);
  }
  round.begin();  // The only block-wide barrier.

  if constexpr (Transport::kHasReducers) {
    if (is_reducer) {
      const int part = blockIdx.x - first * plan.blocks_per_row;
      const int index = part * plan.reducer_threads + threadIdx.x - plan.row_threads;
#pragma unroll 1
      for (int row = first; row < plan.rows; row += step) transport.reduce(row, index);
      return;
    }
  }
#pragma unroll 1
  for (int ahead = first;; ahead += step) {
    const int row = ahead - plan.lookahead * step;
    if (ahead < plan.rows) {
      source.prepare(team, ahead);
      transport.send(team, ahead, source);
    }
    if (threadIdx.x < kWarpSize) {
      if (ahead == first) round.announce();
      if (ahead == 0 && blockIdx.x == 0) round.await_headers();
      if (threadIdx.x == 0 && (plan.prefetch & 2)) {
        if (ahead + step < plan.rows) source.inputs(ahead + step, prefetch_to_l2);
        if (row >= 0 && row + step < plan.rows) epilogue.inputs(row + step, prefetch_to_l2);
      }
    }
    const bool is_last = row + step >= plan.rows;
    if (row >= 0 && row < plan.rows) {
      epilogue.finish(team, row, [&](int column) {
        const uint4 vector = transport.receive(row, column);
        // From here on this thread waits for no peer.
        if (is_last && column + team.size() >= plan.vectors) ptx::launch_dependent_grids();
        return vector;
      });
    }
    if (is_last) return;
  }
}

template <class T, template <class> class Source, template <class> class Epilogue>
Kernel all_reduce_kernel(Transport transport) {
  if (transport == Transport::kAllGather) return nullptr;
  if (transport == Transport::kOneShot) return fused_collective<OneShot<T>, Source<T>, Epilogue<T>>;
  return fused_collective<TwoShot<T>, Source<T>, Epilogue<T>>;
}

template <class T>
Kernel find_all_reduce(Transport transport, SourceKind source, EpilogueKind epilogue) {
  if (source == SourceKind::kRows && epilogue == EpilogueKind::kStore) {
    return all_reduce_kernel<T, Rows, Store>(transport);
  }
  if (epilogue != EpilogueKind::kNorm) return nullptr;
  if (source == SourceKind::kRows) return all_reduce_kernel<T, Rows, Norm>(transport);
  if (source == SourceKind::kExperts) return all_reduce_kernel<T, Experts, Norm>(transport);
  return nullptr;
}

}  // namespace allreduce
