// What every protocol says to every peer in every phase, whatever it does with the rows.
//
//   header  A relaxed word, sent at once: round, token count and a signature of the step's shape.
//           Ranks that disagree find out here, even if they chose different protocols. Whoever
//           acquires it knows that the sender's earlier kernels have ended, and sees what they
//           wrote. This assumes that what a finished kernel wrote to its own GPU's memory is
//           ordered before a peer's later system-scope access.
//   flag    A released word: round and progress. It publishes what the running kernel has stored,
//           where that does not announce itself.
//
// No kernel ends before it has every peer's header. So a rank is never more than one phase ahead of
// a peer, and what it writes in dispatch n+1 (or combine n+1) the peer has finished reading in
// dispatch n (or combine n). That makes single buffers safe in any sequence of protocols.
// regrouping.cuh extends it to a set of ranks that changes.
#pragma once

#include "warps.cuh"

namespace moe_a2a {

constexpr int kProgressBits = 20;
constexpr int kAllDone = (1 << kProgressBits) - 1;
constexpr int kFailed = -1;

// A lane's bit i stands for its peer `lane + 32 i`.
using PeerBits = uint32_t;
constexpr PeerBits kEveryPeer = ~0u;

// The progress that a flag shows, or zero if it is of another round.
__device__ __forceinline__ int progress_in(uint64_t flag, uint64_t round) {
  const uint64_t progress = flag - (round << kProgressBits);
  return progress <= kAllDone ? progress : 0;
}

// What a header says besides round and signature.
__device__ __forceinline__ uint32_t detail_of(const DispatchArgs& args) { return args.step.tokens; }
__device__ __forceinline__ uint32_t detail_of(const CombineArgs& args) { return args.stages; }

struct Headers {
  bool agreed;       // False if a peer is missing or disagrees.
  PeerBits staging;  // In combine. The rows of the other peers lie ready.
};

// The words that give the number of this round with a peer. Loading them and using them are apart,
// so that other work can start while the loads are in flight.
struct RoundWords {
  uint64_t counter;
  uint32_t active;
};

__device__ __forceinline__ RoundWords load_round(const DispatchArgs& args, int peer) {
  return {args.step.control->finished_rounds[peer], args.step.control->active[peer / 32]};
}

__device__ __forceinline__ RoundWords load_round(const CombineArgs& args, int peer) {
  return {args.step.control->open_rounds[peer]};
}

// The number of this round between this rank and `peer`, or zero if the peer takes no part.
__device__ __forceinline__ uint64_t round_of(const DispatchArgs& args, int peer, RoundWords words) {
  return (words.active & args.mask[peer / 32]) >> peer % 32 & 1 ? words.counter + 1 : 0;
}

__device__ __forceinline__ uint64_t round_of(const CombineArgs&, int, RoundWords words) {
  return words.counter;
}

template <class Args>
__device__ __forceinline__ uint64_t round_with(const Args& args, uint32_t peer) {
  return round_of(args, peer, load_round(args, peer));
}

// Whether an earlier kernel has failed. A cached load will do, and spares L2 a crowd.
__device__ __forceinline__ bool failed_earlier(const Step& step) {
  return *step.watchdog.tripped != 0;
}

// The first presence word that this lane counts. Loaded beside the handshake's, it costs no wait.
__device__ __forceinline__ uint32_t first_returns(const Step& step) {
  const int group = reversed(control_share()).first;
  const bool exists = group * kGroupTokens < step.rows.value && lane() < step.ranks();
  return exists ? *step.present(lane(), group) : 0;
}

// Counts what a combine returns to each peer: a row for each token that came from it. One warp of
// each block calls this.
__device__ __forceinline__ void count_returns(const CombineArgs& args, uint32_t first_word) {
  const Step& step = args.step;
  const Share groups = reversed(control_share());
  if (!step.sends || groups.first * kGroupTokens >= step.rows.value) return;
#pragma unroll 1
  for (int peer = lane(); peer < step.ranks(); peer += kWarpSize) {
    uint32_t rows = 0;
#pragma unroll 1
    for (int group = groups.first; group * kGroupTokens < step.rows.value; group += groups.stride) {
      const bool is_first = peer < kWarpSize && group == groups.first;
      rows += __popc(is_first ? first_word : *step.present(peer, group));
    }
    if (rows != 0) step.watchdog.tally->count_bytes(peer, uint64_t{rows} * args.wire_row_bytes);
  }
  __syncwarp();
}

// A whole warp calls each method; lane i speaks to peers i, i + 32 and so on.
template <class Args>
class Handshake {
 public:
  static constexpr Phase kPhase = std::is_same_v<Args, DispatchArgs> ? kDispatch : kCombine;

  __device__ explicit Handshake(const Args& args)
      : args_(args),
        step_(args.step),
        tripped_(*args.step.watchdog.tripped),
        first_words_(load_round(args, lane())) {}

  __device__ __forceinline__ bool failed() const { return tripped_ != 0; }

  // As round_with, but zero for all once the workspace has failed. `peer % 32` is the lane.
  __device__ __forceinline__ uint64_t round(int peer) const {
    if (failed() || peer >= step_.ranks()) return 0;
    return peer < kWarpSize ? round_of(args_, lane(), first_words_) : round_with(args_, peer);
  }

