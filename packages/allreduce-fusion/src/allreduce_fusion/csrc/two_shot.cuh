// Two-shot all-reduce: rank i sums slice i of every row and sends that sum to all. Two crossings.
//
// Slicing by column keeps all ranks busy with any number of rows. A row of the buffer is an inbox
// for each column of our slice, then the whole row's sums. Row threads scatter and later take the
// sums; meanwhile the block's reducer threads add and forward. The thread that reads a slot empties
// it, which is all that reuse needs (see round.cuh).
//
// With in-switch reduction a rank keeps its row in its own buffer and releases a flag to all; the
// reducers acquire every rank's flag and let the switch add. A sum's arrival proves that the switch
// has read our part of it, which can then be emptied. A flag holds the round's number, and its
// sender cannot end that round before our reducers, having seen the flag, send their sums.
#pragma once

#include "round.cuh"
#include "row_team.cuh"

namespace allreduce {

template <class T>
struct TwoShot {
  static constexpr bool kHasReducers = true;
  static constexpr int kRowBits = 25;  // Of a flag. _plan.py limits the rows to match.

  const Args& args;
  Round& round;

  template <class Source>
  __device__ __forceinline__ void send(RowTeam& team, int row, Source& source) const {
    const Plan& plan = args.plan;
    team.each(plan.vectors, [&](int column) {
      const uint4 vector = without_negative_zero<T>(source.load(row, column));
      const int peer = in_switch() ? args.channel.rank : owner(column);
      const int slot =
          in_switch() ? column : round.inbox_slot(column - peer * plan.slice, args.channel.rank);
      round.send(peer, row * plan.pitch + slot, vector);
    });
    if (in_switch()) release_row(team, row);
  }

  // Run by the reducer threads of the row's blocks; `index` numbers them.
  __device__ __forceinline__ void reduce(int row, int index) const {
    const Plan& plan = args.plan;
    const int begin = args.channel.rank * plan.slice;
    const int count = min(plan.slice, plan.vectors - begin);
#pragma unroll 1
    for (int i = index; i < count; i += plan.blocks_per_row * plan.reducer_threads) {
      if (!in_switch()) {
        const int64_t inbox = row * plan.pitch + round.inbox_slot(i, 0);
        round.broadcast(sum_slot(row, begin + i), round.sum_inbox<T>(inbox));
        round.clear_inbox(inbox);
      } else if (acquire_row(row)) {
        const uint4 sum = round.sum_in_switch<T>(row * plan.pitch + begin + i);
        round.broadcast(sum_slot(row, begin + i), sum);
      }
    }
  }

  __device__ __forceinline__ uint4 receive(int row, int column) const {
    const uint4 sum = round.take(owner(column), kSum, sum_slot(row, column));
    if (in_switch()) round.clear(row * args.plan.pitch + column);
    return sum;
  }

  __device__ __forceinline__ bool in_switch() const {
    return args.plan.transport == Transport::kInSwitch;
  }

  __device__ __forceinline__ int owner(uint32_t column) const {
    return column / static_cast<uint32_t>(args.plan.slice);
  }

  __device__ __forceinline__ int64_t sum_slot(int row, int column) const {
    return row * args.plan.pitch + (args.channel.ranks * args.plan.slice + column);
  }

  // One for each block and sender: the round's number, and one more than the last row sent.
  // In-switch rounds give a row one block.
  __device__ __forceinline__ uint64_t* flag(int receiver, int sender) const {
    return round.peers().at<uint64_t>(receiver, args.channel.flags) +
           blockIdx.x * args.channel.ranks + sender;
  }

  __device__ __forceinline__ void release_row(RowTeam& team, int row) const {
    // After this barrier, the release covers the stores of every row thread.
    if (team.sync_any(round.failed())) return;
#pragma unroll 1
    for (int peer = threadIdx.x; peer < args.channel.ranks; peer += team.size()) {
      ptx::st_release_sys(flag(peer, args.channel.rank), round.number() << kRowBits | (row + 1));
    }
  }

  __device__ __forceinline__ bool acquire_row(int row) const {
#pragma unroll 1
    for (int peer = 0; peer < args.channel.ranks; ++peer) {
      round.await(peer, kContribution, [&] {
        const uint64_t seen = ptx::ld_relaxed_sys(flag(args.channel.rank, peer));
        const uint64_t rows_sent = seen - (round.number() << kRowBits);
        return rows_sent > row && rows_sent < 1 << kRowBits;
      });
    }
    ptx::fence_acq_rel_sys();
    fence_proxy_alias();  // The rows were written by their unicast addresses.
    return !round.failed();
  }
};

}  // namespace allreduce
