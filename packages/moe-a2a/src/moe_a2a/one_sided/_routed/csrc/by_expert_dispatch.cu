// Dispatch into a fixed number of rows for each expert. turns.cuh says why its buffers are safe.
//
//   1. A token goes once to each of its ranks, into row s·R + t of the inbox.
//   2. Beside it goes, for each pick, its expert and its position among this source's tokens for
//      that expert, each expert's count and, for column-major scales, its tokens. So no receiver
//      has to sort.
//   3. The receiver adds up the counts, copies each row to its experts, and keeps where it put it.
//
// A token that names an expert twice gets one row there, so R rows for each source always suffice.
#include <mnnvl/registry.cuh>
#include "../../csrc/senders.cuh"
#include "turns.cuh"

namespace moe_a2a {
namespace {

using Args = ByExpertDispatchArgs;
using DispatchTurn = Turn<kDispatch>;

constexpr int kVectorsInFlight = 4;
constexpr int kPositionBits = 16;  // An entry is a local expert and a position, or -1.

// The whole block lists the picks for `peer`. `chosen` gets a bit for each expert and token.
__device__ __forceinline__ void list_picks(const Args& args, const DispatchTurn& turn, int peer,
                                           uint32_t* chosen) {
  const Step& step = args.out.step;
  const int words = ceil_div(step.tokens, 32), picks = step.tokens * step.top_k();
  const auto expert_of = [&](int pick) {
    const uint32_t expert = static_cast<uint32_t>(args.out.id(0, pick)) - peer * args.local_experts;
    return expert < args.local_experts ? static_cast<int>(expert) : -1;
  };
  const auto tokens_before = [&](int expert, int token) {
    int count = token % 32 == 0 ? 0 : __popc(chosen[expert * words + token / 32] << -token % 32u);
    for (int word = 0; word < token / 32; ++word) count += __popc(chosen[expert * words + word]);
    return count;
  };
  for (int i = threadIdx.x; i < args.local_experts * words; i += blockDim.x) chosen[i] = 0;
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += blockDim.x) {
    const int expert = expert_of(pick), token = pick / step.top_k();
    if (expert >= 0) atomicOr(&chosen[expert * words + token / 32], 1u << token % 32);
  }
  __syncthreads();
  if (turn.takes_part(peer)) {
    int32_t* entries = step.peers.at<int32_t>(peer, turn.bank_offset() + args.entries_offset);
    uint16_t* lists = step.peers.at<uint16_t>(peer, turn.bank_offset() + args.lists_offset);
    for (int pick = threadIdx.x; pick < picks; pick += blockDim.x) {
      const int expert = expert_of(pick), token = pick / step.top_k();
      const int position = expert < 0 ? 0 : tokens_before(expert, token);
      entries[step.row(step.rank, 0) * step.top_k() + pick] =
          expert < 0 ? -1 : expert << kPositionBits | position;
      if (expert >= 0 && args.by_columns.row_bytes != 0) {
        lists[step.row(step.rank * args.local_experts + expert, position)] = token;
      }
    }
    int32_t* counts = step.peers.at<int32_t>(peer, turn.bank_offset() + args.counts_offset);
    for (int expert = threadIdx.x; expert < args.local_experts; expert += blockDim.x) {
      counts[step.rank * args.local_experts + expert] = tokens_before(expert, step.tokens);
    }
  }
  __syncthreads();
}

__device__ __forceinline__ void keep_own_picks(const Args& args, const DispatchTurn& turn) {
  const Step& step = args.out.step;
  for (int pick = blockIdx.x * kWarpSize + lane(); pick < step.tokens * step.top_k();
       pick += gridDim.x * kWarpSize) {
    const int id = args.out.id(0, pick), owner = owner_of(args.out, id);
    args.schedule.kept.picks()[pick] = {id, owner >= 0 && turn.takes_part(owner) ? owner : -1};
  }
  __syncwarp();
}

template <class Sender>
__device__ __forceinline__ void send(const Args& args, const DispatchTurn& turn, int* scratch) {
  const Step& step = args.out.step;
  turn.say_no_weights();
  if (is_control_warp()) {
    keep_own_picks(args, turn);
  } else {
    const Share share = worker_share(step);
    for (int task = share.first; task < step.tokens * step.pieces.value; task += share.stride) {
      Sender().send(args.out, senders::Piece(args.out, task), turn.bank_offset());
    }
  }
  for (int peer = gridDim.x - 1 - blockIdx.x; peer < step.ranks(); peer += gridDim.x) {
    list_picks(args, turn, peer, reinterpret_cast<uint32_t*>(scratch));
  }
  turn.release(kRowsSent, step.tokens, false);
}

// A warp's piece of a received row. Lane k has the entry of pick k.
struct Task {
  int source;
  int token;
  int piece;
  int entry;

