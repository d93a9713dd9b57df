// Local kernels over the rows that a dispatch delivered. They never wait for a peer.
//
// group_rows is a stable counting sort of the picks of local experts. Every block counts all picks
// for itself, which costs less than a second launch, and then places and copies its own rows.
#include <math_constants.h>

#include <mnnvl/registry.cuh>
#include "payloads.cuh"
#include "routing.cuh"

namespace moe_a2a {
namespace {

constexpr int kUnitsInFlight = 4;
constexpr int kNoRoom = -2;  // In place of a slot.

__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

// The local expert that a pick names, or -1.
__device__ __forceinline__ int local_expert(const GroupArgs& args, int id) {
  const uint32_t expert = static_cast<uint32_t>(id) - args.first_expert;
  return expert < args.experts ? static_cast<int>(expert) : -1;
}

__device__ __forceinline__ float weight_of(const GroupArgs& args, int pick) {
  if (args.weights == nullptr) return 1.0f;
  switch (args.weight_type) {
    case WeightType::kBfloat16:
      return reinterpret_cast<const __nv_bfloat16*>(args.weights)[pick];
    case WeightType::kFloat16:
      return reinterpret_cast<const __half*>(args.weights)[pick];
    default:
      return reinterpret_cast<const float*>(args.weights)[pick];
  }
}

// Counts each expert's picks, and in `cursors` those before `first_pick`.
__device__ __forceinline__ void count_picks(const GroupArgs& args, int first_pick, int* counts,
                                            int* cursors) {
  const auto count = [&](int pick, int id) {
    const int expert = local_expert(args, id);
    if (expert < 0) return;
    atomicAdd(&counts[expert], 1);
    if (pick < first_pick) atomicAdd(&cursors[expert], 1);
  };
  const int picks = args.rows * args.top_k;
#pragma unroll 4
  for (int quad = threadIdx.x; quad < picks / 4; quad += blockDim.x) {
    const int4 ids = reinterpret_cast<const int4*>(args.ids)[quad];
    count(4 * quad, ids.x);
    count(4 * quad + 1, ids.y);
    count(4 * quad + 2, ids.z);
    count(4 * quad + 3, ids.w);
  }
  const int last = picks / 4 * 4 + threadIdx.x;
  if (last < picks) count(last, args.ids[last]);
}

// The first row that an expert's group may not take.
__device__ __forceinline__ int limit_of(const GroupArgs& args, int expert) {
  return args.rows_per_expert > 0 ? (expert + 1) * args.rows_per_expert : args.capacity;
}

// One warp moves each cursor into its group, and turns each count into the end of the used rows.
__device__ __forceinline__ void lay_out_groups(const GroupArgs& args, int* counts, int* cursors,
                                               int* ends) {
  int total = 0;
  for (int base = 0; base < args.experts; base += kWarpSize) {
    const int expert = base + lane();
    const int count = expert < args.experts ? counts[expert] : 0;
    const int padded = ceil_div(count, args.alignment) * args.alignment;
    int packed_end = padded;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int before = __shfl_up_sync(kWholeWarp, packed_end, distance);
      if (lane() >= distance) packed_end += before;
    }
    packed_end += total;
    total = __shfl_sync(kWholeWarp, packed_end, kWarpSize - 1);
    if (expert >= args.experts) continue;
    const int limit = limit_of(args, expert);
    const int start =
        args.rows_per_expert > 0 ? limit - args.rows_per_expert : min(packed_end - padded, limit);
    cursors[expert] += start;
    counts[expert] = min(start + count, limit);
    ends[expert] = min(start + padded, limit);
    if (!is_first_block()) continue;
    args.offsets[expert] = ends[expert], args.counts[expert] = counts[expert] - start;
  }
  __syncwarp();
}

// One warp replaces the experts in `tile` by slots, in order.
__device__ __forceinline__ void assign_slots(const GroupArgs& args, int* tile, int picks,
                                             int* cursors) {
  for (int base = 0; base < picks; base += kWarpSize) {
    const int expert = base + lane() < picks ? tile[base + lane()] : -1;
    const uint32_t same = __match_any_sync(kWholeWarp, expert);
    const int earlier = __popc(same & ((1u << lane()) - 1));
    const int cursor = expert >= 0 ? cursors[expert] : 0, slot = cursor + earlier;
    __syncwarp();
    if (expert >= 0) tile[base + lane()] = slot < limit_of(args, expert) ? slot : kNoRoom;
    if (expert >= 0 && earlier == 0) cursors[expert] = cursor + __popc(same);
    __syncwarp();
  }
}

// A pick for which there is no room makes its token NaN, so that it cannot go unnoticed.
__device__ __forceinline__ Pick pick_at(int slot, float weight) {
  return slot == kNoRoom ? Pick{0, CUDART_NAN_F} : Pick{slot, weight};
}

// Copies units [first, end) of a row to each lane's slot. A null source gives zeros.
template <class Unit, class Address>
__device__ __forceinline__ void scatter(const char* source, int first, int end, int slot,
                                        Address address_of) {
  Unit data[kUnitsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kUnitsInFlight; ++i) {
    const int unit = first + i * kWarpSize + lane();
    if (source != nullptr && unit < end) data[i] = reinterpret_cast<const Unit*>(source)[unit];
  }
  for (uint32_t holders = __ballot_sync(kWholeWarp, slot >= 0); holders; holders &= holders - 1) {
    const int target = __shfl_sync(kWholeWarp, slot, __ffs(holders) - 1);
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      const int unit = first + i * kWarpSize + lane();
      if (unit < end) *reinterpret_cast<Unit*>(address_of(target, unit * sizeof(Unit))) = data[i];
    }
  }
}