  template <class Action>
  __device__ __forceinline__ void for_each_peer(Action action) const {
    if (const uint64_t number = round(lane())) action(lane(), number);
#pragma unroll 1
    for (int base = kWarpSize; base < step_.ranks(); base += kWarpSize) {
      if (const uint64_t number = round(base + lane())) action(base + lane(), number);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void send_headers() const {
    for_each_peer([&](int peer, uint64_t round) {
      uint64_t* slot = &step_.peers.at<Control>(peer, 0)->headers[kPhase][step_.rank];
      if (peer != step_.rank) ptx::st_relaxed_sys(slot, own_header(round));
    });
  }

  // One warp of the grid calls this: it sends the headers and moves the round on.
  __device__ __forceinline__ void open(Protocol protocol) const {
    Control& control = *step_.control;
    send_headers();
    if (kPhase == kCombine) {
      for_each_peer([&](int peer, uint64_t round) {
        control.finished_rounds[peer] = round;
        control.pulling_blocks[peer] = protocol != kFence ? 0 : step_.relays ? 1 : gridDim.x;
      });
    } else {
      for (int peer = lane(); peer < step_.ranks(); peer += kWarpSize) {
        control.open_rounds[peer] = round(peer);
      }
    }
    if (lane() != 0) return;
    if (kPhase == kCombine) control.tickets = control.regrouped = 0;
    step_.watchdog.tally->count_step(kPhase, kPhase == kDispatch ? step_.tokens : 0, protocol);
  }

  // One warp of the grid `keeps_time`.
  __device__ __forceinline__ Headers await_headers(bool keeps_time = is_first_block()) const {
    bool agreed = !failed();
    int most_tokens = 0;
    PeerBits staging = 0;
    for_each_peer([&](int peer, uint64_t round) {
      uint64_t header = own_header(round);
      // Headers are rewritten every round, so the round's lowest byte tells new from old.
      const auto is_new = [&] {
        header = ptx::ld_flag_relaxed_sys(&step_.control->headers[kPhase][peer]);
        return header >> 56 == (round & 0xff);
      };
      agreed &= peer == step_.rank ||
                step_.watchdog.timed_wait({peer, kPhase, round}, is_new, keeps_time);
      if (agreed && static_cast<uint32_t>(header) != step_.signature) {
        step_.watchdog.trip(Fault::kMismatch, {peer, kPhase, round});
        agreed = false;
      }
      const int detail = agreed ? header >> 32 & 0xffffff : 0;
      most_tokens = max(most_tokens, detail);
      staging |= (detail & 1) << peer / kWarpSize;
    });
    ptx::fence_acquire_sys();
    if (kPhase == kDispatch && keeps_time) {
      most_tokens = __reduce_max_sync(kWholeWarp, most_tokens);
      if (lane() == 0) step_.control->most_tokens = most_tokens;
    }
    return {__all_sync(kWholeWarp, agreed) != 0, staging};
  }

  // Publishes what this warp has done, and what its block did before their last barrier.
  __device__ __forceinline__ void release(int slot, int progress = kAllDone) const {
    __syncwarp();
    ptx::fence_release_sys();
    for_each_peer([&](int peer, uint64_t round) {
      ptx::st_flag_relaxed_sys(
          step_.peers.at<uint64_t>(peer, step_.flag_offset(kPhase, slot, step_.rank)),
          round << kProgressBits | progress);
    });
  }

  // Waits until the `awaited` have released `progress`. Returns the least they have, or kFailed.
  __device__ __forceinline__ int acquire(int slot, int progress = kAllDone,
                                         PeerBits awaited = kEveryPeer) const {
    int least = failed() ? kFailed : kAllDone;
    for_each_peer([&](int peer, uint64_t round) {
      if (!(awaited >> peer / kWarpSize & 1)) return;
      least = min(least, await_flag(slot, peer, round, progress));
    });
    ptx::fence_acquire_sys();
    return __reduce_min_sync(kWholeWarp, least);
  }

  // Waits until every block of the `awaited` has released everything. Here lanes take blocks.
  __device__ __forceinline__ bool acquire_every_block(PeerBits awaited) const {
    bool arrived = true;
#pragma unroll 1
    for (int base = 0; base < step_.ranks(); base += kWarpSize) {
      uint32_t peers = __ballot_sync(kWholeWarp, awaited >> base / kWarpSize & 1);
      for (; peers != 0; peers &= peers - 1) {
        const int peer = base + __ffs(peers) - 1;
#pragma unroll 1
        for (int slot = lane(); slot < gridDim.x; slot += kWarpSize) {
          arrived &= await_flag(slot, peer, round_with(args_, peer), kAllDone) != kFailed;
        }
      }
    }
    ptx::fence_acquire_sys();
    return __all_sync(kWholeWarp, arrived);
  }

 private:
  __device__ __forceinline__ uint64_t own_header(uint64_t round) const {
    return round << 56 | uint64_t{detail_of(args_)} << 32 | step_.signature;
  }

  __device__ __forceinline__ int await_flag(int slot, int peer, uint64_t round, int wanted) const {
    const uint64_t* flag = step_.local<uint64_t>(step_.flag_offset(kPhase, slot, peer));
    int progress;
    const bool arrived = step_.watchdog.wait({peer, kPhase, round}, [&] {
      return (progress = progress_in(ptx::ld_flag_relaxed_sys(flag), round)) >= wanted;
    });
    return arrived ? progress : kFailed;
  }

  const Args& args_;
  const Step& step_;
  const uint32_t tripped_;
  const RoundWords first_words_;
};

}  // namespace moe_a2a
