// The threads that work on one row: one block, or with few rows several.
//
// Either team adds a row's squares in the same order, so its norm has the same bits in any batch:
// the values of a vector by halves; vectors 1792 apart in sequence; 32 neighbours by halves; then
// those 56 sums, 28 apart first and by halves. maths.py does the same. No product may fuse with a
// following sum.
#pragma once

#include "round.cuh"

namespace allreduce {

constexpr int kBlockThreads = kBlockWarps * kWarpSize;
constexpr int kRowBarrier = 1;
constexpr int kStateBarrier = 2;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
}

// Of magnitudes. NaN wins.
__device__ __forceinline__ float warp_max(float value) {
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(value)));
}

template <int N>
__device__ __forceinline__ float sum_of_squares(const float (&values)[N]) {
  float squares[N];
#pragma unroll
  for (int i = 0; i < N; ++i) squares[i] = __fmul_rn(values[i], values[i]);
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) squares[i] += squares[i + half];
  }
  return squares[0];
}

__device__ __forceinline__ float inverse_rms(const Plan& plan, float squares, float eps) {
  return __frcp_rn(__fsqrt_rn(__fmul_rn(squares, plan.inverse_hidden) + eps));
}

// The floats that lie beside vector `column` of a row of N-value vectors.
template <int N>
__device__ __forceinline__ void load_floats(const uint4* row, int64_t column, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const uint4 part = row[column * (N / 4) + i];
    memcpy(values + 4 * i, &part, sizeof(part));
  }
}

template <int N>
__device__ __forceinline__ void store_floats(uint4* row, int64_t column, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    uint4 part;
    memcpy(&part, values + 4 * i, sizeof(part));
    row[column * (N / 4) + i] = part;
  }
}

template <class T>
__device__ __forceinline__ void load_gain(const uint4* gamma, bool is_float, int column,
                                          float center, float (&gain)[formats::kVectorValues<T>]) {
  if (is_float) {
    load_floats(gamma, column, gain);
  } else {
    formats::unpack<T>(gamma[column], gain);
  }
#pragma unroll
  for (float& value : gain) value += center;
}

// A barrier for the row threads of a block.
__device__ __forceinline__ void sync_row_threads(const Plan& plan) {
  ptx::barrier_sync<kRowBarrier>(plan.row_threads);
}

// Likewise, and tells whether `condition` holds for any of them.
__device__ __forceinline__ bool any_row_thread(const Plan& plan, bool condition) {
  return ptx::barrier_any<kRowBarrier>(plan.row_threads, condition);
}

// The ring of own slices, then the stash.
__device__ __forceinline__ uint4* dynamic_shared() {
  extern __shared__ uint4 vectors[];
  return vectors;
}

// Where a row's warps leave one value each. Values are never negative.
using Table = float[2 * kHalfTable];

// One block: thread t has vectors t, t + kBlockThreads, and so on.
class BlockTeam {
 public:
  static constexpr bool kIsSpread = false;
  static constexpr int kBatch = 4;  // Vectors that a thread has the registers to await at once.
  static constexpr int kEagerPolls = 1;

  int turn = 0;  // Which of the block's rows is being worked on.

  // A thread stands for several of the 1792 that the order of the sum speaks of.
  struct Squares {
    static constexpr int kParts = 2 * kHalfTable / kBlockWarps;
    float parts[kParts] = {};

    __device__ __forceinline__ void add(uint32_t column, float value) {
      const uint32_t part = column / kBlockThreads % kParts;
#pragma unroll
      for (int i = 0; i < kParts; ++i) parts[i] += part == i ? value : 0.0f;
    }
  };

  // What a thread keeps of its vectors between an epilogue's passes.
  template <class Value>
  struct Stash {
    Value* values;

    __device__ __forceinline__ Stash(const Args& args, void* row_in_memory) {
      uint4* in_shared = dynamic_shared() + args.plan.kept_rows * args.plan.slice;
      values = static_cast<Value*>(args.stash_is_shared ? in_shared : row_in_memory);
    }
    __device__ __forceinline__ Value& operator[](uint32_t column) { return values[column]; }
  };

  __device__ __forceinline__ explicit BlockTeam(const Args& args) : plan_(args.plan) {}

  // Calls visit(column) for this thread's columns.
  template <class Visit>
  __device__ __forceinline__ void each(uint32_t columns, Visit visit) const {
#pragma unroll 1
    for (uint32_t column = threadIdx.x; column < columns; column += kBlockThreads) visit(column);
  }

  // A place in the ring for what this rank need not send to itself.
  __device__ __forceinline__ uint4& kept(uint32_t index) const {
    return dynamic_shared()[(turn & (plan_.kept_rows - 1)) * plan_.slice + index];
  }

  __device__ __forceinline__ bool is_last(uint32_t column) const {
    return column + kBlockThreads >= plan_.vectors;
  }

