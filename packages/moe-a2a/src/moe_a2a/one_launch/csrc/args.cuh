// What the kernel is given. _abi.py mirrors these structs, and _layout.py places the regions.
#pragma once

#include <cuda_bf16.h>

#include <mnnvl/formats.cuh>
#include <mnnvl/pipeline.cuh>
#include <mnnvl/watchdog.cuh>

#include "activation.cuh"
#include "picks.cuh"

namespace moe_a2a::one_launch {

using namespace mnnvl;

constexpr int kMaxRanks = 256;
constexpr int kMaxLocalExperts = 256;
constexpr int kMaxStarts = 2048;
constexpr int kThreads = 384;
constexpr int kSharedBytes = 227 << 10;
constexpr int kBlock =
    formats::kBlockFp8Size;  // The values that share a scale, and a step's depth.
constexpr int kTileRows = 128;
constexpr int kLineBytes = 128;  // Quantised rows begin on lines, so no two share one in a cache.
constexpr int kOwnerShift = 24;

enum Phase : int32_t { kRoutes, kRows, kResults, kPhases };
enum Gemm : int32_t { kFirst, kSecond, kGemms };

// The start of every rank's memory. Peers write `flags`; the rest is private.
struct Control {
  uint64_t flags[kPhases][kMaxRanks];
  uint64_t finished_rounds;
  uint32_t active[kMaxRanks / 32];
  uint32_t arrivals[kPhases];
  uint32_t tickets;
};

// Byte offsets into a rank's memory. A quantised row is its FP8 values and then their scales.
struct Regions {
  int64_t starts;    // [source, expert + 1]: where each expert's part of a source's list begins
  int64_t progress;  // [unit]: the tiles of the first GEMM that are finished
  int64_t lists;     // [source, capacity × top-k]: token × top-k + pick, sorted by expert
  int64_t rows;      // [source, capacity]: quantised tokens
  int64_t inner;     // [unit, kTileRows]: quantised activations
  int64_t results;   // [capacity, top-k]: a BF16 row for each pick of this rank's tokens
};

struct Shape {
  int32_t ranks;
  int32_t capacity;  // Tokens a rank.
  int32_t most_picks;
  int32_t hidden;
  int32_t intermediate;
  int32_t share;  // Experts a rank. The first `larger_ranks` hold one more.
  int32_t larger_ranks;
  int32_t starts_pitch;
  int32_t row_lines;
  int32_t inner_lines;
  int32_t early_experts;  // Of each rank: the rows that they need travel first.

  __device__ __forceinline__ int experts_of(int rank) const {
    return share + (rank < larger_ranks);
  }
  __device__ __forceinline__ int first_slot_of(int rank) const {
    return rank * share + min(rank, larger_ranks);
  }
  __device__ __forceinline__ int depth(Gemm gemm) const {
    return gemm == kFirst ? hidden : intermediate;
  }
  // A tile has two blocks of weight rows: gate and up, or neighbours.
  __device__ __forceinline__ int column_tiles(Gemm gemm) const {
    return gemm == kFirst ? intermediate / kBlock : ceil_div(hidden, 2 * kBlock);
  }
};

struct Args {
  TensorMap weights[kGemms];  // [groups of rows, rows in a group, depth]: see loaders.cuh
  const float* weight_scales[kGemms];
  char* memory;  // This rank's.
  Peers peers;
  Watchdog watchdog;
  Regions regions;
  Picks picks;
  const __nv_bfloat16* x;
  const float* router_weights;
  __nv_bfloat16* output;
  const float* gain;  // 1, or NaN while the weights cannot be trusted
  int64_t* load;      // [experts]: the rows that each has had so far
  Shape shape;
  Activation activation;
  int32_t rank;
  uint32_t label;        // Whose round this is. All ranks must give the same.
  int32_t late_senders;  // The blocks that send the later experts' rows. With none, all are early.
  bool interleaved;      // The rows of w13 alternate 8 gate and 8 up.
  bool padding[51];

  template <class T = char>
  __device__ __forceinline__ T* local(int64_t offset) const {
    return reinterpret_cast<T*>(memory + offset);
  }
  __device__ __forceinline__ Control& control() const { return *local<Control>(0); }
};

}  // namespace moe_a2a::one_launch
