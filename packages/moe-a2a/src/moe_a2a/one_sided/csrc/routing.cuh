// Where tokens go, and how a receiver learns which of its rows hold one.
//
// For every 16 tokens a source sends each peer one presence word: the round and a bitmap. The word
// validates itself, so it needs no fence, and alternates between two banks by the round's parity.
// The receiver marks the empty rows with the invalid id; the source writes only the others.
#pragma once

#include "regrouping.cuh"

namespace moe_a2a {

using DispatchHandshake = Handshake<DispatchArgs>;

// The rank that holds an expert, or -1.
__device__ __forceinline__ int owner_of(const DispatchArgs& args, int expert) {
  const int boundary = args.larger_ranks * args.larger_share.value;
  const int owner = expert < boundary
                        ? args.larger_share.divide(expert).quotient
                        : args.larger_ranks + args.smaller_share.divide(expert - boundary).quotient;
  return static_cast<uint32_t>(expert) < static_cast<uint32_t>(args.experts) ? owner : -1;
}

// Routes a token with a whole warp: lane k holds its pick k. Constructing it only starts the
// loads, so do that before loading the row, and use it after.
class Route {
 public:
  __device__ Route(const DispatchArgs& args, int token)
      : args_(args),
        pick_(args.id(token, min(lane(), args.step.top_k() - 1))),
        active_(args.step.control->active[lane() % (kMaxRanks / 32)]),
        tripped_(*args.step.watchdog.tripped) {}

  __device__ __forceinline__ int pick() const { return pick_; }

  // Calls action(rank), with the whole warp, once for each active rank that the picks name.
  template <class Action>
  __device__ __forceinline__ void for_each_destination(Action action) const {
    const int owner = tripped_ != 0 ? -1 : owner_of(args_, pick_);
    int word = 0;
    do {
      uint32_t ranks = __reduce_or_sync(kWholeWarp, owner >> 5 == word ? 1u << (owner & 31) : 0);
      for (ranks &= __shfl_sync(kWholeWarp, active_, word) & args_.mask[word]; ranks != 0;) {
        const uint32_t bit = 31 - __clz(ranks);
        ranks ^= 1u << bit;
        action(word * 32 + bit);
      }
    } while (++word * 32 < args_.step.ranks());
  }

 private:
  const DispatchArgs& args_;
  const int pick_;
  const uint32_t active_;
  const uint32_t tripped_;
};

struct PresenceWord {
  uint64_t bits;