  // The rows that came last are taken first, since they are still in L2.
  __device__ Task(const Args& args, const char* bank, const int* tokens, int most, int index) {
    const Step& step = args.out.step;
    const auto [row, in_row] = args.pieces.divide(index);
    const auto [from_last, rank] = args.schedule.ranks.divide(row);
    source = rank, token = most - 1 - from_last, piece = in_row, entry = -1;
    if (token >= 0 && token < tokens[source] && lane() < step.top_k()) {
      const auto* entries = reinterpret_cast<const int32_t*>(bank + args.entries_offset);
      entry = entries[step.row(source, token) * step.top_k() + lane()];
    }
  }
};

// Lane k has the expert of pick k, or -1, and the pick's row among that expert's.
struct Places {
  int expert;
  int row;

  template <class Action>
  __device__ __forceinline__ void for_each(Action action) const {
    for (uint32_t left = __ballot_sync(kWholeWarp, expert >= 0); left != 0; left &= left - 1) {
      const int pick = __ffs(left) - 1;
      action(__shfl_sync(kWholeWarp, expert, pick), __shfl_sync(kWholeWarp, row, pick));
    }
  }
};

__device__ __forceinline__ int slot_of(const Step& step, int expert, int row) {
  return expert * step.ranks() * step.rows.value + row;
}

__device__ __forceinline__ char* scale_at(const Args& args, const Delivery& delivery, int expert,
                                          int row, int byte) {
  return delivery.target + expert * args.scale_bytes + args.scales.offset(row, byte);
}

// The two ways to deliver a piece.

struct AsTheyCame {
  __device__ static void deliver(const Args& args, const char* bank, const Task& task,
                                 Places places) {
    int index = 0;
    while (index + 1 < args.delivery_count && args.deliveries[index + 1].first <= task.piece) {
      ++index;
    }
    const Delivery& delivery = args.deliveries[index];
    if (delivery.unit == kVectorBytes) return copy<uint4>(args, bank, task, places, delivery);
    if (delivery.unit == 4) return copy<uint32_t>(args, bank, task, places, delivery);
    copy<uint8_t>(args, bank, task, places, delivery);
  }

  template <class Unit>
  __device__ __forceinline__ static void copy(const Args& args, const char* bank, const Task& task,
                                              Places places, const Delivery& delivery) {
    constexpr int kUnitsInFlight = sizeof(Unit) == kVectorBytes ? kVectorsInFlight : 1;
    constexpr int kLineBytes = kWarpSize * sizeof(Unit);
    const Step& step = args.out.step;
    const int first = (task.piece - delivery.first) * delivery.piece_bytes;
    const int start = first + lane() * sizeof(Unit);
    const int end = min(first + delivery.piece_bytes, delivery.row_bytes);
    const char* source =
        bank + delivery.offset + step.row(task.source, task.token) * delivery.row_bytes + start;
    Unit data[kUnitsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      if (start + i * kLineBytes >= end) continue;
      data[i] = ptx::ld_evict_first(reinterpret_cast<const Unit*>(source + i * kLineBytes));
    }
    places.for_each([&](int expert, int row) {
      char* target = delivery.target + int64_t{slot_of(step, expert, row)} * delivery.row_bytes;
#pragma unroll
      for (int i = 0; i < kUnitsInFlight; ++i) {
        const int byte = start + i * kLineBytes;
        if (byte >= end) continue;
        const bool is_scales = sizeof(Unit) <= 4 && delivery.is_scales;
        char* at = is_scales ? scale_at(args, delivery, expert, row, byte) : target + byte;
        *reinterpret_cast<Unit*>(at) = data[i];
      }
    });
  }
};

// An expert's GEMM undoes that expert's own global scale, which only the receiver knows.
template <class T>
struct ToNvfp4 {
  static constexpr int kRun = formats::kNvfp4BlockSize;

