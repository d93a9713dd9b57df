// One-shot all-reduce: every rank sends its row to all, and each sums what it got. One crossing.
//
// A row of the buffer is an inbox for every column. The thread that reads a slot empties it, which
// is all that reuse needs (see round.cuh).
#pragma once

#include "../round.cuh"
#include "../row_team.cuh"

namespace allreduce {

template <class T>
struct OneShot {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;

  template <class Team, class Source>
  __device__ __forceinline__ void send(Team& team, int row, Source& source) const {
    team.each(args.plan.vectors, [&](uint32_t column) {
      const uint4 vector = without_negative_zero<T>(source.load(team, row, column));
      round.broadcast(round.row_slot(row) + round.inbox_offset(column, args.workspace.rank),
                      vector);
    });
  }

  template <class Team>
  __device__ __forceinline__ uint4 receive(Team&, int row, uint32_t column) const {
    const int64_t inbox = round.row_slot(row) + round.inbox_offset(column, 0);
    const uint4 sum = round.sum_inbox<T, Team>(inbox);
    round.clear_inbox<Team>(inbox);
    return sum;
  }
};

}  // namespace allreduce
