// All-gather by token: every rank sends the rows of its share to all. One crossing.
//
// Every bit must arrive, since a norm can be -0.0 and quantised rows are not numbers. So a word
// that looks empty travels as the next integer, the stand-in. A vector that then holds a stand-in,
// for either reason, is followed by a correction in a slot of its own: what to take from each word.
// A correction announces itself too, and both ends know from the vector whether there is one.
//
// A row of the buffer is the row, then room for its corrections. The thread that reads a slot
// empties it, which is all that reuse needs (see round.cuh).
#pragma once

#include "../round.cuh"
#include "../shares.cuh"

namespace allreduce {

struct GatherRows {
  static constexpr bool kHasReducers = false;

  const Args& args;
  Round& round;

  // What a round sends to one rank.
  __device__ __forceinline__ int64_t vectors_for(int) const {
    return int64_t{Shares(args).size(args.workspace.rank)} * args.plan.vectors;
  }

  template <class Team, class Source>
  __device__ __forceinline__ void send(Team& team, int index, Source& source) const {
    const InTurn from(args, index);
    if (from.rank != args.workspace.rank) return;
    team.each(args.plan.vectors, [&](uint32_t column) {
      const uint4 v = source.load(team, from.row, column);
      const uint4 added = {v.x == kEmptyWord, v.y == kEmptyWord, v.z == kEmptyWord,
                           v.w == kEmptyWord};
      const uint4 sent = {v.x + added.x, v.y + added.y, v.z + added.z, v.w + added.w};
      round.broadcast(slot(index, column), sent);
      if (has_stand_in(sent)) round.broadcast(correction_slot(index, column), added);
    });
  }

  template <class Team>
  __device__ __forceinline__ uint4 receive(Team&, int index, uint32_t column) const {
    const auto sender = [&] { return InTurn(args, index).rank; };
    const uint4 sent = round.take<Team>(sender, kContribution, slot(index, column));
    if (!has_stand_in(sent)) return sent;
    const uint4 added = round.take<Team>(sender, kContribution, correction_slot(index, column));
    if (round.failed()) return splat(kNanWord);
    return {sent.x - added.x, sent.y - added.y, sent.z - added.z, sent.w - added.w};
  }

  // Of a vector with no empty word, among which the stand-in is the smallest.
  __device__ __forceinline__ static bool has_stand_in(uint4 sent) {
    return smallest_word(sent) == static_cast<int>(kEmptyWord + 1);
  }

  __device__ __forceinline__ int64_t slot(int index, uint32_t column) const {
    return round.row_slot(index) + column * kVectorBytes;
  }

  __device__ __forceinline__ int64_t correction_slot(int index, uint32_t column) const {
    return slot(index, column) + args.plan.pitch / 2;
  }
};

}  // namespace allreduce
