// Reduce-scatter by token: every rank sends each row to its owner, which sums. One crossing.
//
// Row i of the round stands for row i of every share, so a team sends to all peers and waits only
// for the same team of each. A rank's own part is added straight from its input.
//
// A row of the buffer is an inbox for every column. The thread that reads a slot empties it, and
// nothing is sent for a row that a share lacks, which is all that reuse needs (see round.cuh).
#pragma once

#include "../round.cuh"
#include "../shares.cuh"

namespace allreduce {

template <class T>
struct ScatterRows {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;

  // What a round sends to one rank.
  __device__ __forceinline__ int64_t vectors_for(int peer) const {
    return int64_t{Shares(args).size(peer)} * args.plan.vectors;
  }

  template <class Team, class Source>
  __device__ __forceinline__ void send(Team& team, int row, Source& source) const {
    const Shares shares(args);
    const int rank = args.workspace.rank, ranks = args.workspace.ranks;
    // Each rank starts with its next neighbour, so that no receiver has all the first stores.
    const auto owner_at = [&](int distance) {
      const int owner = rank + distance - (rank + distance >= ranks ? ranks : 0);
      return distance < ranks && row < shares.size(owner) ? owner : kNobody;
    };
    team.each(args.plan.vectors, [&](uint32_t column) {
      const int64_t slot = round.row_slot(row) + round.inbox_offset(column, rank);
#pragma unroll 1
      for (int first = 1; first < ranks; first += Team::kBatch) {
        uint4 vectors[Team::kBatch] = {};
#pragma unroll
        for (int i = 0; i < Team::kBatch; ++i) {
          const int owner = owner_at(first + i);
          if (owner != kNobody) vectors[i] = source.load(team, shares.token(owner, row), column);
        }
#pragma unroll
        for (int i = 0; i < Team::kBatch; ++i) {
          const int owner = owner_at(first + i);
          if (owner != kNobody) round.send(owner, slot, without_negative_zero<T>(vectors[i]));
        }
      }
    });
  }

  template <class Team>
  __device__ __forceinline__ uint4 receive(Team& team, int row, uint32_t column) const {
    const int rank = args.workspace.rank;
    const uint4 own = Rows<T>{args}.load(team, Shares(args).token(rank, row), column);
    const int64_t inbox = round.row_slot(row) + round.inbox_offset(column, 0);
    const uint4 sum = round.sum_inbox<T, Team>(inbox, rank, own);
    round.clear_inbox<Team>(inbox, rank);
    return sum;
  }
};

}  // namespace allreduce
