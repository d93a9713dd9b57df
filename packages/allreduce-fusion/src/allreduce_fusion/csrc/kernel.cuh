// The kernels: a source, a transport and an epilogue, under one of two schedules.
//
// Ranks launch equal grids that fit their SMs, and a block waits only for the blocks that have the
// same rows. A thread that gives up a wait goes on with NaN, so every barrier is reached.
#pragma once

#include <mnnvl/registry.cuh>

#include "epilogues.cuh"
#include "sources.cuh"
#include "transports/all_gather.cuh"
#include "transports/one_shot.cuh"
#include "transports/two_shot.cuh"

namespace allreduce {

// One warp of each block calls this while the round's state is on its way. The first block has the
// headers to see to, so the last one counts.
template <class Transport>
__device__ __forceinline__ void count_round(const Args& args, const Transport& transport) {
  if (blockIdx.x != gridDim.x - 1) return;
  const Plan& plan = args.plan;
  Tally& tally = *args.workspace.watchdog.tally;
  if (lane() == 0) tally.count_step(0, max(plan.tokens, plan.rows), int(plan.transport));
#pragma unroll 1
  for (int peer = lane(); peer < args.workspace.ranks; peer += kWarpSize) {
    tally.count_bytes(peer, transport.vectors_for(peer) * kVectorBytes);
  }
  __syncwarp();
}

// For few rows, where the time is the length of one thread's path: a row's vectors are spread over
// several blocks, and an extra warp does the round's bookkeeping.
template <class Transport, class Source, class Epilogue>
__global__ void __launch_bounds__(kMaxSpreadThreads) spread(const __grid_constant__ Args args) {
  const Plan& plan = args.plan;
  const uint32_t row = blockIdx.x / static_cast<uint32_t>(plan.blocks_per_row);
  const uint32_t part = blockIdx.x - row * plan.blocks_per_row;
  // The bookkeeper advances the round's state, but not before every thread has read it.
  const auto done_with_state = [] { ptx::barrier_arrive<kStateBarrier>(blockDim.x); };
  ptx::wait_for_prior_grids();
  if (!args.trigger_at_end) ptx::launch_dependent_grids();
  Round round(args);
  const Transport transport{args, round};
  SpreadTeam team(args, round, row, part * plan.row_threads + threadIdx.x);

  if (threadIdx.x < plan.row_threads) {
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
    count_round(args, transport);
    if (blockIdx.x == 0) round.send_headers(), round.await_headers();
    ptx::barrier_sync<kStateBarrier>(blockDim.x);
    round.announce();
  } else if constexpr (Transport::kHasReducers) {
#pragma unroll 1
    for (int index = part * plan.reducer_threads + threadIdx.x - plan.row_threads;
         index < plan.slice; index += plan.blocks_per_row * plan.reducer_threads) {
      transport.reduce(team, row, index);
    }
    done_with_state();
  }
}

// For many rows. In each turn a block sends one of its rows and finishes the one it sent
// `lookahead` turns before. Between the two it reduces them, a group at a time, so that every
// thread has a column. That hides the links' latency and keeps what is in flight within L2.
template <class Transport, class Source, class Epilogue>
__global__ void __launch_bounds__(kBlockThreads, 2) pipelined(const __grid_constant__ Args args) {
  const Plan& plan = args.plan;
  const auto row_of = [](int turn) -> int { return blockIdx.x + turn * gridDim.x; };
  const auto exists = [&](uint32_t row) { return row < plan.rows; };  // Nor does a negative one.
  ptx::wait_for_prior_grids();
  if (!args.trigger_at_end) ptx::launch_dependent_grids();
  Round round(args);
  const Transport transport{args, round};
  const Source source{args};
  const Epilogue epilogue{args};
  BlockTeam team(args);
  if (threadIdx.x < kWarpSize) count_round(args, transport);
  __syncthreads();  // All have read the round's state.
  if (threadIdx.x < kWarpSize && blockIdx.x == 0) round.send_headers();

  int reduced = 0;
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const int sent = row_of(turn), row = row_of(turn - plan.lookahead);
    if (plan.streams && threadIdx.x == 0) {
      if (exists(row_of(turn + 1))) source.prefetch(row_of(turn + 1));
      if (exists(row)) epilogue.prefetch(row);
    }
    if (exists(sent)) {
      team.turn = turn;
      source.prepare(team, sent);
      transport.send(team, sent, source);
    }
    if (turn == 0 && threadIdx.x < kWarpSize) {
      round.announce();
      if (blockIdx.x == 0) round.await_headers();
    }
    if constexpr (Transport::kHasReducers) {
      if (turn == reduced + plan.group) {
        // This meeting and the next also pass our own slices between the threads.
        const bool can_reduce = transport.meet_for(row_of(reduced), row_of(turn - 1));
        team.each(can_reduce ? plan.group * plan.slice : 0, [&](uint32_t item) {
          const uint32_t member = slice_of(plan, item);
          team.turn = reduced + member;
          if (!exists(row_of(team.turn))) return;
          transport.reduce(team, row_of(team.turn), item - member * plan.slice);
        });
        __syncthreads();
        reduced += plan.group;
      }
    }
    const bool is_last = row + static_cast<int>(gridDim.x) >= plan.rows;
    if (exists(row)) {
      team.turn = turn - plan.lookahead;
      epilogue.finish(team, row, [&](uint32_t column) {
        const uint4 vector = transport.receive(team, row, column);
        if (is_last && team.is_last(column)) ptx::launch_dependent_grids();
        return vector;
      });
    }
    if (is_last) return;
  }
}

// These register kernels as <schedule>_<transport>_<source>_<epilogue>_<dtype>.
template <class Transport, class Source, class Epilogue>
struct BothSchedules {
  explicit BothSchedules(const std::string& name) {
    Registered{"spread_" + name, spread<Transport, Source, Epilogue>};
    Registered{"pipelined_" + name, pipelined<Transport, Source, Epilogue>};
  }
};

template <class T, template <class> class Source, template <class> class Epilogue>
struct BothShots {
  explicit BothShots(const std::string& name) {
    BothSchedules<OneShot<T>, Source<T>, Epilogue<T>>{"one_shot_" + name};
    BothSchedules<TwoShot<T>, Source<T>, Epilogue<T>>{"two_shot_" + name};
  }
};

template <class T>
struct AllReduces {
  explicit AllReduces(const std::string& dtype) {
    BothShots<T, Rows, Store>{"rows_store_" + dtype};
    BothShots<T, Rows, Norm>{"rows_norm_" + dtype};
    BothShots<T, Experts, Norm>{"experts_norm_" + dtype};
  }
};

}  // namespace allreduce
