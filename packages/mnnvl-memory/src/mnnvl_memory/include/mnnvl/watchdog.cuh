// Bounded waits. The first fault of a workspace is recorded where the host can read it, and is
// sticky: every other wait, in this kernel and in later ones, then gives up. Nothing traps.
// faults.py is the host's half.
#pragma once

#include <mnnvl/ptx.cuh>
#include <mnnvl/tally.cuh>

namespace mnnvl {

enum class Fault : uint32_t { kTimeout = 1, kMismatch = 2, kTransfer = 3 };

struct FaultRecord {
  uint32_t kind;
  int32_t peer;
  int32_t phase;
  uint64_t round;
  uint64_t late;  // A wait that has passed warn_ns, in one word so that any thread may write it.
  uint64_t left_out;  // Likewise, a wait that has ended by going on without the peer.
};

// What a wait is for, as the error will name it.
struct Awaited {
  int peer;
  int phase;
  uint64_t round;

  __device__ uint64_t word() const { return round << 16 | phase << 12 | (peer + 1); }
};

struct Watchdog {
  uint32_t* tripped;    // Device memory.
  FaultRecord* record;  // Pinned host memory.
  uint64_t timeout_ns;
  uint64_t warn_ns;  // A longer wait is reported, and goes on.
  Tally* tally;

  // Threads of one block can get different answers: vote before a barrier depends on it.
  __device__ bool has_tripped() const { return ptx::ld_relaxed_gpu(tripped) != 0; }

  __device__ void trip(Fault kind, Awaited awaited) const {
    if (atomicExch(tripped, 1) != 0) return;
    record->peer = awaited.peer;
    record->phase = awaited.phase;
    record->round = awaited.round;
    ptx::st_release_sys(&record->kind, static_cast<uint32_t>(kind));
  }

  __device__ void report_late(Awaited awaited) const {
    ptx::st_relaxed_sys(&record->late, awaited.word());
    __nanosleep(1'000'000);  // The record is across PCIe, and a whole grid may be waiting.
  }

  __device__ void report_left_out(Awaited awaited) const {
    ptx::st_relaxed_sys(&record->left_out, awaited.word());
  }

  // Spins until ready() holds. False if the time ran out or the workspace has failed.
  template <class Ready>
  __device__ __forceinline__ bool wait(Awaited awaited, Ready ready) const {
    constexpr uint32_t kPollsPerClockRead = 64;
    uint64_t started = 0;
    for (uint32_t polls = 1; !ready(); ++polls) {
      if (polls % kPollsPerClockRead != 0) continue;
      if (has_tripped()) return false;
      const uint64_t now = ptx::global_timer_ns();
      if (started == 0) started = now;
      const int64_t waited = now - started;  // The clock can be set back.
      if (waited > static_cast<int64_t>(timeout_ns)) {
        trip(Fault::kTimeout, awaited);
        return false;
      }
      if (waited > static_cast<int64_t>(warn_ns)) report_late(awaited);
    }
    return true;
  }

  // The same, and if this thread `counts`, the time is charged to the peer and added to `also`.
  // Of the threads that wait for one peer at once, only one may count.
  template <class Ready>
  __device__ __forceinline__ bool timed_wait(Awaited awaited, Ready ready, bool counts = true,
                                             uint64_t* also = nullptr) const {
    WaitClock clock(&tally->waited_ns[awaited.peer], also);
    const bool arrived = wait(awaited, [&] {
      if (ready()) return true;
      if (counts) clock.note_miss();
      return false;
    });
    clock.count();
    return arrived;
  }
};

// Whether a growing counter has reached `target`, also across a wrap.
__device__ __forceinline__ bool reached(uint64_t counter, uint64_t target) {
  return static_cast<int64_t>(counter - target) >= 0;
}

}  // namespace mnnvl
