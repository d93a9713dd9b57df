// Dispatch, fence protocol. Three link crossings: rows, the release's acknowledgement, a flag.
//
//   1. Workers store pieces of rows straight into the peers' receive regions.
//   2. Each block releases its flag, and acquires the matching block's of every peer (relay.cuh).
//   3. Meanwhile the workers exchange presence words and mark the empty rows.
//
// The grid is the same on every rank, so when it ends all rows have arrived. A peer's experts are
// done with the previous rows, because this rank's last combine acquired that peer's header.
#include <mnnvl/registry.cuh>
#include "../relay.cuh"
#include "../senders.cuh"
#include "../unused_scales.cuh"

namespace moe_a2a {
namespace {

using namespace senders;

// A worker's next task, in lane 0. In a long step tasks are drawn from a counter, so that SMs with
// a freer path to memory take more of them.
__device__ __forceinline__ int draw_task(const DispatchArgs& args, int next_in_share,
                                         int first_drawn) {
  if (!args.draws_tickets || lane() != 0) return next_in_share;
  return first_drawn + atomicAdd(&args.step.control->tickets, 1);
}

template <class Sender>
__device__ __forceinline__ void work(const DispatchArgs& args) {
  const Step& step = args.step;
  const int tasks = step.sends ? step.tokens * step.pieces.value : 0;
  const Share share = worker_share(step);
  Sender sender;
  Piece piece(args, share.first);
  enter_dispatch(args);
  for (int task = share.first; task < tasks; piece = Piece(args, task)) {
    const int drawn = draw_task(args, task + share.stride, share.stride);
    sender.send(args, piece);
    if ((task = __shfl_sync(kWholeWarp, drawn, 0)) >= tasks) break;
  }
  sender.finish();
  sync_workers(step);
  const DispatchHandshake handshake(args);
  if (step.sends) announce_routes(args, handshake, reversed(worker_share(step)));
  if (!step.waits) return;
  if (is_first_block() && worker() == step.workers - 1) {
    handshake.await_headers();
    await_leavers(step, handshake);
  }
  receive_routes(args, worker_share(step));
  if constexpr (Sender::kQuantizes) clear_unused_scales(args, worker_share(step));
}

template <class Sender>
__global__ void __maxnreg__(Sender::kRegisters)
    fence_dispatch(const __grid_constant__ DispatchArgs args) {
  if (!is_control_warp()) return work<Sender>(args);
  enter_dispatch(args);
  const Step& step = args.step;
  const DispatchHandshake handshake(args);
  if (step.sends && is_first_block()) handshake.open(kFence);
  if (step.sends && is_last_block()) send_statistics(args);
  Publisher<DispatchArgs> publisher(args, handshake);
  sync_workers(step);  // The release then covers the workers' stores.
  while (step.sends && publisher.publish(kAllDone)) continue;
  if (step.waits && (!step.relays || is_last_block())) handshake.acquire(matching_slot(step));
}

const Registered registered[] = {
    {"fence_dispatch", fence_dispatch<ThroughRegisters>},
    {"fence_dispatch_bulk", fence_dispatch<ThroughCopyEngine>},
    {"fence_dispatch_quantizing_bfloat16", fence_dispatch<Quantizing<__nv_bfloat16>>},
    {"fence_dispatch_quantizing_float16", fence_dispatch<Quantizing<__half>>},
};

}  // namespace
}  // namespace moe_a2a
