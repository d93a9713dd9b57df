// Dispatch into rows that follow one another, in order of source and token, or that are `expanded`
// to one for each pick. stream.cuh has the protocol.
//
// After the pieces of a token's values come those of its tail. In a tail, lane k has the id and the
// weight of pick k, and two words of the scales.
#include <mnnvl/registry.cuh>
#include "stream.cuh"

namespace moe_a2a {
namespace {

constexpr int kSpan = 4;

__device__ __forceinline__ int first_scale_word(const StreamArgs& args, int piece) {
  return (piece - args.value_pieces) * 2 * kWarpSize + lane();
}

__device__ __forceinline__ bool has_pick(const StreamArgs& args, int piece) {
  return piece == args.value_pieces && lane() < args.step.top_k();
}

__device__ __forceinline__ uint4 load_tail(const StreamArgs& args, const Task& task) {
  uint4 tail = {};
  if (has_pick(args, task.piece)) {
    const int64_t pick = int64_t{task.token} * args.step.top_k() + lane();
    if (args.ids.data != nullptr) tail.x = args.ids.among(pick, 0, INT32_MAX);
    if (args.weights != nullptr) tail.y = __float_as_uint(args.weights[pick]);
  }
  const auto scale = [&](int word) {
    const int64_t index = task.token * args.scale_strides[0] + word * args.scale_strides[1];
    return word < args.scale_words ? args.scales[index] : 0;
  };
  const int word = first_scale_word(args, task.piece);
  tail.z = scale(word), tail.w = scale(word + kWarpSize);
  return tail;
}

__device__ __forceinline__ void store_scale(const StreamArgs& args, int row, int word,
                                            uint32_t bits) {
  const int64_t index = row * args.target_scale_strides[0] + word * args.target_scale_strides[1];
  if (word < args.scale_words) args.target_scales[index] = bits;
}

template <bool kExpands>
struct Dispatch {
  static constexpr Phase kPhase = kDispatch;
  using Ring = Stage<kSpan>;

  // What a source has sent, and the lane's slot for it.
  template <class Data>
  struct Sent {
    Data data;
    int slot;
  };

  __device__ static void give(const StreamArgs& args, Task& task, const Ring& stage) {
    if (task.token >= args.step.tokens) return;
    char* cell = stage.of(args.step.rank);
    if (task.piece >= args.value_pieces) {
      *reinterpret_cast<uint4*>(cell) = load_tail(args, task);
    } else if (!is_alone(args)) {
      const Span<kSpan> span(args, task.piece);
      span.store(cell, span.load(args.source + span.offset(task.token)));
    }
  }

  __device__ static void take(const StreamArgs& args, Task& task, const Ring& stage) {
    if (task.piece >= args.value_pieces) return take_tail(args, task, stage);
    const Span<kSpan> span(args, task.piece);
    const char* own = args.source + span.offset(task.token);
    from_each_source<kLinesInFlight / kSpan / (1 + kExpands)>(
        args, task,
        [&](int source) {
          return span.load(is_alone(args) ? own : stage.of(source), InL2::kStays);
        },
        [&](int row, int slot, const Lines<kSpan>& lines) {
          for_each_target(row, slot, [&](int to) {
            span.store(args.target + span.offset(to), lines, InL2::kLeaves);
          });
        });
  }

  __device__ static void take_tail(const StreamArgs& args, Task& task, const Ring& stage) {
    const int word = first_scale_word(args, task.piece);
    from_each_source<4>(
        args, task, [&](int source) { return *reinterpret_cast<const uint4*>(stage.of(source)); },
        [&](int row, int slot, uint4 tail) {
          for_each_target(row, slot, [&](int to) {
            store_scale(args, to, word, tail.z), store_scale(args, to, word + kWarpSize, tail.w);
          });
          if (!has_pick(args, task.piece)) return;
          const float weight = __uint_as_float(tail.y);
          if constexpr (kExpands) {
            if (slot >= 0 && args.target_weights != nullptr) args.target_weights[slot] = weight;
          } else {
            const uint32_t expert = tail.x - args.first_expert;
            const bool is_here = expert < args.local_experts;
            const int64_t pick = int64_t{row} * args.step.top_k() + lane();
            if (args.target_ids != nullptr) args.target_ids[pick] = is_here ? int64_t{expert} : -1;
            if (args.target_weights != nullptr) args.target_weights[pick] = is_here ? weight : 0.0f;
          }
        });
  }

