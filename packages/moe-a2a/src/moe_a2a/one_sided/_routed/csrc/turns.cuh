// The steps of the exchange by expert. A step is a dispatch or a combine, in any order. Its sending
// half pushes rows into the peers' inboxes and releases a flag; its waiting half reads only local
// memory. Sending waits for no peer, so the halves may be launched far apart.
//
//   banks  A rank has waited for step n - 2 before it sends step n. So each peer has sent n - 2,
//          and has therefore finished with n - 4. Four banks of inboxes and flags are then safe.
//   flags  A flag holds the step's number, a detail and a signature of its shape and handle. The
//          blocks form teams, so that there are few flags whatever the grid: the last block of a
//          team to arrive releases for all of it. Every step rewrites every flag of its bank.
//   roll   Where late ranks are left out, roll_call.cu runs before each send, and a rank has waited
//          for step n - 1 by then. A peer that answers is done with its inbox, so one bank is safe
//          for any set of ranks. Each pair then numbers its steps by its roll calls. That a rank
//          may clear its flags before it answers rests on the assumption in handshake.cuh.
#pragma once

#include "../../csrc/warps.cuh"
#include "args.cuh"

namespace moe_a2a {

// Each of a block's more than kMaxRanks threads has one. The last threads poll a flag each, since
// they have least to do.
template <Phase kPhase>
class Turn {
 public:
  __device__ Turn(const Step& step, const Schedule& schedule)
      : step_(step),
        schedule_(schedule),
        tripped_(*step.watchdog.tripped),
        counted_(mailbox().steps[blockIdx.x]) {
    if (polls()) words()[own_flag()] = word_for(schedule.ranks.divide(own_flag()).remainder);
    __syncwarp();
  }

  __device__ __forceinline__ int64_t bank_offset() const { return bank() * schedule_.bank_bytes; }
  __device__ __forceinline__ Awaited awaited(int peer) const {
    return {peer, kRollCall + 1 + kPhase, number()};
  }

  // False for all ranks once the workspace has failed.
  __device__ __forceinline__ bool takes_part(int peer) const {
    if (tripped_ != 0) return false;
    return !schedule_.calls_roll || step_.control->active[peer / 32] >> peer % 32 & 1;
  }

  __device__ __forceinline__ uint32_t number_with(int peer) const {
    return schedule_.calls_roll && peer != step_.rank ? step_.control->roll_calls[peer] : number();
  }

  // The whole block calls this, and it publishes what the block has stored. A rank that has failed
  // in this step spoils its signature, so that no peer takes its rows.
  __device__ __forceinline__ void release(Signal signal, uint32_t detail, bool may_fail) const {
    __syncthreads();
    if (!is_control_warp()) return;
    const int team = schedule_.teams.divide(blockIdx.x).remainder;
    const int last = schedule_.teams.divide(gridDim.x - 1 - team).quotient;
    bool speaks = true;
    if (last > 0) {
      speaks = lane() == 0 && ptx::arrive_acq_rel_gpu(&mailbox().arrived[signal][team], last);
      __syncwarp();
    }
    if (__any_sync(kWholeWarp, speaks)) {
      const uint64_t spoiler = may_fail && step_.watchdog.has_tripped();
      __syncwarp();
      ptx::fence_release_sys();
#pragma unroll 1
      for (int peer = lane(); peer < step_.ranks(); peer += kWarpSize) {
        const uint64_t word = words()[peer];
        if (word == kAbsent) continue;
        ptx::st_flag_relaxed_sys(flag_at(peer, signal, team),
                                 (word ^ spoiler) | uint64_t{detail} << 32);
      }
    }
    if (signal == kRowsSent) count_step();
    __syncwarp();
  }

  // In place of release(kWeightsSent): there are none, so this publishes nothing.
  __device__ __forceinline__ void say_no_weights() const {
    if (blockIdx.x < schedule_.teams.value && own_flag() < step_.ranks()) {
      const uint64_t word = words()[own_flag()];
      if (word != kAbsent) ptx::st_relaxed_sys(flag_at(own_flag(), kWeightsSent, blockIdx.x), word);
    }
    __syncwarp();
  }

