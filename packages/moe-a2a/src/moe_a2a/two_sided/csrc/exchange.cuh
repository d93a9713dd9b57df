// An indexed all-to-all-v through FIFOs of a fixed size.
//
// Each ordered pair of ranks has some channels; a link is one channel of one pair, and owns a ring
// of slots in the receiver's memory. One warp serves each end:
//   sender:   acquire `drained` until a slot is free; write a chunk; release `filled`.
//   receiver: acquire `filled` until a slot is full;  read the chunk; release `drained`.
// Each polls its own memory and stores to the other's. A slot is reused safely because the sender
// acquires the `drained` that the receiver released after its last read of it. The counters run on
// from launch to launch, so nothing is cleared and no barrier is needed.
//
// Channel 0 carries a chunk even when there are no rows, and the first chunk on every channel has a
// stamp that the receiver compares with what it expects. Ranks that disagree never take rows.
//
// No deadlock, with any number of resident blocks: a link has the same number at both ends, and
// warps draw the numbers in ascending order. So the lowest unfinished link of all has a warp at
// both ends, or a free one about to draw it. Every block holds senders and receivers.
#pragma once

#include "message.cuh"

namespace two_sided {

constexpr int kLinksPerBlock = 2;
constexpr int kExchangeThreads = 2 * kLinksPerBlock * kWarpSize;
constexpr int kExchangeBlocksPerSm = 5;  // As many as leave registers for the loads in flight.

struct ExchangeArgs {
  Workspace workspace;
  Payload payload;
  RowList send;
  RowList receive;
  uint64_t signature;  // Of everything that the ranks must agree on.
  int32_t phase;
  uint32_t row_bytes;  // Of all fields.
};

// One end of a link. All lanes of the warp call every method; the first does the signalling.
struct LinkEnd {
  const ExchangeArgs& args;
  int peer;
  int channel;
  uint32_t launch;

  __device__ static bool leads() { return threadIdx.x % kWarpSize == 0; }

  __device__ bool is_usable() const {
    const Workspace& workspace = args.workspace;
    return __all_sync(kWholeWarp, workspace.is_active(peer) && !workspace.watchdog.has_tripped());
  }

  __device__ Stamp stamp(const Message& message) const {
    return {args.signature, uint32_t(message.rows()), launch};
  }

  // One thread calls this for each message that is sent. A dispatch is counted where it is routed.
  __device__ void count(const Message& message) const {
    Tally& tally = *args.workspace.watchdog.tally;
    tally.count_bytes(peer, uint64_t(message.rows()) * args.row_bytes);
    if (peer == args.workspace.rank && args.phase != kDispatch) tally.count_step(args.phase, 0);
  }

  // Errors count routings as rounds, except in a transfer, which has none.
  __device__ Awaited awaited() const {
    const uint64_t routings = args.workspace.control(args.workspace.rank)->route_tickets >> 32;
    return {peer, args.phase, args.phase == kTransfer ? launch : routings};
  }

  // After true, what the peer did before raising `counter` to `target` is visible to the warp.
  __device__ __forceinline__ bool acquire(const uint64_t* counter, uint64_t target,
                                          bool counts = false) const {
    bool arrived = true;
    if (leads() && !reached(ptx::ld_acquire_sys(counter), target)) {
      // Acquiring loads would empty the SM's cache on every poll.
      const auto raised = [&] { return reached(ptx::ld_relaxed_sys(counter), target); };
      arrived = args.workspace.wait(awaited(), counts, raised) &&
                reached(ptx::ld_acquire_sys(counter), target);
    }
    __syncwarp();  // Orders the other lanes' accesses after the acquire.
    return __all_sync(kWholeWarp, arrived);
  }

  __device__ __forceinline__ void release(uint64_t* counter, uint64_t value) const {
    __syncwarp();  // Orders the other lanes' accesses before the release.
    if (leads()) ptx::st_release_sys(counter, value);
  }

