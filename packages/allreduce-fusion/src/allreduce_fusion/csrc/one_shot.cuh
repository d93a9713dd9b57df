// One-shot all-reduce: every rank sends its row to all, and each sums what it got. One crossing.
//
// A row of the buffer is an inbox for every column. The thread that reads a slot empties it, which
// is all that reuse needs (see round.cuh).
#pragma once

#include "round.cuh"
#include "row_team.cuh"

namespace allreduce {

template <class T>
struct OneShot {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;

  template <class Source>
  __device__ __forceinline__ void send(RowTeam& team, int row, Source& source) const {
    team.each(args.plan.vectors, [&](int column) {
      round.broadcast(row * args.plan.pitch + round.inbox_slot(column, args.channel.rank),
                      without_negative_zero<T>(source.load(row, column)));
    });
  }

  __device__ __forceinline__ uint4 receive(int row, int column) const {
    const int64_t inbox = row * args.plan.pitch + round.inbox_slot(column, 0);
    const uint4 sum = round.sum_inbox<T>(inbox);
    round.clear_inbox(inbox);
    return sum;
  }
};

}  // namespace allreduce