  // The whole block calls this. It gets each source's detail, or zero if that takes no part.
  __device__ __forceinline__ bool acquire(Signal signal, int* details) const {
    bool agreed = tripped_ == 0;
    if (polls()) {
      const uint64_t expected = words()[own_flag()];
      uint64_t word = 0;
      if (expected != kAbsent) {
        const Awaited peer = awaited(schedule_.ranks.divide(own_flag()).remainder);
        const uint64_t* flag = &mailbox().flags[signal][bank()][own_flag()];
        const bool keeps_time =
            is_first_block() && own_flag() == peer.peer && peer.peer != step_.rank;
        agreed = step_.watchdog.timed_wait(
            peer, [&] { return (word = ptx::ld_flag_relaxed_sys(flag)) >> 56 == expected >> 56; },
            keeps_time, count_for(schedule_.waited_ns, peer.peer));
        if (agreed && static_cast<uint32_t>(word ^ expected) != 0) {
          step_.watchdog.trip(Fault::kMismatch, peer);
          agreed = false;
        }
      }
      ptx::fence_acquire_sys();
      if (own_flag() < step_.ranks()) details[own_flag()] = word >> 32 & 0xffffff;
    }
    // The host keeps the steps in order, but does not see a graph being replayed.
    if (signal == kRowsSent && own_flag() == kMaxRanks && agreed) {
      agreed = ++mailbox().finished[blockIdx.x] == number();
      if (!agreed) step_.watchdog.trip(kMisuse, awaited(step_.rank));
    }
    return __syncthreads_and(agreed);
  }

 private:
  static constexpr uint64_t kAbsent = ~uint64_t{0};

  // For each flag, what it says in this step, less the detail. The first speak for each peer.
  __device__ __forceinline__ static uint64_t* words() {
    __shared__ uint64_t words[kMaxRanks];
    return words;
  }
  __device__ __forceinline__ static int own_flag() { return blockDim.x - 1 - threadIdx.x; }
  __device__ __forceinline__ bool polls() const {
    return own_flag() < schedule_.teams.value * step_.ranks();
  }

  __device__ __forceinline__ Mailbox& mailbox() const {
    return *step_.local<Mailbox>(step_.flags_offset);
  }
  __device__ __forceinline__ uint64_t* flag_at(int peer, Signal signal, int team) const {
    Mailbox* theirs = step_.peers.at<Mailbox>(peer, step_.flags_offset);
    return &theirs->flags[signal][bank()][team * step_.ranks() + step_.rank];
  }

  __device__ __forceinline__ uint32_t number() const {
    return counted_ + step_.sends - schedule_.later_steps;
  }
  __device__ __forceinline__ int bank() const {
    return schedule_.calls_roll ? 0 : number() % kBanks;
  }

  // The handle's label comes from the device, so that ranks may replay different graphs.
  __device__ __forceinline__ uint64_t word_for(int peer) const {
    const uint32_t label = kPhase == kCombine ? schedule_.kept.label(peer) : 0;
    const uint32_t signature = step_.signature + label * 0x9e3779b1u;
    return takes_part(peer) ? uint64_t{number_with(peer)} << 56 | signature : kAbsent;
  }

  // Every thread of the block has read the count by now. The roll call names the step in its log.
  __device__ __forceinline__ void count_step() const {
    if (lane() == 0) mailbox().steps[blockIdx.x] = number();
    if (!is_first_block()) return;
    if (lane() == 0)
      step_.watchdog.tally->count_step(kPhase, kPhase == kDispatch ? step_.tokens : 0);
    if (!schedule_.calls_roll) return;
#pragma unroll 1
    for (int peer = lane(); peer < step_.ranks(); peer += kWarpSize) {
      step_.control->finished_rounds[peer] = number();
    }
  }

  const Step& step_;
  const Schedule& schedule_;
  const uint32_t tripped_;
  const uint32_t counted_;
};

}  // namespace moe_a2a