// A row's pieces are those of its values, then those of its scales. Row -1 is all zeros.
__device__ __forceinline__ void scatter_piece(const GroupArgs& args, int64_t row, int piece,
                                              int slot) {
  const int first = piece * kUnitsInFlight * kWarpSize;
  const int units = args.row_bytes >> (__ffs(args.unit) - 1);
  if (first < units) {
    const char* source = row < 0 ? nullptr : args.source + row * args.row_bytes;
    const auto address_of = [&](int64_t target, int byte) {
      return args.output + target * args.row_bytes + byte;
    };
    if (args.unit == kVectorBytes) return scatter<uint4>(source, first, units, slot, address_of);
    if (args.unit == 4) return scatter<uint32_t>(source, first, units, slot, address_of);
    return scatter<uint8_t>(source, first, units, slot, address_of);
  }
  const int bytes = args.scales.row_bytes;
  const int start =
      first - ceil_div(units, kUnitsInFlight * kWarpSize) * kUnitsInFlight * kWarpSize;
  const char* source = row < 0 ? nullptr : args.source_scales + row * bytes;
  const auto address_of = [&](int target, int byte) {
    const Divided place = args.scale_rows.divide(target);
    return args.output_scales + place.quotient * args.scale_bytes +
           args.scales.offset(place.remainder, byte);
  };
  if (bytes % 4 == 0) return scatter<uint32_t>(source, start, bytes / 4, slot, address_of);
  scatter<uint8_t>(source, start, bytes, slot, address_of);
}

__global__ void __launch_bounds__(kMaxThreads) group_rows(const __grid_constant__ GroupArgs args) {
  extern __shared__ int by_expert[];
  __shared__ int tile[kMaxThreads];
  int *counts = by_expert, *cursors = counts + args.experts, *ends = cursors + args.experts;
  for (int i = threadIdx.x; i < 2 * args.experts; i += blockDim.x) by_expert[i] = 0;
  const int block_rows = ceil_div(args.rows, static_cast<int>(gridDim.x));
  const int first_row = min(static_cast<int>(blockIdx.x) * block_rows, args.rows);
  const int end_row = min(first_row + block_rows, args.rows);
  const int tile_rows = blockDim.x / args.top_k;
  __syncthreads();
  enter_grid(args, false);

  count_picks(args, first_row * args.top_k, counts, cursors);
  __syncthreads();
  if (warp() == 0) lay_out_groups(args, counts, cursors, ends);

  for (int start = first_row; start < end_row; start += tile_rows) {
    const int rows = min(tile_rows, end_row - start), picks = rows * args.top_k;
    const int pick = start * args.top_k + threadIdx.x;
    const float weight = threadIdx.x < picks ? weight_of(args, pick) : 0.0f;
    if (threadIdx.x < picks) tile[threadIdx.x] = local_expert(args, args.ids[pick]);
    __syncthreads();
    if (warp() == 0) assign_slots(args, tile, picks, cursors);
    __syncthreads();
    if (threadIdx.x < picks) args.picks[pick] = pick_at(tile[threadIdx.x], weight);
    for (int task = warp(); task < rows * args.pieces.value; task += warps()) {
      const auto [row, piece] = args.pieces.divide(task);
      const int slot = lane() < args.top_k ? tile[row * args.top_k + lane()] : -1;
      if (__any_sync(kWholeWarp, slot >= 0)) scatter_piece(args, start + row, piece, slot);
    }
    __syncthreads();
  }
  if (args.alignment == 1) return;

  __syncthreads();  // A block without rows has not yet seen `ends`.
  for (int task = warp() * gridDim.x + blockIdx.x; task < args.experts * args.pieces.value;
       task += warps() * gridDim.x) {
    const auto [expert, piece] = args.pieces.divide(task);
    for (int base = counts[expert]; base < ends[expert]; base += kWarpSize) {
      scatter_piece(args, -1, piece, base + lane() < ends[expert] ? base + lane() : -1);
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    sanitize_ids(const __grid_constant__ SanitizeArgs args) {
  enter_grid(args);
  const Step& step = args.step;
  const int words = ceil_div(step.rows.value, kGroupTokens) * step.ranks();
  for (int word = warp() * gridDim.x + blockIdx.x; word < words; word += warps() * gridDim.x) {
    const int source = word % step.ranks(), group = word / step.ranks();
    mark_empty_rows(step, args.ids, args.invalid_id, source, group, *step.present(source, group));
  }
}

const Registered registered[] = {{"group_rows", group_rows}, {"sanitize_ids", sanitize_ids}};

}  // namespace
}  // namespace moe_a2a
