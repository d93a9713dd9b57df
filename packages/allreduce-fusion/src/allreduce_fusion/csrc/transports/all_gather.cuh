// All-gather by column: every rank sends its slice of a row to all. One crossing.
//
// A row of the buffer is the gathered row. The thread that reads a slot empties it, which is all
// that reuse needs (see round.cuh).
#pragma once

#include "../round.cuh"
#include "../row_team.cuh"

namespace allreduce {

template <class T>
struct AllGather {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;

  // What a round sends to one rank.
  __device__ __forceinline__ int64_t vectors_for(int) const {
    return int64_t{args.plan.rows} * args.plan.slice;
  }

  template <class Team, class Source>
  __device__ __forceinline__ void send(Team& team, int row, Source& source) const {
    // Without multicast every thread takes one column to one peer, so that none is idle and polls.
    const Plan& plan = args.plan;
    const bool multicast = args.workspace.multicast;
    team.each(multicast ? plan.slice : plan.vectors, [&](uint32_t item) {
      const uint32_t peer = slice_of(plan, item), column = item - peer * plan.slice;
      const uint4 vector = without_negative_zero<T>(source.load(team, row, column));
      const int64_t target = slot(row, args.workspace.rank * plan.slice + column);
      multicast ? round.broadcast(target, vector) : round.send(peer, target, vector);
    });
  }

  template <class Team>
  __device__ __forceinline__ uint4 receive(Team&, int row, uint32_t column) const {
    const auto sender = [&] { return slice_of(args.plan, column); };
    return round.take<Team>(sender, kContribution, slot(row, column));
  }

  __device__ __forceinline__ int64_t slot(int row, uint32_t column) const {
    return round.row_slot(row) + column * kVectorBytes;
  }
};

}  // namespace allreduce
