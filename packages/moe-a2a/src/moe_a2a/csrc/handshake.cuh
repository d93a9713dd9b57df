// What every protocol says to every peer in every phase, whatever it does with the rows.
//
//   header  A relaxed word, sent at once: round, token count and a signature of the step's shape.
//           Ranks that disagree find out here, even if they chose different protocols.
//   flag    A released word: round and progress. Whoever acquires it knows at least that the
//           sender has finished all its earlier kernels.
//
// No kernel ends before it has every peer's flag. So a rank is never more than one phase ahead of
// a peer, and what it writes in dispatch n+1 (or combine n+1) the peer has finished reading in
// dispatch n (or combine n). That makes single buffers safe in any sequence of protocols.
#pragma once

#include "warps.cuh"

namespace moe_a2a {

constexpr int kProgressBits = 20;
constexpr int kAllDone = (1 << kProgressBits) - 1;
constexpr int kFailed = -1;

// The number of this round between this rank and `peer`, or zero if the peer takes no part.
__device__ __forceinline__ uint64_t round_with(const DispatchArgs& args, int peer) {
  const Control& control = *args.step.control;
  const uint64_t next = control.finished_rounds[peer] + 1;
  return (control.active[peer / 32] & args.mask[peer / 32]) >> peer % 32 & 1 ? next : 0;
}

__device__ __forceinline__ uint64_t round_with(const CombineArgs& args, int peer) {
  return args.step.control->open_rounds[peer];
}

// Whether an earlier kernel has failed. A cached load will do, and spares L2 a crowd.
__device__ __forceinline__ bool failed_earlier(const Step& step) {
  return *step.watchdog.tripped != 0;
}

// A whole warp calls each method; lane i speaks to peers i, i + 32 and so on.
template <class Args>
class Handshake {
 public:
  static constexpr Phase kPhase = std::is_same_v<Args, DispatchArgs> ? kDispatch : kCombine;

  __device__ explicit Handshake(const Args& args)
      : args_(args),
        step_(args.step),
        failed_(failed_earlier(args.step)),
        first_round_(round_with(args, lane())) {}

  __device__ __forceinline__ bool failed() const { return failed_; }

  // As round_with, but zero for all once the workspace has failed. `peer % 32` is the lane.
  __device__ __forceinline__ uint64_t round(int peer) const {
    if (failed_ || peer >= step_.ranks()) return 0;
    return peer < kWarpSize ? first_round_ : round_with(args_, peer);
  }

  template <class Action>
  __device__ __forceinline__ void for_each_peer(Action action) const {
    for (int peer = lane(); peer < step_.ranks(); peer += kWarpSize) {
      if (const uint64_t number = round(peer)) action(peer, number);
    }
    __syncwarp();
  }

  // One warp of the grid calls this: it sends the headers and moves the round on.
  __device__ __forceinline__ void open(Protocol protocol) const {
    Control& control = *step_.control;
    for_each_peer([&](int peer, uint64_t round) {
      const uint64_t header = round << 56 | uint64_t(step_.tokens) << 32 | step_.signature;
      ptx::st_relaxed_sys(&step_.peers.at<Control>(peer, 0)->headers[kPhase][step_.rank], header);
      if (kPhase == kCombine) control.finished_rounds[peer] = round;
    });
    if (kPhase == kDispatch) {
      for (int peer = lane(); peer < step_.ranks(); peer += kWarpSize) {
        control.open_rounds[peer] = round(peer);
      }
    }
    if (lane() == 0) count(&control.steps[kPhase][protocol], 1);
  }

  // False if a peer is missing or disagrees.
  __device__ __forceinline__ bool await_headers() const {
    bool agreed = !failed_;
    int most_tokens = 0;
    for_each_peer([&](int peer, uint64_t round) {
      uint64_t header;
      // Headers are rewritten every round, so the round's lowest byte tells new from old.
      agreed &= wait(peer, round, [&] {
        header = ptx::ld_relaxed_sys(&step_.control->headers[kPhase][peer]);
        return header >> 56 == (round & 0xff);
      });
      if (agreed && static_cast<uint32_t>(header) != step_.signature) {
        step_.watchdog.trip(Fault::kMismatch, {peer, kPhase, round});
        agreed = false;
      }
      if (agreed) most_tokens = max(most_tokens, static_cast<int>(header >> 32 & 0xffffff));
    });
    if (kPhase == kDispatch && is_first_block()) {
      most_tokens = __reduce_max_sync(kWholeWarp, most_tokens);
      if (lane() == 0) step_.control->most_tokens = most_tokens;
    }
    return __all_sync(kWholeWarp, agreed);
  }

  // Publishes what this warp has done, and what its block did before their last barrier.
  __device__ __forceinline__ void release(int slot, int progress = kAllDone) const {
    __syncwarp();
    ptx::fence_release_sys();
    for_each_peer([&](int peer, uint64_t round) {
      ptx::st_relaxed_sys(step_.peers.at<uint64_t>(peer, flag_offset(slot, step_.rank)),
                          round << kProgressBits | progress);
    });
  }

  // Waits until every peer has released `progress`. Returns the least they have, or kFailed.
  __device__ __forceinline__ int acquire(int slot, int progress = kAllDone) const {
    int least = failed_ ? kFailed : kAllDone;
    for_each_peer([&](int peer, uint64_t round) {
      uint64_t reached;  // Above kAllDone if the flag is of another round.
      const bool arrived = wait(peer, round, [&] {
        const uint64_t flag = ptx::ld_relaxed_sys(step_.local<uint64_t>(flag_offset(slot, peer)));
        reached = flag - (round << kProgressBits);
        return reached >= progress && reached <= kAllDone;
      });
      least = min(least, arrived ? static_cast<int>(reached) : kFailed);
    });
    ptx::fence_acquire_sys();
    return __reduce_min_sync(kWholeWarp, least);
  }

  // A bounded wait. The first block charges the time to the peer, to show up a straggler.
  template <class Ready>
  __device__ __forceinline__ bool wait(int peer, uint64_t round, Ready ready) const {
    uint64_t started = 0;
    return step_.watchdog.wait({peer, kPhase, round}, [&] {
      const bool arrived = ready();
      if (is_first_block()) {
        if (!arrived && started == 0) started = ptx::global_timer_ns();
        if (arrived && started != 0) {
          count(&step_.control->waited_ns[peer], ptx::global_timer_ns() - started);
        }
      }
      return arrived;
    });
  }

  __device__ __forceinline__ static void count(uint64_t* counter, uint64_t amount) {
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), amount);
  }

 private:
  __device__ __forceinline__ int flag_offset(int slot, int source) const {
    return step_.flags_offset + ((kPhase * kMaxBlocks + slot) * step_.ranks() + source) * 8;
  }

  const Args& args_;
  const Step& step_;
  const bool failed_;
  const uint64_t first_round_;
};

}  // namespace moe_a2a
