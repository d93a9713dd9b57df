// How the steps of the compact exchange use the handshake. A step is one kernel and one round, and
// steps of any kind follow each other.
//
// No block writes to an inbox before it has every peer's header, so their earlier kernels are all
// done with it. And every block reads the headers before it releases anything, while no
// kernel ends before all blocks of every peer have released. So one header and one flag suffice.
#pragma once

#include "../../csrc/relay.cuh"
#include "args.cuh"

namespace moe_a2a {

constexpr uint32_t kLabelMask = 0xffffff;

// The label of the routes comes from the device, so that ranks may replay different graphs.
__device__ __forceinline__ uint32_t detail_of(const RouteArgs&) { return 0; }
__device__ __forceinline__ uint32_t detail_of(const StreamArgs& args) {
  return args.summary->label & kLabelMask;
}

template <class Args>
using IfCompact =
    std::enable_if_t<std::is_same_v<Args, RouteArgs> || std::is_same_v<Args, StreamArgs>>;

template <class Args, class = IfCompact<Args>>
__device__ __forceinline__ RoundWords load_round(const Args& args, int) {
  return {args.step.control->finished_rounds[args.step.rank]};
}

template <class Args, class = IfCompact<Args>>
__device__ __forceinline__ uint64_t round_of(const Args&, int, RoundWords words) {
  return words.counter + 1;
}

// Each block's control warp calls this first. False if a peer is missing, or in another step.
template <class Args>
__device__ __forceinline__ bool meet(const Args& args, const Handshake<Args>& handshake) {
  const Step& step = args.step;
  if (is_first_block()) handshake.send_headers();
  bool agreed = handshake.await_headers().agreed;
  handshake.for_each_peer([&](int peer, uint64_t round) {
    const uint64_t header = ptx::ld_relaxed_sys(&step.control->headers[handshake.kPhase][peer]);
    if (!agreed || peer == step.rank || (header >> 32 & kLabelMask) == detail_of(args)) return;
    step.watchdog.trip(Fault::kMismatch, {peer, handshake.kPhase, round});
    agreed = false;
  });
  if (__all_sync(kWholeWarp, agreed)) return true;
  handshake.send_headers();  // If the first block starts only now, it sees the fault and is silent.
  return false;
}

// The whole block calls this last, since the handshake reads the count until then.
__device__ __forceinline__ void count_round(const Step& step) {
  __syncthreads();
  if (is_control_warp() && is_last_to_arrive(step) && lane() == 0) {
    ++step.control->finished_rounds[step.rank];
  }
}

}  // namespace moe_a2a
