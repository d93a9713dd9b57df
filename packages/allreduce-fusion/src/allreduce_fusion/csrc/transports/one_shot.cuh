// One-shot all-reduce: every rank sends its row to all, and each sums what it got. One crossing.
//
// A row of the buffer is an inbox for every column. The thread that reads a slot empties it, which
// is all that reuse needs (see round.cuh).
//
// Of two ranks, each keeps its own row in a register or in its block's ring, and the buffer holds
// only the other's. One rounded addition gives the bits of the FP32 sum, whose significand is more
// than twice as long.
#pragma once

#include "../round.cuh"
#include "../row_team.cuh"

namespace allreduce {

template <class T>
struct OneShot {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;
  mutable uint4 own_vector = {};

  // What a round sends to one rank.
  __device__ __forceinline__ int64_t vectors_for(int) const {
    return int64_t{args.plan.rows} * args.plan.vectors;
  }

  template <class Team, class Source>
  __device__ __forceinline__ void send(Team& team, int row, Source& source) const {
    team.each(args.plan.vectors, [&](uint32_t column) {
      const uint4 vector = without_negative_zero<T>(source.load(team, row, column));
      if (is_pair()) {
        kept(team, column) = vector;
        return round.send(partner(), round.row_slot(row) + column * kVectorBytes, vector);
      }
      round.broadcast(round.row_slot(row) + round.inbox_offset(column, args.workspace.rank),
                      vector);
    });
  }

  template <class Team>
  __device__ __forceinline__ uint4 receive(Team& team, int row, uint32_t column) const {
    if (is_pair()) {
      const int64_t slot = round.row_slot(row) + column * kVectorBytes;
      const uint4 theirs = round.take<Team>([&] { return partner(); }, kContribution, slot);
      return add_vectors<T>(kept(team, column), theirs);
    }
    const int64_t inbox = round.row_slot(row) + round.inbox_offset(column, 0);
    const uint4 sum = round.sum_inbox<T, Team>(inbox);
    round.clear_inbox<Team>(inbox);
    return sum;
  }

  __device__ __forceinline__ bool is_pair() const { return args.plan.kept_rows > 0; }
  __device__ __forceinline__ int partner() const { return args.workspace.rank ^ 1; }

  __device__ __forceinline__ uint4& kept(const SpreadTeam&, uint32_t) const { return own_vector; }
  __device__ __forceinline__ uint4& kept(const BlockTeam& team, uint32_t column) const {
    return team.kept(column);
  }
};

}  // namespace allreduce
