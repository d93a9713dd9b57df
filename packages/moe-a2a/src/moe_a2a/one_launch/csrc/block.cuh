// A block's warps, and the shared memory through which they pass tiles and their operands.
#pragma once

#include "args.cuh"

namespace moe_a2a::one_launch {

constexpr int kWarps = kThreads / kWarpSize;
// Two warpgroups multiply. The third has the scheduler, the weights' loader and two row loaders.
constexpr int kMathWarps = 8;
constexpr int kMathThreads = kMathWarps * kWarpSize;
constexpr int kSchedulerWarp = kMathWarps;
constexpr int kWeightWarp = kMathWarps + 1;
constexpr int kRowThreads = 2 * kWarpSize;
// One thread starts the copies of the weights. Their scales take the whole warp.
constexpr int kWeightThreads =
    OfRouted::Weights::kScaleBytes + OfShared::Weights::kScaleBytes > 0 ? kWarpSize : 1;
constexpr int kMathBarrier = 1;

constexpr int kPostedTiles = 4;
constexpr int kStagedRows = 32;
constexpr int kStagedVectors = 33;  // One more than a row has, against bank conflicts.
constexpr int kLineVectors = kLineBytes / sizeof(uint4);

// See order.cuh.
struct Tile {
  Gemm gemm;  // kGemms ends the block's work.
  int expert;
  int unit;
  int room;  // Of the unit's activations.
  int column;
  int rows;
  bool has_sole_use;  // No other tile reads these weights.
  bool of_shared_expert;
  // For each row: the line of this rank's memory where its input begins, and where its result goes.
  uint32_t lines[kTileRows];
  uint32_t homes[kTileRows];

  __device__ __forceinline__ bool is_shared() const { return kHasSharedExpert && of_shared_expert; }
  __device__ __forceinline__ const Bank& bank(const Args& args) const {
    return args.banks[is_shared()];
  }

  __device__ __forceinline__ int run(const Args& args) const {
    return gemm == kFirst ? bank(args).run : 0;
  }

  // Where a box's row lies in the expert's matrix. A last box may reach beyond that.
  __device__ __forceinline__ int weight_row(const Args& args, int box, int row_in_box) const {
    if (!kIsGated || gemm != kFirst) return (2 * column + box) * kBlock + row_in_box;
    const int row = column * kBlock + row_in_box, run = bank(args).run;
    return row + (run == 0 ? box * bank(args).intermediate : (row & -run) + box * run);
  }
};

// One step of a tile. Lines of 128 bytes are swizzled, as the tensor cores read them.
template <class P>
struct Operands {
  uint4 weights[4][kBlock / 2][P::kWeightBytes / sizeof(uint4)];  // A box has two quarters.
  uint4 rows[P::kRowLines][P::kUnitRows][kLineVectors];
};

template <class P>
struct alignas(16) Scales {
  float rows[P::kIsFp8 ? kTileRows : 0];
  float blocks[P::Weights::kHasBlockScales ? 4 : 0];  // One for each quarter.
  // For each weight row, the aligned words that hold its scales. FP8 rows have whole blocks, so
  // there a step's scales fill one word.
  std::conditional_t<P::kIsFp8, uint32_t, uint2>
      groups[P::Weights::kScaleBytes > 0 ? 2 * kBlock : 0];
};

template <class P>
__device__ __forceinline__ uint32_t steps_of(uint32_t depth) {
  return ceil_div<uint32_t>(depth, P::kDepth);
}

// Room for a step of either product.
template <template <class> class Part>
union ForBoth {
  Part<OfRouted> routed;
  Part<OfShared> shared;

  template <class P>
  __device__ __forceinline__ Part<P>& of() {
    return *reinterpret_cast<Part<P>*>(this);
  }
};

constexpr int kStages = (192 << 10) / sizeof(ForBoth<Operands>);

// What one block needs while it sorts the picks.
struct Sorting {
  static constexpr int kEntries = 32 << 10;

