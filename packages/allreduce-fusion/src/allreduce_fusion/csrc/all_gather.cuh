// All-gather by column: every rank sends its slice of a row to all. One crossing.
//
// A row of the buffer is the gathered row. The thread that reads a slot empties it, which is all
// that reuse needs (see round.cuh).
#pragma once

#include "round.cuh"
#include "row_team.cuh"

namespace allreduce {

template <class T>
struct AllGather {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;

  template <class Source>
  __device__ __forceinline__ void send(RowTeam& team, int row, Source& source) const {
    const int64_t slots = row * args.plan.pitch + args.channel.rank * args.plan.slice;
    team.each(args.plan.slice, [&](int column) {
      round.broadcast(slots + column, without_negative_zero<T>(source.load(row, column)));
    });
  }

  __device__ __forceinline__ uint4 receive(int row, int column) const {
    return round.take(column / args.plan.slice, kContribution, row * args.plan.pitch + column);
  }
};

}  // namespace allreduce
