// What the kernels of a workspace count. It lies in device memory, and counters.py reads it.
//
// Kernels only add to it, and wait for no answer. A release fence would wait for those additions,
// so they are best made after it, and by a warp that has nothing else to do.
#pragma once

#include <mnnvl/ptx.cuh>

namespace mnnvl {

struct Tally {
  static constexpr int kSteps = 4, kProtocols = 8, kPeers = 256;

  uint64_t steps[kSteps][kProtocols];
  uint64_t rows[kPeers];
  uint64_t bytes[kPeers];
  uint64_t waited_ns[kPeers];
  uint64_t tokens;

  // One thread of the grid calls this. Only one step of a round counts this rank's tokens.
  __device__ __forceinline__ void count_step(int step, uint32_t own_tokens, int protocol = 0) {
    add(&steps[step][protocol], 1);
    if (own_tokens != 0) add(&tokens, own_tokens);
  }

  // Tokens that were dispatched to `peer`.
  __device__ __forceinline__ void count_rows(int peer, uint32_t count) { add(&rows[peer], count); }

  // Payload that went to `peer`, in any phase.
  __device__ __forceinline__ void count_bytes(int peer, uint64_t count) {
    add(&bytes[peer], count);
  }

  __device__ __forceinline__ static void add(uint64_t* counter, uint64_t amount) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount));
  }
};

// Times one wait by its polls that miss. The one that succeeds reads no clock, and neither do the
// first few, which last about as long as a link's latency. A long wait is counted as it goes on.
class WaitClock {
 public:
  // The time is added to `counter`, and to `also` unless that is null.
  __device__ WaitClock(uint64_t* counter, uint64_t* also) : counter_(counter), also_(also) {}

  __device__ __forceinline__ void note_miss() {
    if (++misses_ < kFreeMisses) return;
    now_ = ptx::global_timer_low_ns();
    if (misses_ == kFreeMisses) counted_until_ = now_;
    if (misses_ % kMissesPerCount == 0) count();
  }

  __device__ __forceinline__ void count() {
    const int32_t ns = now_ - counted_until_;  // The clock can be set back.
    counted_until_ = now_;
    if (ns <= 0) return;
    Tally::add(counter_, ns);
    if (also_ != nullptr) Tally::add(also_, ns);
  }

 private:
  static constexpr uint32_t kFreeMisses = 4, kMissesPerCount = 64;

  uint64_t* const counter_;
  uint64_t* const also_;
  uint32_t misses_ = 0;
  uint32_t now_ = 0;
  uint32_t counted_until_ = 0;
};

}  // namespace mnnvl
