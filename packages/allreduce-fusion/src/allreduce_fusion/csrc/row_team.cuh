// The threads that work on one row: thread t holds vectors t, t + size, and so on.
//
// Their number depends on the row's length alone, so a row's norm has the same bits in any batch
// and transport. _maths.py adds in the same order; no product may fuse with a following sum.
//
// With few rows one SM would be the bottleneck, so a team then spans several blocks. Its warps meet
// through a table in this rank's memory instead of one in shared memory.
#pragma once

#include "round.cuh"

namespace allreduce {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, step);
  }
  return value;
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

class RowTeam {
 public:
  __device__ __forceinline__ RowTeam(const Args& args, Round& round, int first_row)
      : args_(args),
        round_(round),
        index_((blockIdx.x - first_row * args.plan.blocks_per_row) * args.plan.row_threads +
               threadIdx.x) {}

  __device__ __forceinline__ int index() const { return index_; }
  __device__ __forceinline__ int size() const {
    return args_.plan.blocks_per_row * args_.plan.row_threads;
  }

  // Calls visit(column) for this thread's columns.
  template <class Visit>
  __device__ __forceinline__ void each(int columns, Visit visit) const {
#pragma unroll 1
    for (int column = index_; column < columns; column += size()) visit(column);
  }

  // A barrier for the team's threads in this block.
  __device__ __forceinline__ void sync() const {
    asm volatile("barrier.sync 1, %0;" ::"r"(args_.plan.row_threads) : "memory");
  }

  // Likewise, and tells whether `condition` holds for any of them.
  __device__ __forceinline__ bool sync_any(bool condition) const {
    uint32_t any = condition;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, 1, %1, p;"
        "  selp.u32 %0, 1, 0, p; }"
        : "+r"(any)
        : "r"(args_.plan.row_threads)
        : "memory");
    return any;
  }

  // Enters a warp's value, which is not negative, in one of the row's tables.
  __device__ __forceinline__ void post(float (*shared)[kWarpSize], int row, int table,
                                       float value) const {
    if (lane() != 0) return;
    if (args_.plan.blocks_per_row == 1) {
      shared[table][index_ / kWarpSize] = value;
    } else {
      ptx::st_relaxed_sys(in_memory(row, table) + index_ / kWarpSize, __float_as_uint(value));
    }
  }

  // After a sync(), gives lane i the value of warp i, or 0.
  __device__ __forceinline__ float collect(float (*shared)[kWarpSize], int row, int table) const {
    if (lane() >= size() / kWarpSize) return 0.0f;
    if (args_.plan.blocks_per_row == 1) return shared[table][lane()];
    const uint32_t* entry = in_memory(row, table) + lane();
    uint32_t word;
    const bool arrived = round_.await(args_.channel.rank, kSum, [&] {
      return (word = ptx::ld_relaxed_sys(entry)) != kEmptyWord;
    });
    return __uint_as_float(arrived ? word : kNanWord);
  }

  // A row may take two of these reductions.
  __device__ __forceinline__ float sum(int row, float value) {
    return warp_sum(of_warps(row, warp_sum(value)));
  }

  // Of magnitudes. NaN wins.
  __device__ __forceinline__ float max(int row, float value) {
    const auto warp_max = [](float it) {
      return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(it)));
    };
    return warp_max(of_warps(row, warp_max(value)));
  }

 private:
  // Two tables in turn spare a second barrier.
  __device__ __forceinline__ float of_warps(int row, float value) {
    __shared__ float tables[2][kWarpSize];
    turn_ ^= 1;
    post(tables, row, turn_, value);
    sync();
    return collect(tables, row, turn_);
  }

  __device__ __forceinline__ uint32_t* in_memory(int row, int table) const {
    return round_.tables() + (row * args_.plan.tables + table) * kWarpSize;
  }

  const Args& args_;
  Round& round_;
  const int index_;
  int turn_ = 0;
};

}  // namespace allreduce
