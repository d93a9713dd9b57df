// Dispatch and combine on CFT counted puts. One link crossing each, and no polling of data.
//
// A put carries bytes from shared memory to a peer and adds their number to a counter there. The
// counters only grow: a receiver works out from the routing how many bytes a source owes it, waits
// for the last total plus those, and keeps the new total.
//
// Dispatch puts rows of whole vectors straight into the receive region. Other payloads, such as
// the ids of top-3, travel padded in one record and are copied out of an inbox. Combine puts into
// an inbox on the token's owner. A rank reaches itself by pointer. Counters give no back-pressure;
// the handshake's header, sent beside the data, makes reuse safe.
#include <mnnvl/registry.cuh>
#include "../payloads.cuh"
#include "../routing.cuh"
#include "../stage.cuh"
#include "../sums.cuh"

#ifdef MOE_A2A_FABRIC_STAND_IN
#include <fabric_stand_in.cuh>
#else
#include "fabric.cuh"
#endif

namespace moe_a2a {
namespace {

constexpr int kCftThreads = 512;

__device__ __forceinline__ int64_t counter_offset(const Step& step, Phase phase, int source) {
  return step.counters_offset + (phase * step.ranks() + source) * kCounterStride;
}

// A worker's stage and the puts from it. The whole warp calls each method, and lane 0 acts.
class Outbox : public Stage {
 public:
  __device__ Outbox(const Step& step, Phase phase, uint64_t round)
      : step_(step), phase_(phase), round_(round), puts_(step, barrier()) {
    if (lane() != 0) return;
    puts_.open();
    fabric::fence_before_puts();
  }

  __device__ __forceinline__ void put(int rank, int64_t offset, int bytes) {
    last_rank_ = rank;
    if (lane() != 0) return;
    puts_.put(rank, offset, counter_offset(step_, phase_, step_.rank), buffer(), bytes);
  }

  // Waits for the puts, even in a failed round: a grid must not end before them.
  // False if they failed, and then this must not be used again.
  __device__ __forceinline__ bool flush() {
    if (last_rank_ < 0) return true;
    auto status = fabric::Status::kDelivered;
    if (lane() == 0) {
      puts_.submit();
      const uint64_t deadline = ptx::global_timer_ns() + step_.watchdog.timeout_ns;
      do {
        status = puts_.poll();
      } while (status == fabric::Status::kPending && ptx::global_timer_ns() < deadline);
      if (status != fabric::Status::kDelivered) {
        const bool failed = status == fabric::Status::kFailed;
        step_.watchdog.trip(failed ? Fault::kTransfer : Fault::kTimeout,
                            {last_rank_, phase_, round_});
      }
    }
    last_rank_ = -1;
    return __all_sync(kWholeWarp, status == fabric::Status::kDelivered);
  }

 private:
  __device__ static uint64_t* barrier() {
    __shared__ uint64_t barriers[kCftThreads / kWarpSize];
    return &barriers[worker()];
  }

