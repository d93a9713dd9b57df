// What the kernel is given. _abi.py mirrors these structs, and _layout.py places the regions.
#pragma once

#include <cuda_bf16.h>

#include <mnnvl/pipeline.cuh>
#include <mnnvl/watchdog.cuh>

#include "order.cuh"
#include "picks.cuh"
#include "variant.cuh"

namespace moe_a2a::one_launch {

constexpr int kMaxRanks = 256;
constexpr int kMaxLocalExperts = 256;
constexpr int kMaxStarts = MOE_A2A_MAX_STARTS;
constexpr int kThreads = 384;
constexpr int kSharedBytes = 227 << 10;
constexpr int kOwnerShift = 24;
constexpr int kPickBits = 5;

enum Phase : int32_t { kRoutes, kRows, kResults, kPhases };

// The start of every rank's memory. Peers write `flags` and `wanted`; the rest is private.
struct Control {
  uint64_t flags[kPhases][kMaxRanks];
  uint32_t wanted[kMaxLocalExperts];  // The last round in which a hint has named each.
  uint64_t finished_rounds;
  uint32_t active[kMaxRanks / 32];
  uint32_t arrivals[kPhases];
  uint32_t tickets;
};

// Byte offsets into a rank's memory.
struct Regions {
  int64_t starts;    // [source, expert + 1]: where each expert's part of a source's list begins
  int64_t progress;  // [unit]: its finished tiles
  int64_t lists;     // [source, list_pitch]: token << kPickBits | pick, sorted by expert
  int64_t sorted;    // This rank's lists before they travel, if shared memory is too small.
  int64_t results;   // [capacity, top-k]: a BF16 row for each pick; then the shared expert's rows
};

struct Shape {
  int32_t ranks;
  int32_t capacity;  // Tokens per rank.
  int32_t most_picks;
  int32_t hidden;
  int32_t share;  // Experts per rank. The first `larger_ranks` hold one more.
  int32_t larger_ranks;
  int32_t starts_pitch;
  int32_t list_pitch;
  int32_t ring_units;     // The routed experts' activations have room for so many.
  int32_t early_experts;  // Of each rank: the rows that they need travel first.

  __device__ __forceinline__ int experts_of(int rank) const {
    return share + (rank < larger_ranks);
  }
  __device__ __forceinline__ int first_slot_of(int rank) const {
    return rank * share + min(rank, larger_ranks);
  }
};

// Experts of one width and format: this rank's routed ones, or the shared one.
struct Bank {
  const void* scales[kGemms];  // Those that vary along a weight row.
  const float* factors[kGemms];
  const __nv_bfloat16* biases[kGemms];
  int64_t rows;   // The region of tokens: [source, capacity], or [capacity] for the shared expert.
  int64_t inner;  // The region of activations: [room, kTileRows].
  int32_t row_lines;
  int32_t inner_lines;
  int32_t intermediate;
  int32_t run;  // w13 alternates so many gate and up rows, a power of two. With 0, they lie apart.
};

struct Args {
  TensorMap weights[2][kGemms];  // For each bank: [groups of rows, rows in a group, bytes].
  char* memory;                  // This rank's.
  Peers peers;
  Watchdog watchdog;
  Regions regions;
  Picks picks;
  const __nv_bfloat16* x;
  const float* router_weights;
  const float* shared_weights;  // [tokens], or null for ones
  __nv_bfloat16* output;
  const float* gain;  // 1, or NaN while the weights cannot be trusted
  int64_t* load;      // [experts]: the rows that each has had so far
  Shape shape;
  Activation activation;
  int32_t rank;
  uint32_t label;         // Whose round this is. All ranks must give the same.
  int32_t late_senders;   // The blocks that send the later experts' rows. With none, all are early.
  Bank banks[2];          // The routed experts, and the shared one.
  const char* w13;        // Of the routed experts.
  uint32_t expert_bytes;  // In w13.
  bool padding[20];

  template <class T = char>
  __device__ __forceinline__ T* local(int64_t offset) const {
    return reinterpret_cast<T*>(memory + offset);
  }
  __device__ __forceinline__ Control& control() const { return *local<Control>(0); }

  // Of one expert's matrix.
  __device__ __forceinline__ int depth(const Bank& bank, Gemm gemm) const {
    return gemm == kFirst ? shape.hidden : bank.intermediate;
  }
  __device__ __forceinline__ int weight_rows(const Bank& bank, Gemm gemm) const {
    return gemm == kFirst ? (1 + kIsGated) * bank.intermediate : shape.hidden;
  }
  // A tile has two boxes of 128 weight rows: gate and up, or neighbours.
  __device__ __forceinline__ uint32_t column_tiles(const Bank& bank, Gemm gemm) const {
    return ceil_div<uint32_t>(weight_rows(bank, gemm), 2 * kBlock);
  }
};

}  // namespace moe_a2a::one_launch