  __device__ static int64_t offset(const DispatchArgs& args, int source, int group,
                                   uint64_t round) {
    return args.route_inbox_offset + ((source * args.step.groups + group) * 2 + (round & 1)) * 8;
  }
  __device__ static PresenceWord poll(const DispatchArgs& args, int source, int group,
                                      uint64_t round) {
    return {ptx::ld_relaxed_sys(args.step.local<uint64_t>(offset(args, source, group, round)))};
  }
  __device__ bool is_of(uint64_t round) const { return (bits ^ round << 16) >> 16 == 0; }
  __device__ uint32_t tokens() const { return bits & 0xffff; }
};

// Sends the presence words, and keeps each token's targets for combine. Lane i has token i.
__device__ __forceinline__ void announce_routes(const DispatchArgs& args,
                                                const DispatchHandshake& handshake, Share share) {
  const Step& step = args.step;
  for (int group = share.first; group * kGroupTokens < step.rows.value; group += share.stride) {
    const int token = group * kGroupTokens + lane();
    const bool has_token = lane() < kGroupTokens && token < step.tokens;
    int target_count = 0;
    for (int base = 0; base < step.ranks(); base += kWarpSize) {
      uint32_t owners = 0;
      if (has_token) {
#pragma unroll 4
        for (int k = 0; k < step.top_k(); ++k) {
          const uint32_t bit = owner_of(args, args.id(token, k)) - base;
          owners |= bit < 32 ? 1u << bit : 0;
        }
      }
      const int peer = base + lane();
      const uint64_t round = handshake.round(peer);
      owners &= __ballot_sync(kWholeWarp, round != 0);
      uint32_t tokens = 0;
#pragma unroll 4
      for (int bit = 0; bit < min(step.ranks() - base, kWarpSize); ++bit) {
        const uint32_t column = __ballot_sync(kWholeWarp, owners >> bit & 1);
        if (bit == lane()) tokens = column;
      }
      if (round != 0) {
        const int64_t offset = PresenceWord::offset(args, step.rank, group, round);
        ptx::st_relaxed_sys(step.peers.at<uint64_t>(peer, offset), round << 16 | tokens);
        if (const uint32_t rows = __popc(tokens)) {
          step.watchdog.tally->count_rows(peer, rows);
          step.watchdog.tally->count_bytes(peer, uint64_t{rows} * args.token_bytes);
        }
      }
      for (; owners != 0; owners &= owners - 1) {
        step.targets(token)[target_count++] = base + __ffs(owners) - 1;
      }
    }
    if (has_token && target_count < step.max_targets()) step.targets(token)[target_count] = -1;
  }
}

// The tokens of a group that `source` sent here: none if it is masked or missing.
__device__ __forceinline__ uint32_t await_presence(const DispatchArgs& args, int source,
                                                   int group) {
  const uint64_t round = round_with(args, source);
  if (round == 0 || failed_earlier(args.step)) return 0;
  PresenceWord word;
  const bool arrived = args.step.watchdog.wait({source, kDispatch, round}, [&] {
    word = PresenceWord::poll(args, source, group, round);
    return word.is_of(round);
  });
  return arrived ? word.tokens() : 0;
}

// Gives the rows of a group that hold no token the invalid id. Two lanes share a row.
__device__ __forceinline__ void mark_empty_rows(const Step& step, int32_t* ids, int invalid_id,
                                                int source, int group, uint32_t present) {
  const int token = group * kGroupTokens + lane() / 2;
  if (token >= step.rows.value || (present >> lane() / 2 & 1)) return;
  int32_t* row = ids + step.row(source, token) * step.top_k();
  for (int k = lane() % 2; k < step.top_k(); k += 2) row[k] = invalid_id;
}

// Awaits the presence words, keeps them for combine and marks the empty rows.
__device__ __forceinline__ void receive_routes(const DispatchArgs& args, Share share) {
  const Step& step = args.step;
  const int words = ceil_div(step.rows.value, kGroupTokens) * step.ranks();
  for (int word = share.first; word < words; word += share.stride) {
    const int source = word % step.ranks(), group = word / step.ranks();
    const uint32_t present = await_presence(args, source, group);
    if (lane() == 0) *step.present(source, group) = present;
    if (args.ids_offset >= 0) {
      int32_t* ids = step.local<int32_t>(args.ids_offset);
      mark_empty_rows(step, ids, args.invalid_id, source, group, present);
    }
  }
}

// Load-balancing statistics go to every rank. The calling warp's release must follow.
__device__ __forceinline__ void send_statistics(const DispatchArgs& args) {
  const Step& step = args.step;
  for (int index = lane(); index < args.stats_count; index += kWarpSize) {
    const int32_t value = args.stats[index];
    for (int peer = 0; peer < step.ranks(); ++peer) {
      if (!failed_earlier(step) && round_with(args, peer) != 0) {
        step.peers.at<int32_t>(peer, args.stats_offset)[step.rank * args.stats_count + index] =
            value;
      } else {
        step.local<int32_t>(args.stats_offset)[peer * args.stats_count + index] = 0;
      }
    }
  }
}

// The part of the control warps in a dispatch whose rows announce their own arrival. Statistics do
// not, so they alone need a flag.
__device__ __forceinline__ void shake_hands_beside_rows(const DispatchArgs& args,
                                                        Protocol protocol) {
  const DispatchHandshake handshake(args);
  const Share share = control_share();
  const bool has_statistics = args.stats_count > 0 && is_last_block();
  if (args.step.sends) {
    if (is_first_block()) handshake.open(protocol);
    announce_routes(args, handshake, reversed(share));
    if (has_statistics) send_statistics(args), handshake.release(kGridSlot);
  }
  if (args.step.waits) {
    if (is_first_block()) handshake.await_headers(), await_leavers(args.step, handshake);
    // The first block has enough to do, so it comes last.
    receive_routes(args, {is_first_block() ? share.stride - 1 : share.first - 1, share.stride});
    if (has_statistics) handshake.acquire(kGridSlot);
  }
}

}  // namespace moe_a2a
