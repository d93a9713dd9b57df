// What the two-sided kernels share: the workspace, work tickets and waits. _layout.py mirrors the
// structs and places them.
#pragma once

#include <mnnvl/peers.cuh>
#include <mnnvl/watchdog.cuh>

namespace two_sided {

using namespace mnnvl;

constexpr int kMaxRanks = MAX_RANKS;
constexpr int kSlots = SLOTS_PER_FIFO;
constexpr int kVectorBytes = sizeof(uint4);
constexpr int kSlotVectors = SLOT_BYTES / kVectorBytes;
static_assert((kSlots & (kSlots - 1)) == 0, "slot numbers must survive a counter's wrap");

enum Phase : int32_t { kDispatch, kCombine, kTransfer };

// The start of a rank's workspace.
struct Control {
  // Ticket counters: see draw_ticket.
  uint64_t route_tickets;
  uint64_t send_tickets;
  uint64_t receive_tickets;
  uint8_t after_tickets[104];  // Padding keeps polled words off the lines that others write.
  // Written by a peer that has found a mismatch: its rank plus one.
  uint32_t objector;
  uint8_t after_objector[124];
  // Written by each peer: the round in the high half, the rows it will send in the low half.
  uint64_t announced[kMaxRanks];
  uint8_t active[kMaxRanks];
};

// What a sender believes its message to be.
struct Stamp {
  uint64_t signature;
  uint32_t rows;
  uint32_t launch;

  __device__ bool operator==(const Stamp& other) const {
    return signature == other.signature && rows == other.rows && launch == other.launch;
  }
};

// A rank's view of its two FIFOs with one peer on one channel. The counters count slots.
struct ChannelState {
  uint64_t sent;      // Outgoing FIFO; written here.
  uint64_t drained;   // Outgoing FIFO; written by the peer.
  uint64_t filled;    // Incoming FIFO; written by the peer.
  uint64_t received;  // Incoming FIFO; written here.
  Stamp stamps[kSlots];
  uint8_t after_stamps[32];
};
static_assert(sizeof(Control) % 128 == 0 && sizeof(ChannelState) % 128 == 0);

struct Workspace {
  char* base;
  int64_t stride;
  int64_t states_offset;
  int64_t slots_offset;
  int32_t rank;
  int32_t world_size;
  int32_t channels;
  Watchdog watchdog;

  __device__ Control* control(int owner) const { return Peers{base, stride}.at<Control>(owner, 0); }

  __device__ ChannelState* state(int owner, int peer, int channel) const {
    return Peers{base, stride}.at<ChannelState>(owner, states_offset) + peer * channels + channel;
  }

  // Slots lie in the receiver's memory.
  __device__ uint4* slot(int receiver, int sender, int channel, uint64_t count) const {
    const int64_t index = (sender * channels + channel) * kSlots + count % kSlots;
    return Peers{base, stride}.at<uint4>(receiver, slots_offset) + index * kSlotVectors;
  }

  __device__ bool is_active(int peer) const { return control(rank)->active[peer] != 0; }

  // Spins until ready() holds. False if time ran out, the workspace has failed or a peer objects.
  // If this thread `counts`, the time is charged to the peer.
  template <class Ready>
  __device__ __forceinline__ bool wait(Awaited awaited, bool counts, Ready ready) const {
    uint32_t objector = 0;
    bool arrived = false;
    const auto is_over = [&] {
      objector = ptx::ld_relaxed_sys(&control(rank)->objector);
      arrived = ready();
      return arrived || objector != 0;
    };
    watchdog.timed_wait(awaited, is_over, counts && awaited.peer != rank);
    if (!arrived && objector != 0) {
      awaited.peer = objector - 1;
      watchdog.trip(Fault::kMismatch, awaited);
    }
    return arrived;
  }

  // Fails this rank and tells all others, which would otherwise wait out their timeout for it.
  __device__ void object(Awaited awaited) const {
    watchdog.trip(Fault::kMismatch, awaited);
    for (int peer = 0; peer < world_size; ++peer) {
      if (is_active(peer)) ptx::st_relaxed_sys(&control(peer)->objector, uint32_t(rank + 1));
    }
  }
};

struct Ticket {
  uint32_t launch;  // Counts from 1, and wraps.
  int number;
};

// Hands out the numbers below `draws`, in order, once a launch. The counter's high half counts
// launches; whoever draws the last number readies it for the next one, so graphs replay.
__device__ __forceinline__ Ticket draw_ticket(uint64_t* counter, int draws) {
  auto* word = reinterpret_cast<unsigned long long*>(counter);
  const uint64_t drawn = atomicAdd(word, 1ull);
  const Ticket ticket = {uint32_t(drawn >> 32) + 1, int(uint32_t(drawn))};
  if (ticket.number == draws - 1) atomicAdd(word, (1ull << 32) - draws);
  return ticket;
}

}  // namespace two_sided