  __device__ __forceinline__ void post(Table* tables, int table, Squares squares) const {
#pragma unroll
    for (int i = 0; i < Squares::kParts; ++i) {
      if (i * kBlockThreads >= plan_.vectors) break;
      post(tables[table] + i * kBlockWarps, warp_sum(squares.parts[i]));
    }
  }

  __device__ __forceinline__ void await_posts() const { sync_row_threads(plan_); }

  __device__ __forceinline__ float collect(Table* tables, int table) const {
    const auto entry = [&](int index) {
      return lane() < kHalfTable && index * kWarpSize < plan_.vectors ? tables[table][index] : 0.0f;
    };
    return warp_sum(entry(lane()) + entry(lane() + kHalfTable));
  }

  __device__ __forceinline__ float sum(Squares squares) {
    post(next_table(), 0, squares);
    await_posts();
    return collect(two_tables(), table_);
  }

  __device__ __forceinline__ float max(float value) {
    post(*next_table(), warp_max(value));
    await_posts();
    return warp_max(lane() * kWarpSize < plan_.row_threads ? two_tables()[table_][lane()] : 0.0f);
  }

 private:
  // Two tables in turn spare a second barrier.
  __device__ __forceinline__ static Table* two_tables() {
    __shared__ Table tables[2];
    return tables;
  }
  __device__ __forceinline__ Table* next_table() { return two_tables() + (table_ ^= 1); }

  __device__ __forceinline__ static void post(float* entries, float value) {
    if (lane() == 0) entries[threadIdx.x / kWarpSize] = value;
  }

  const Plan& plan_;
  int table_ = 0;
};

// Several blocks, for one row only: a thread has one vector. Their tables lie in this rank's
// memory, where a value announces itself as data does.
class SpreadTeam {
 public:
  static constexpr bool kIsSpread = true;
  static constexpr int kBatch = 8;
  static constexpr int kEagerPolls = 16;

  struct Squares {
    float value = 0.0f;

    __device__ __forceinline__ void add(uint32_t, float squares) { value = squares; }
  };

  template <class Value>
  struct Stash {
    Value value = {};

    __device__ __forceinline__ Stash(const Args&, void*) {}
    __device__ __forceinline__ Value& operator[](uint32_t) { return value; }
  };

  __device__ __forceinline__ SpreadTeam(const Args& args, Round& round, int row, uint32_t column)
      : args_(args), round_(round), row_(row), column_(column) {}

  template <class Visit>
  __device__ __forceinline__ void each(uint32_t columns, Visit visit) const {
    if (column_ < columns) visit(column_);
  }

  __device__ __forceinline__ void post(Table*, int table, Squares squares) const {
    post(table, warp_sum(squares.value));
  }

  __device__ __forceinline__ void await_posts() const {}

  __device__ __forceinline__ float collect(Table*, int table) const {
    const float2 pair = await_entries(table);
    return warp_sum(pair.x + pair.y);
  }

  // A row may take two of these reductions.
  __device__ __forceinline__ float sum(Squares squares) {
    post(nullptr, table_, squares);
    return collect(nullptr, table_++);
  }

  __device__ __forceinline__ float max(float value) {
    post(table_, warp_max(value));
    const float2 pair = await_entries(table_++);
    return warp_max(__uint_as_float(::max(__float_as_uint(pair.x), __float_as_uint(pair.y))));
  }

 private:
  __device__ __forceinline__ uint32_t* entries(int table) const {
    return round_.tables() + (row_ * args_.plan.tables + table) * kTableWords;
  }

  __device__ __forceinline__ void post(int table, float value) const {
    if (lane() != 0 || column_ >= args_.plan.vectors) return;
    ptx::st_relaxed_sys(entries(table) + column_ / kWarpSize, __float_as_uint(value));
  }

  // Those of warp `lane` and of the warp 28 further on, or 0 for a warp that the row lacks.
  __device__ __forceinline__ float2 await_entries(int table) const {
    const uint32_t* entry = ptx::computed_once(entries(table) + lane());
    const int first_column = lane() < kHalfTable ? lane() * kWarpSize : args_.plan.vectors;
    const bool has_low = first_column < args_.plan.vectors;
    const bool has_high = first_column + kHalfTable * kWarpSize < args_.plan.vectors;
    uint32_t low = 0, high = 0;
    const bool arrived = round_.await(args_.workspace.rank, kSum, [&] {
      if (has_low) low = ptx::ld_relaxed_sys(entry);
      if (has_high) high = ptx::ld_relaxed_sys(entry + kHalfTable);
      return low != kEmptyWord && high != kEmptyWord;
    });
    return {__uint_as_float(arrived ? low : kNanWord), __uint_as_float(high)};
  }

  const Args& args_;
  Round& round_;
  const int row_;
  const uint32_t column_;
  int table_ = 0;
};

}  // namespace allreduce