  uint32_t counts[kMaxStarts];
  uint32_t lists[kEntries];
};

struct alignas(1024) Shared {
  union {
    ForBoth<Operands> operands[kStages];
    Sorting sorting;
  };
  ForBoth<Scales> scales[kStages];
  uint4 staged[kStagedRows][kStagedVectors];
  Tile tiles[kPostedTiles];
  alignas(16) uint32_t starts[kMaxStarts];
  uint32_t expert_rows[kMaxLocalExperts];
  uint32_t first_units[kMaxLocalExperts + 1];
  uint32_t active[kMaxRanks / 32];
  uint64_t round;
  uint64_t filled[kStages], drained[kStages];
  // A tile is posted once its weights are known, and ready once its rows have arrived.
  uint64_t posted[kPostedTiles], ready[kPostedTiles], finished[kPostedTiles];
  uint64_t wants_tile;

  __device__ __forceinline__ bool is_active(int rank) const {
    return active[rank / 32] >> rank % 32 & 1;
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

__device__ __forceinline__ Shared& shared() {
  extern __shared__ Shared memory[];
  return memory[0];
}

// A value that all lanes have. Knowing that, the compiler keeps it where wgmma can read it.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ void sync_math_warps() { ptx::barrier_sync<kMathBarrier>(kMathThreads); }

__device__ __forceinline__ uint32_t inner_line(const Bank& bank, uint32_t room, uint32_t row) {
  return bank.inner / kLineBytes + (room * kTileRows + row) * bank.inner_lines;
}

// The row of the results that the shared expert writes for a token.
__device__ __forceinline__ int shared_result(const Shape& shape, int token) {
  return shape.capacity * shape.most_picks + token;
}

// Counts the uses of a ring of places, each with barriers of its own.
template <int kPlaces>
struct Turn {
  uint32_t count = 0;

  __device__ __forceinline__ Turn after(int uses) const { return {count + uses}; }
  __device__ __forceinline__ uint32_t place() const { return count % kPlaces; }
  __device__ __forceinline__ uint32_t parity() const { return count / kPlaces % 2; }
  __device__ __forceinline__ void await(uint64_t (&barriers)[kPlaces]) const {
    ptx::mbarrier_wait(&barriers[place()], parity());
  }
  // For the use before this one, if there was one.
  __device__ __forceinline__ void await_last(uint64_t (&barriers)[kPlaces]) const {
    ptx::mbarrier_wait(&barriers[place()], parity() ^ 1);
  }
  // Once for the whole warp.
  __device__ __forceinline__ void signal(uint64_t (&barriers)[kPlaces]) const {
    __syncwarp();
    if (lane() == 0) ptx::mbarrier_arrive(&barriers[place()]);
  }
};

__device__ __forceinline__ void init_barriers() {
  constexpr int kFillers = 1 + kRowThreads + (kWeightThreads > 1 ? kWeightThreads : 0);
  Shared& block = shared();
  for (uint64_t& barrier : block.filled) ptx::mbarrier_init(&barrier, kFillers);
  for (uint64_t& barrier : block.drained) ptx::mbarrier_init(&barrier, kMathWarps);
  for (uint64_t& barrier : block.posted) ptx::mbarrier_init(&barrier, 1);
  for (uint64_t& barrier : block.ready) ptx::mbarrier_init(&barrier, 1);
  for (uint64_t& barrier : block.finished) ptx::mbarrier_init(&barrier, kMathWarps);
  ptx::mbarrier_init(&block.wants_tile, 1);
}

// The sum over the lanes before this one. `total` grows by the whole warp's.
__device__ __forceinline__ uint32_t running_sum(uint32_t value, uint32_t& total) {
  uint32_t sum = value;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const uint32_t before = __shfl_up_sync(kWholeWarp, sum, step);
    if (lane() >= step) sum += before;
  }
  const uint32_t start = total + sum - value;
  total += __shfl_sync(kWholeWarp, sum, kWarpSize - 1);
  return start;
}

}  // namespace moe_a2a::one_launch