  // Spare rows get no ids, nor does any row after a failure. Padding between experts is zero.
  __device__ static void finish(const StreamArgs& args, bool is_well) {
    if (args.cumulative_counts != nullptr && is_first_block()) {
      for (int expert = threadIdx.x; expert < args.local_experts; expert += blockDim.x) {
        args.cumulative_counts[expert] += args.expert_counts[expert];
      }
    }
    const int warps = blockDim.x / kWarpSize * (is_well ? gridDim.x : 1);
    const int warp =
        threadIdx.x / kWarpSize + (is_well ? blockIdx.x * (blockDim.x / kWarpSize) : 0);
    if constexpr (kExpands) {
      for (int index = warp; index < args.local_experts * args.alignment; index += warps) {
        const int end = args.expert_ends[index / args.alignment],
                  row = end + index % args.alignment;
        const int padded_end = min(ceil_div(end, args.alignment) * args.alignment, args.rows);
        if (static_cast<uint32_t>(row) < padded_end) clear_row(args, row);
      }
    } else if (args.target_ids != nullptr) {
      const int64_t top_k = args.step.top_k(), first = is_well ? args.summary->rows * top_k : 0;
      for (int64_t pick = first + warp * kWarpSize + lane(); pick < args.rows * top_k;
           pick += warps * kWarpSize) {
        args.target_ids[pick] = -1;
        if (args.target_weights != nullptr) args.target_weights[pick] = 0.0f;
      }
    }
  }

 private:
  // A rank without peers stages no values.
  __device__ __forceinline__ static bool is_alone(const StreamArgs& args) {
    return args.step.ranks() == 1;
  }

  template <int kDepth, class Load, class Use>
  __device__ __forceinline__ static void from_each_source(const StreamArgs& args, Task& task,
                                                          Load load, Use use) {
    task.for_all_ranks(args, [&](int base) {
      const int own_row = task.row();
      const auto row_of = [&](int bit) { return __shfl_sync(kWholeWarp, own_row, bit); };
      load_then_use<kDepth>(
          __ballot_sync(kWholeWarp, own_row >= 0),
          [&](int bit) {
            const int slot = kExpands ? slot_of(args, row_of(bit), lane()) : 0;
            return Sent<decltype(load(0))>{load(base + bit), slot};
          },
          [&](int bit, const auto& sent) { use(row_of(bit), sent.slot, sent.data); });
    });
  }

  template <class Action>
  __device__ __forceinline__ static void for_each_target(int row, int slot, Action action) {
    if constexpr (kExpands) {
      for (uint32_t left = __ballot_sync(kWholeWarp, slot >= 0); left != 0; left &= left - 1) {
        action(__shfl_sync(kWholeWarp, slot, __ffs(left) - 1));
      }
    } else {
      action(row);
    }
  }

  __device__ static void clear_row(const StreamArgs& args, int row) {
    auto* vectors = reinterpret_cast<uint4*>(args.target + int64_t{row} * args.row_bytes);
    for (int i = lane(); i < args.row_bytes / kVectorBytes; i += kWarpSize) vectors[i] = {};
    for (int word = lane(); word < args.scale_words; word += kWarpSize)
      store_scale(args, row, word, 0);
    if (args.target_weights != nullptr && lane() == 0) args.target_weights[row] = 0.0f;
  }
};

template <bool kExpands>
__global__ void __maxnreg__(80) compact_dispatch(const __grid_constant__ StreamArgs args) {
  stream<Dispatch<kExpands>>(args);
}

const Registered registered[] = {
    {"compact_dispatch", compact_dispatch<false>},
    {"compact_dispatch_expanded", compact_dispatch<true>},
};

}  // namespace
}  // namespace moe_a2a