  __device__ __forceinline__ bool accepts(const Stamp& theirs, const Message& message) const {
    const bool agrees = __all_sync(kWholeWarp, theirs == stamp(message));
    if (!agrees && leads()) args.workspace.object(awaited());
    return agrees;
  }
};

__device__ __forceinline__ void send(const LinkEnd& link) {
  const Workspace& workspace = link.args.workspace;
  const Message message(link.args.payload, link.args.send, link.peer, workspace.channels);
  if (!message.has_chunk(link.channel) || !link.is_usable()) return;
  ChannelState* own = workspace.state(workspace.rank, link.peer, link.channel);
  ChannelState* theirs = workspace.state(link.peer, workspace.rank, link.channel);
  uint64_t sent = own->sent;
  for (int64_t chunk = link.channel; message.has_chunk(chunk); chunk += workspace.channels) {
    if (!link.acquire(&own->drained, sent + 1 - kSlots)) return;
    if (chunk == link.channel && link.leads()) theirs->stamps[sent % kSlots] = link.stamp(message);
    message.write_chunk(chunk, workspace.slot(link.peer, workspace.rank, link.channel, sent));
    link.release(&theirs->filled, ++sent);
  }
  if (link.leads()) own->sent = sent;
  if (link.leads() && link.channel == 0) link.count(message);
}

// Chunks that cannot be had, from an excluded peer or after a fault, are filled in.
__device__ __forceinline__ void receive(const LinkEnd& link) {
  const Workspace& workspace = link.args.workspace;
  const Message message(link.args.payload, link.args.receive, link.peer, workspace.channels);
  if (!message.has_chunk(link.channel)) return;
  ChannelState* own = workspace.state(workspace.rank, link.peer, link.channel);
  ChannelState* theirs = workspace.state(link.peer, workspace.rank, link.channel);
  uint64_t received = own->received;
  bool flowing = link.is_usable();
  for (int64_t chunk = link.channel; message.has_chunk(chunk); chunk += workspace.channels) {
    // The wait for a message's first chunk is a wait for the peer to arrive.
    flowing = flowing && link.acquire(&own->filled, received + 1, chunk == 0);
    if (flowing && chunk == link.channel) {
      flowing = link.accepts(own->stamps[received % kSlots], message);
    }
    const uint4* slot = workspace.slot(workspace.rank, link.peer, link.channel, received);
    message.read_chunk(chunk, flowing ? slot : nullptr);
    if (flowing) link.release(&theirs->drained, ++received);
  }
  if (flowing && link.leads()) own->received = received;
}

// Padded fields are contiguous 32-bit words, received in order of position.
__device__ __forceinline__ void pad_unused_rows(const ExchangeArgs& args) {
  const int64_t used_rows = args.receive.end_of(args.workspace.world_size - 1);
  for (int index = 0; index < args.payload.field_count; ++index) {
    const Field& field = args.payload.fields[index];
    if (!field.padded) continue;
    const int64_t row_words = field.row_bytes / sizeof(uint32_t);
    for (int64_t word = used_rows * row_words + blockIdx.x * kExchangeThreads + threadIdx.x;
         word < args.receive.rows * row_words; word += gridDim.x * kExchangeThreads) {
      reinterpret_cast<uint32_t*>(field.output)[word] = field.fill;
    }
  }
}

__global__ void __launch_bounds__(kExchangeThreads, kExchangeBlocksPerSm)
    exchange(const __grid_constant__ ExchangeArgs args) {
  // The next grid is not started early: it could take the SMs that another workspace's exchange
  // needs, while a peer that runs that exchange first does the same to this one.
  ptx::wait_for_prior_grids();
  const Workspace& workspace = args.workspace;
  const int world_size = workspace.world_size, links = world_size * workspace.channels;
  const bool sends = threadIdx.x / kWarpSize < kLinksPerBlock;
  Control* control = workspace.control(workspace.rank);
  uint64_t* tickets = sends ? &control->send_tickets : &control->receive_tickets;
  const int draws = links + gridDim.x * kLinksPerBlock;  // Each warp's last draw finds no link.
  while (true) {
    Ticket ticket = {};
    if (LinkEnd::leads()) ticket = draw_ticket(tickets, draws);
    const int number = __shfl_sync(kWholeWarp, ticket.number, 0);
    const uint32_t launch = __shfl_sync(kWholeWarp, ticket.launch, 0);
    if (number >= links) break;
    const int distance = number % world_size, channel = number / world_size;
    if (sends) {
      send({args, (workspace.rank + distance) % world_size, channel, launch});
    } else {
      receive({args, (workspace.rank + world_size - distance) % world_size, channel, launch});
    }
  }
  pad_unused_rows(args);
}

}  // namespace two_sided