  __device__ static void deliver(const Args& args, const char* bank, const Task& task,
                                 Places places) {
    const Step& step = args.out.step;
    const Delivery& values = args.deliveries[0];
    const int runs = values.row_bytes / (kRun * sizeof(T)), run = task.piece * kWarpSize + lane();
    const char* row_in =
        bank + values.offset + step.row(task.source, task.token) * values.row_bytes;
    const uint4* source = reinterpret_cast<const uint4*>(row_in) + 2 * min(run, runs - 1);
    float unpacked[kRun];
    senders::Quantizing<T>::unpack_run(source[0], source[1], unpacked);
    places.for_each([&](int expert, int row) {
      const float global_scale = args.global_scales[expert * args.global_scale_stride];
      const auto block = formats::quantize_nvfp4(unpacked, global_scale);
      if (run >= runs) return;
      reinterpret_cast<uint2*>(values.target)[int64_t{slot_of(step, expert, row)} * runs + run] =
          block.values;
      *scale_at(args, args.deliveries[1], expert, row, run) = block.scale;
    });
  }
};

// Row by row, each word of column-major scales would be a lone store. So a warp takes a few columns
// of 32 neighbouring rows of an expert, whose tokens it finds in the sources' lists.
__device__ __forceinline__ void deliver_columns(const Args& args, const char* bank,
                                                const int* starts, int most) {
  const Step& step = args.out.step;
  const Delivery& scales = args.by_columns;
  const int experts = args.local_experts, words = scales.row_bytes / 4;
  const int tasks = ceil_div(most * step.ranks(), kWarpSize) * experts * args.column_groups.value;
  const Share share = reversed(worker_share(step));
  for (int task = share.first; task < tasks; task += share.stride) {
    const auto [rest, group] = args.column_groups.divide(task);
    const auto [tile, expert] = args.out.smaller_share.divide(rest);
    const int row = tile * kWarpSize + lane();
    if (row >= starts[args.out.experts + expert]) continue;
    int source = 0;
    for (int jump = 1 << 31 - __clz(step.ranks()); jump > 0; jump /= 2) {
      const bool fits = source + jump < step.ranks();
      if (fits && starts[(source + jump) * experts + expert] <= row) source += jump;
    }
    const int list = source * experts + expert;
    const auto* lists = reinterpret_cast<const uint16_t*>(bank + args.lists_offset);
    const int token = lists[step.row(list, row - starts[list])];
    const auto* from =
        reinterpret_cast<const uint32_t*>(bank + scales.offset) + step.row(source, token) * words;
    auto* to = reinterpret_cast<uint32_t*>(scales.target + expert * args.scale_bytes) + row;
    uint32_t data[kColumnsAtOnce];
#pragma unroll
    for (int i = 0; i < kColumnsAtOnce; ++i)
      data[i] = from[min(group * kColumnsAtOnce + i, words - 1)];
#pragma unroll
    for (int i = 0; i < kColumnsAtOnce; ++i) {
      const int64_t column = group * kColumnsAtOnce + i;
      if (column < words) to[column * args.scales.padded_rows] = data[i];
    }
  }
  __syncwarp();
}

// Turns `starts`, [source, expert], from counts into each source's first row at that expert. A last
// row gets the totals.
__device__ __forceinline__ void add_up_counts(const Args& args, int* starts) {
  const int ranks = args.out.step.ranks(), experts = args.local_experts;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    int total = 0;
#pragma unroll 2
    for (int source = 0; source < ranks; ++source) {
      const int count = starts[source * experts + expert];
      starts[source * experts + expert] = total;
      if (is_last_block()) args.ranges[expert * ranks + source] = int64_t{total} << 32 | count;
      total += count;
    }
    starts[ranks * experts + expert] = total;
    if (!is_last_block()) continue;
    args.counts[expert] = total;
    if (args.cumulative_counts != nullptr) atomicAdd(&args.cumulative_counts[expert], total);
  }
}