  const Step& step_;
  const Phase phase_;
  const uint64_t round_;
  fabric::Puts puts_;
  int last_rank_ = -1;
};

__device__ __forceinline__ bool has_counted(const Step& step, Phase phase, int source,
                                            uint64_t total) {
  return reached(ptx::ld_relaxed_sys(step.local<uint64_t>(counter_offset(step, phase, source))),
                 total);
}

__device__ __forceinline__ void put_rows(const DispatchArgs& args) {
  const Step& step = args.step;
  Outbox outbox(step, kDispatch, round_with(args, step.rank));
  const Share share = worker_share(step);
  for (int task = share.first; task < step.tokens * step.pieces.value; task += share.stride) {
    const auto [token, piece] = step.pieces.divide(task);
    const int64_t row = step.row(step.rank, token);
    const Route route(args, token);
    if (args.record_vectors > 0 && piece == step.pieces.value - 1) {
      const bool live = lane() < args.record_vectors;
      const RecordVector part(args, lane());
      const uint4 data = live ? part.load(token) : uint4{};
      outbox.await_drained();
      reinterpret_cast<uint4*>(outbox.buffer())[lane()] = data;
      ptx::fence_proxy_async_shared();
      __syncwarp();
      route.for_each_destination([&](int rank) {
        if (rank != step.rank) {
          outbox.put(rank, step.inbox_offset + row * args.record_stride, args.record_stride);
        } else if (live) {
          part.deliver(row, data);
        }
      });
    } else {
      const Payload& payload = payload_holding(args, piece, 0, args.first_packed);
      const int start = (piece - payload.first) * payload.piece_bytes;
      const int bytes = min(payload.piece_bytes, payload.row_bytes - start);
      const int64_t offset = payload.offset + row * payload.row_bytes + start;
      outbox.fill(payload.source + int64_t{token} * payload.row_bytes + start, bytes);
      route.for_each_destination([&](int rank) {
        rank == step.rank ? outbox.copy_to(step.local(offset), bytes)
                          : outbox.put(rank, offset, bytes);
      });
    }
    if (!outbox.flush()) break;
  }
  outbox.await_written();
}

// One block looks after a source: it awaits its bytes and unpacks its records.
__device__ __forceinline__ void receive_puts(const DispatchArgs& args, int source) {
  const Step& step = args.step;
  int rows = 0, wire_bytes = args.record_stride;
  for (int group = lane(); group * kGroupTokens < step.rows.value; group += kWarpSize) {
    rows += __popc(await_presence(args, source, group));
  }
  rows = __reduce_add_sync(kWholeWarp, rows);
  for (int i = 0; i < args.first_packed; ++i) wire_bytes += args.payloads[i].row_bytes;
  uint64_t& counted = step.control->counted_bytes[kDispatch][source];
  const uint64_t total = counted + static_cast<uint64_t>(rows) * wire_bytes;
  const bool arrived = step.watchdog.wait({source, kDispatch, round_with(args, source)}, [&] {
    return has_counted(step, kDispatch, source, total);
  });
  fabric::fence_after_counter();
  const int vectors = arrived && rows > 0 ? step.rows.value * args.record_vectors : 0;
  for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x) {
    const int token = vector / args.record_vectors, index = vector % args.record_vectors;
    if (!(await_presence(args, source, token / kGroupTokens) >> token % kGroupTokens & 1)) continue;
    const int64_t row = step.row(source, token);
    const uint4* record = step.local<uint4>(step.inbox_offset + row * args.record_stride);
    RecordVector(args, index).deliver(row, record[index]);
  }
  __syncthreads();  // Every thread has read the old total.
  if (threadIdx.x == 0) counted = total;
}

__global__ void __launch_bounds__(kCftThreads)
    cft_dispatch(const __grid_constant__ DispatchArgs args) {
  enter_dispatch(args);
  const Step& step = args.step;
  if (is_control_warp()) {
    if (step.sends && is_first_block()) fabric::fence_before_header();
    shake_hands_beside_rows(args, kCft);
  } else if (step.sends) {
    put_rows(args);
  }
  if (!step.waits) return;
  __syncwarp();
  for (int source = blockIdx.x; source < step.ranks(); source += gridDim.x) {
    if (source != step.rank) receive_puts(args, source);
  }
}

__device__ __forceinline__ void put_partials(const CombineArgs& args) {
  const Step& step = args.step;
  if (__any_sync(kWholeWarp, failed_earlier(step))) return;
  Outbox outbox(step, kCombine, round_with(args, step.rank));
  const int count = (step.ranks() - 1) * step.rows.value * args.chunks.value;
  bool delivered = true;
  for_each_answer(args, worker_share(step), count, [&](int task) {
    if (!delivered) return;
    const auto [owner, token, chunk] = RemoteTask(step, args.chunks, task);
    const int start = chunk * args.chunk_bytes;
    const int bytes = min(args.chunk_bytes, args.row_bytes() - start);
    outbox.fill(args.source + step.row(owner, token) * args.row_bytes() + start, bytes);
    outbox.put(owner, step.inbox_offset + step.row(step.rank, token) * args.row_bytes() + start,
               bytes);
    delivered = outbox.flush();
  });
}

// Every block's control warp awaits every source. The last one to finish keeps the new totals.
__device__ __forceinline__ bool await_partials(const CombineArgs& args,
                                               const CombineHandshake& handshake) {
  __shared__ int rows_owed[kMaxRanks];
  const Step& step = args.step;
  for (int peer = lane(); peer < step.ranks(); peer += kWarpSize) rows_owed[peer] = 0;
  __syncwarp();
  for (int token = lane(); token < step.tokens; token += kWarpSize) {
    for (int i = 0; i < step.max_targets() && step.targets(token)[i] >= 0; ++i) {
      if (step.targets(token)[i] != step.rank) atomicAdd(&rows_owed[step.targets(token)[i]], 1);
    }
  }
  __syncwarp();
  uint64_t* counted = step.control->counted_bytes[kCombine];
  const auto total_of = [&](int peer) {
    return counted[peer] + static_cast<uint64_t>(rows_owed[peer]) * args.row_bytes();
  };
  bool arrived = handshake.await_headers().agreed;
  handshake.for_each_peer([&](int peer, uint64_t round) {
    const uint64_t total = total_of(peer);
    arrived = arrived && step.watchdog.wait({peer, kCombine, round}, [&] {
      return has_counted(step, kCombine, peer, total);
    });
  });
  fabric::fence_after_counter();
  if (is_last_to_arrive(step)) {
    handshake.for_each_peer([&](int peer, uint64_t) { counted[peer] = total_of(peer); });
  }
  return __all_sync(kWholeWarp, arrived);
}

template <class T>
__global__ void __launch_bounds__(kCftThreads)
    cft_combine(const __grid_constant__ CombineArgs args) {
  using Wire = ExactWire<T>;
  __shared__ bool arrived;
  enter_grid(args);
  const Step& step = args.step;
  if (is_control_warp()) {
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) fabric::fence_before_header(), handshake.open(kCft);
    count_returns(args, first_returns(step));
    if (!step.waits) return;
    const bool all_arrived = await_partials(args, handshake);
    if (lane() == 0) arrived = all_arrived;
    return sync_workers(step);
  }
  if (step.sends) put_partials(args);
  if (!step.waits) return;
  sync_workers(step);
  const Share share = worker_share(step);
  for (int task = share.first; task < step.tokens * step.pieces.value; task += share.stride) {
    const Piece<uint4> piece(args, task);
    const int target = target_of(step, piece.token);
    const char* rows = target == step.rank ? args.source : step.local(step.inbox_offset);
    const Partials partials(target, rows + piece.offset(args, target));
    typename Wire::Values sum = {};
    if (arrived) sum_partials<Wire>(args, piece, partials, sum);
    store_sum<Wire>(args, piece, sum, !arrived);
  }
}

const Registered registered[] = {
    {"cft_dispatch", cft_dispatch},
    {"cft_combine_bfloat16", cft_combine<__nv_bfloat16>},
    {"cft_combine_float16", cft_combine<__half>},
    {"cft_combine_float32", cft_combine<float>},
};

}  // namespace
}  // namespace moe_a2a
