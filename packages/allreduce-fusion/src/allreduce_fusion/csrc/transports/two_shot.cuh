// Two-shot all-reduce: rank i sums slice i of every row and sends that sum to all. Two crossings.
//
// Slicing by column keeps all ranks busy with any number of rows. A row of the buffer is an inbox
// for each column of our slice, then the whole row's sums. The thread that reads a slot empties it,
// which is all that reuse needs (see round.cuh).
//
// A pipelined block may keep its own slice, and then its sum, in a ring in shared memory. The ring
// is longer than the lookahead, and the thread that takes a sum is the next to write its place.
//
// With in-switch reduction a rank keeps its row in its own buffer and releases a flag to all; one
// warp acquires every rank's flag, and the reducers let the switch add. A sum's arrival proves that
// the switch has read our part of it, which can then be emptied. A flag holds the round's number,
// and its sender cannot end that round before our reducers, having seen the flag, send their sums.
#pragma once

#include "../round.cuh"
#include "../row_team.cuh"

namespace allreduce {

template <class T>
struct TwoShot {
  static constexpr bool kHasReducers = true;
  static constexpr int kRowBits = 25;  // Of a flag. plan.py limits the rows to match.

  const Args& args;
  Round& round;

  // What a round sends to one rank.
  __device__ __forceinline__ int64_t vectors_for(int peer) const {
    const Plan& plan = args.plan;
    const auto columns = [&](int rank) {
      return max(min(plan.vectors - rank * plan.slice, plan.slice), 0);
    };
    return int64_t{plan.rows} * (columns(peer) + columns(args.workspace.rank));
  }

  template <class Team, class Source>
  __device__ __forceinline__ void send(Team& team, int row, Source& source) const {
    const Plan& plan = args.plan;
    team.each(plan.vectors, [&](uint32_t column) {
      const uint4 vector = without_negative_zero<T>(source.load(team, row, column));
      uint32_t peer = slice_of(plan, column);
      const uint32_t index = column - peer * plan.slice;
      if constexpr (!Team::kIsSpread) {
        if (peer == keeper()) {
          team.kept(index) = vector;
          return;
        }
      }
      uint32_t offset = round.inbox_offset(index, args.workspace.rank);
      if (in_switch<Team>()) peer = args.workspace.rank, offset = column * kVectorBytes;
      round.send(peer, round.row_slot(row) + offset, vector);
    });
    if (in_switch<Team>()) release_row(row);
  }

  // The block meets before it reduces its rows from `first` to `last`. False if it cannot.
  __device__ __forceinline__ bool meet_for(uint32_t first, uint32_t last) const {
    if (!in_switch<BlockTeam>()) return __syncthreads(), true;
    // A peer that awaits no sum from here may have begun its next round.
    const Plan& plan = args.plan;
    const bool owes_sums = first < plan.rows && args.workspace.rank * plan.slice < plan.vectors;
    if (owes_sums && threadIdx.x < kWarpSize) {
      acquire_row(min(last, first + (plan.rows - 1 - first) / gridDim.x * gridDim.x));
    }
    return !__syncthreads_or(round.failed());
  }

  // Sums column `index` of our slice, if there is one, and sends that to all.
  template <class Team>
  __device__ __forceinline__ void reduce(Team& team, int row, uint32_t index) const {
    const uint32_t column = args.workspace.rank * args.plan.slice + index;
    if (column >= args.plan.vectors) return;
    const int64_t inbox = round.row_slot(row) + round.inbox_offset(index, 0);
    if constexpr (Team::kIsSpread) {
      round.broadcast(sum_slot(row, column), round.sum_inbox<T, Team>(inbox));
      round.clear_inbox<Team>(inbox);
    } else if (!in_switch<Team>()) {
      const bool keeps = keeper() != kNobody;
      const uint4 sum =
          round.sum_inbox<T, Team>(inbox, keeper(), keeps ? team.kept(index) : uint4{});
      round.broadcast(sum_slot(row, column), sum, keeper());
      round.clear_inbox<Team>(inbox, keeper());
      if (keeps) team.kept(index) = sum;
    } else {
      const uint4 sum = round.sum_in_switch<T>(round.row_slot(row) + column * kVectorBytes);
      round.broadcast(sum_slot(row, column), sum);
    }
  }

  template <class Team>
  __device__ __forceinline__ uint4 receive(Team& team, int row, uint32_t column) const {
    if constexpr (!Team::kIsSpread) {
      const uint32_t index = column - args.workspace.rank * args.plan.slice;
      if (keeper() != kNobody && index < args.plan.slice) return team.kept(index);
    }
    const auto owner = [&] { return slice_of(args.plan, column); };
    const uint4 sum = round.take<Team>(owner, kSum, sum_slot(row, column));
    if (in_switch<Team>()) round.clear<Team>(round.row_slot(row) + column * kVectorBytes);
    return sum;
  }

  // This rank, if it keeps its own slice out of the buffer.
  __device__ __forceinline__ int keeper() const {
    return args.plan.kept_rows > 0 ? args.workspace.rank : kNobody;
  }

  // In-switch rounds are never spread.
  template <class Team>
  __device__ __forceinline__ bool in_switch() const {
    return !Team::kIsSpread && args.plan.transport == Transport::kInSwitch;
  }

  __device__ __forceinline__ int64_t sum_slot(int row, uint32_t column) const {
    return round.row_slot(row) + (args.workspace.ranks * args.plan.slice + column) * kVectorBytes;
  }

  // One for each block and sender: the round's number, and one more than the last row sent.
  __device__ __forceinline__ uint64_t* flag(int receiver, int sender) const {
    return round.peers().at<uint64_t>(receiver, args.workspace.flags) +
           blockIdx.x * args.workspace.ranks + sender;
  }

  __device__ __forceinline__ void release_row(int row) const {
    // After this barrier, the release covers the stores of every row thread.
    if (any_row_thread(args.plan, round.failed())) return;
#pragma unroll 1
    for (int peer = threadIdx.x; peer < args.workspace.ranks; peer += args.plan.row_threads) {
      ptx::st_release_sys(flag(peer, args.workspace.rank), round.number() << kRowBits | (row + 1));
    }
  }

  __device__ __forceinline__ void acquire_row(int row) const {
#pragma unroll 1
    for (int peer = lane(); peer < args.workspace.ranks; peer += kWarpSize) {
      round.await(peer, kContribution, [&] {
        const uint64_t seen = ptx::ld_flag_relaxed_sys(flag(args.workspace.rank, peer));
        const uint64_t rows_sent = seen - (round.number() << kRowBits);
        return rows_sent > row && rows_sent < 1 << kRowBits;
      });
    }
    ptx::fence_acquire_sys();
    fence_proxy_alias();  // The rows were written by their unicast addresses.
  }
};

}  // namespace allreduce
