// Combine of compact rows. stream.cuh has the protocol.
//
// A token's sum begins with its biases, takes its ranks' rows in ascending order, all in FP32, and
// is rounded once. Where rows are `expanded`, a rank first sums its picks of the token, and rounds
// that. After the pieces of the values comes one for the weights, if there are any: lane k has pick
// k.
#include <mnnvl/registry.cuh>
#include "../../csrc/sums.cuh"
#include "stream.cuh"

namespace moe_a2a {
namespace {

template <class T, int kSpan>
struct Sum {
  typename Lanes<T>::Values values[kSpan] = {};

  __device__ __forceinline__ void add(const Lines<kSpan>& lines) {
#pragma unroll
    for (int i = 0; i < kSpan; ++i) moe_a2a::add<ExactWire<T>>(lines.vectors[i], values[i]);
  }

  // The rounded sum. It then starts again from zero.
  __device__ __forceinline__ Lines<kSpan> take() {
    Lines<kSpan> lines;
#pragma unroll
    for (int i = 0; i < kSpan; ++i) lines.vectors[i] = Lanes<T>::pack(values[i]);
    *this = {};
    return lines;
  }
};

template <class T, int kSpan, bool kExpands>
struct Combine {
  static constexpr Phase kPhase = kCombine;
  using Ring = Cells<kSpan>;

  __device__ static void give(const StreamArgs& args, Task& task, const Cells<kSpan>& cells) {
    if (task.piece == args.value_pieces) return give_weights(args, task, cells);
    const Span<kSpan> span(args, task.piece);
    task.for_all_ranks(args, [&](int base) {
      const int row = task.row();
      if constexpr (kExpands) {
        give_sums(args, span, cells, base, row);
      } else {  // Own rows are summed from where they lie.
        load_then_use<kLinesInFlight / kSpan>(
            __ballot_sync(kWholeWarp, row >= 0 && base + lane() != args.step.rank),
            [&](int bit) {
              return span.load(args.source + span.offset(__shfl_sync(kWholeWarp, row, bit)));
            },
            [&](int bit, const Lines<kSpan>& lines) { span.store(cells.at(base + bit), lines); });
      }
    });
  }

  __device__ static void take(const StreamArgs& args, Task& task, const Cells<kSpan>& cells) {
    if (task.token >= args.step.tokens) return;
    if (task.piece == args.value_pieces) return take_weights(args, task, cells);
    const Span<kSpan> span(args, task.piece);
    Sum<T, kSpan> sum;
#pragma unroll 1
    for (const char* bias : args.biases) {
      if (bias != nullptr) sum.add(span.load(bias + span.offset(task.token)));
    }
    task.for_all_ranks(args, [&](int base) {
      const int own_row = __shfl_sync(kWholeWarp, task.row(), args.step.rank % kWarpSize);
      load_then_use<kLinesInFlight / kSpan>(
          __ballot_sync(kWholeWarp, task.goes_there()),
          [&](int bit) {
            const bool is_own = !kExpands && base + bit == args.step.rank;
            return span.load(is_own ? args.source + span.offset(own_row) : cells.from(base + bit));
          },
          [&](int, const Lines<kSpan>& lines) { sum.add(lines); });
    });
    span.store(args.target + span.offset(task.token), sum.take());
  }

  // A failed step gives NaN.
  __device__ static void finish(const StreamArgs& args, bool is_well) {
    if (is_well) return;
    const auto spoil = [&](void* words, int64_t count) {
      for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
        static_cast<int32_t*>(words)[i] = -1;
    };
    const int64_t tokens = args.step.tokens;
    spoil(args.target, tokens * args.row_bytes / 4);
    if (args.target_weights != nullptr) spoil(args.target_weights, tokens * args.step.top_k());
  }

 private:
  // Each lane takes one pick of one of the sources that have the token, as many as fit the warp.
  __device__ static void give_sums(const StreamArgs& args, const Span<kSpan>& span,
                                   const Cells<kSpan>& cells, int base, int row) {
    const auto [place, pick] = args.picks_per_token.divide(lane());
    const int at_once = args.picks_per_token.divide(kWarpSize).quotient;
    for (uint32_t left = __ballot_sync(kWholeWarp, row >= 0); left != 0;) {
      int bit = -1;
      for (int i = 0; i < at_once; ++i, left &= left - 1) {
        if (i == place) bit = __ffs(left) - 1;
      }
      const int source_row = __shfl_sync(kWholeWarp, row, bit & 31);
      const int slot = bit < 0 ? -1 : slot_of(args, source_row, pick);
      const uint32_t items = __ballot_sync(kWholeWarp, slot >= 0);
      const uint32_t later = items >> lane() >> 1 & ((1u << args.step.top_k() - 1 - pick) - 1);
      const uint32_t ends = __ballot_sync(kWholeWarp, later == 0);
      Sum<T, kSpan> sum;
      load_then_use<kLinesInFlight>(
          items,
          [&](int holder) {
            return span.load(args.source + span.offset(__shfl_sync(kWholeWarp, slot, holder)));
          },
          [&](int holder, const Lines<kSpan>& lines) {
            sum.add(lines);
            if (!(ends >> holder & 1)) return;
            span.store(cells.at(base + __shfl_sync(kWholeWarp, bit, holder)), sum.take());
          });
    }
  }

  __device__ static void give_weights(const StreamArgs& args, Task& task,
                                      const Cells<kSpan>& cells) {
    task.for_all_ranks(args, [&](int base) {
      const int own_row = task.row();
      load_then_use<4>(
          __ballot_sync(kWholeWarp, own_row >= 0),
          [&](int bit) {
            const int row = __shfl_sync(kWholeWarp, own_row, bit), top_k = args.step.top_k();
            const int64_t index = kExpands         ? slot_of(args, row, lane())
                                  : lane() < top_k ? int64_t{row} * top_k + lane()
                                                   : -1;
            return index < 0 ? 0.0f : args.weights[index];
          },
          [&](int bit, float weight) {
            *reinterpret_cast<float4*>(cells.at(base + bit)) = {weight};
          });
    });
  }

  __device__ static void take_weights(const StreamArgs& args, Task& task,
                                      const Cells<kSpan>& cells) {
    float sum = 0.0f;
    task.for_all_ranks(args, [&](int base) {
      load_then_use<4>(
          __ballot_sync(kWholeWarp, task.goes_there()),
          [&](int bit) { return *reinterpret_cast<const float*>(cells.from(base + bit)); },
          [&](int, float weight) { sum = __fadd_rn(sum, weight); });
    });
    const int top_k = args.step.top_k();
    if (lane() < top_k) args.target_weights[int64_t{task.token} * top_k + lane()] = sum;
  }
};

template <class T, int kSpan = 1, bool kExpands = false>
__global__ void __maxnreg__(80) compact_combine(const __grid_constant__ StreamArgs args) {
  stream<Combine<T, kSpan, kExpands>>(args);
}

const Registered registered[] = {
    {"compact_combine_bfloat16", compact_combine<__nv_bfloat16>},
    {"compact_combine_float16", compact_combine<__half>},
    {"compact_combine_float32", compact_combine<float>},
    {"compact_combine_spanning_bfloat16", compact_combine<__nv_bfloat16, 4>},
    {"compact_combine_expanded_bfloat16", compact_combine<__nv_bfloat16, 1, true>},
    {"compact_combine_expanded_float16", compact_combine<__half, 1, true>},
    {"compact_combine_expanded_float32", compact_combine<float, 1, true>},
};

}  // namespace
}  // namespace moe_a2a