// A control warp counts the tokens that went to a peer, while the workers deliver.
__device__ __forceinline__ void count_sent(const Args& args) {
  const Step& step = args.out.step;
#pragma unroll 1
  for (int peer = gridDim.x - 1 - blockIdx.x; peer < step.ranks(); peer += gridDim.x) {
    uint32_t rows = 0;
#pragma unroll 1
    for (int token = lane(); token < step.tokens; token += kWarpSize) {
      const int2* picks = args.schedule.kept.picks() + token * step.top_k();
      bool goes = false;
#pragma unroll 8
      for (int pick = 0; pick < step.top_k(); ++pick) goes |= picks[pick].y == peer;
      rows += goes;
    }
    rows = __reduce_add_sync(kWholeWarp, rows);
    if (lane() != 0) continue;
    step.watchdog.tally->count_rows(peer, rows);
    step.watchdog.tally->count_bytes(peer, uint64_t{rows} * args.token_bytes);
  }
}

// After a failure every count is zero.
template <class Receiver>
__device__ __forceinline__ void receive(const Args& args, const DispatchTurn& turn, int* starts) {
  __shared__ int tokens[kMaxRanks];
  const Step& step = args.out.step;
  const KeptRoutes& kept = args.schedule.kept;
  const bool arrived = turn.acquire(kRowsSent, tokens);
  const char* bank = step.local(turn.bank_offset());
  int most = 0;
  for (int source = lane(); source < step.ranks(); source += kWarpSize) {
    most = max(most, arrived ? tokens[source] : 0);
  }
  most = __reduce_max_sync(kWholeWarp, most);
  const Share share = worker_share(step);
  Task task(args, bank, tokens, most, max(share.first, 0));

  const auto* counts = reinterpret_cast<const int32_t*>(bank + args.counts_offset);
  for (int i = threadIdx.x; i < args.out.experts; i += blockDim.x) {
    const int source = args.out.smaller_share.divide(i).quotient;
    starts[i] = arrived && tokens[source] > 0 ? counts[i] : 0;
  }
  __syncthreads();
  add_up_counts(args, starts);
  __syncthreads();
  if (is_control_warp()) {
    if (arrived) count_sent(args);
    if (!is_first_block()) return;
    if (lane() == 0) kept.most_tokens() = most;
#pragma unroll 1
    for (int peer = lane(); peer < step.ranks(); peer += kWarpSize) {
      kept.label(peer) = turn.takes_part(peer) ? turn.number_with(peer) : 0;
    }
    return;
  }
  if (args.by_columns.row_bytes != 0) deliver_columns(args, bank, starts, most);
  for (int index = share.first; task.token >= 0;) {
    const Task next(args, bank, tokens, most, index += share.stride);
    Places places = {task.entry >> kPositionBits, task.entry & ((1 << kPositionBits) - 1)};
    if (places.expert >= 0) places.row += starts[task.source * args.local_experts + places.expert];
    if (task.piece == 0 && lane() < step.top_k()) {
      const int slot = places.expert < 0 ? -1 : slot_of(step, places.expert, places.row);
      kept.slots(step, task.token, task.source)[lane()] = slot;
      if (slot >= 0) args.origins[slot] = task.token;
    }
    if (__any_sync(kWholeWarp, places.expert >= 0)) Receiver::deliver(args, bank, task, places);
    task = next;
  }
}

template <class Sender, class Receiver = AsTheyCame>
__global__ void __maxnreg__(64) by_expert_dispatch(const __grid_constant__ Args args) {
  extern __shared__ int scratch[];
  const Step& step = args.out.step;
  enter_grid(args, step.triggers_late);
  const DispatchTurn turn(step, args.schedule);
  if (step.sends) send<Sender>(args, turn, scratch);
  if (step.waits) receive<Receiver>(args, turn, scratch);
}

using senders::Quantizing;
using senders::ThroughRegisters;

const Registered registered[] = {
    {"by_expert_dispatch", by_expert_dispatch<ThroughRegisters>},
    {"by_expert_dispatch_quantizing", by_expert_dispatch<Quantizing<__nv_bfloat16>>},
    {"by_expert_dispatch_nvfp4", by_expert_dispatch<ThroughRegisters, ToNvfp4<__nv_bfloat16>>},
};

}  // namespace
}  // namespace moe_a2a
