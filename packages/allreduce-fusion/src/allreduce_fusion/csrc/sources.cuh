// What a rank contributes. The whole team calls prepare(), and then load() once a column. One
// thread may call prefetch() earlier.
#pragma once

#include "row_team.cuh"

namespace allreduce {

template <class T>
struct Rows {
  const Args& args;

  template <class Team>
  __device__ __forceinline__ void prepare(Team&, int) const {}

  template <class Team>
  __device__ __forceinline__ uint4 load(Team&, int row, uint32_t column) const {
    return read_once<Team>(args.plan, args.source.rows + row * args.source.row_pitch + column);
  }

  __device__ __forceinline__ void prefetch(int row) const {
    prefetch_row(args.source.rows + row * args.source.row_pitch, args.source.row_pitch);
  }
};

// A token's weighted expert rows, and optionally a shared expert's row, summed in FP32.
template <class T>
struct Experts {
  static constexpr int N = formats::kVectorValues<T>;
  static constexpr int kBatch = 4;  // Loads in flight.

  const Args& args;

  template <class Team>
  __device__ __forceinline__ void prepare(Team&, int) const {}

  template <class Team>
  __device__ __forceinline__ uint4 load(Team&, int row, uint32_t column) const {
    const SourceOperands& in = args.source;
    const uint4 shared = in.shared ? in.shared[int64_t{row} * args.plan.vectors + column] : uint4{};
    float sums[N], addends[N];
    weighted_sum<Team>(row, column, [&](int expert) { return weight(row, expert); }, sums);
    formats::unpack<T>(shared, addends);
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = __fmul_rn(sums[j], in.routed_factor) + addends[j];
    return formats::pack<T>(sums);
  }

  __device__ __forceinline__ void prefetch(int) const {}  // It has several loads in flight.

  __device__ __forceinline__ int64_t entry(int row, int expert) const {
    return args.source.indices ? int64_t{row} * args.source.experts + expert
                               : int64_t{expert} * args.plan.rows + row;
  }

  // Null if there is no such expert, or its index is out of range.
  __device__ __forceinline__ const uint4* expert_row(int row, int expert) const {
    const SourceOperands& in = args.source;
    if (expert >= in.experts) return nullptr;
    const int64_t index = in.indices ? in.indices[entry(row, expert)] : entry(row, expert);
    return index >= 0 && index < in.num_rows ? in.rows + index * in.row_pitch : nullptr;
  }

  __device__ __forceinline__ float weight(int row, int expert) const {
    const SourceOperands& in = args.source;
    if (!in.weights) return 1.0f;
    if (in.weights_are_float) return static_cast<const float*>(in.weights)[entry(row, expert)];
    return static_cast<float>(static_cast<const T*>(in.weights)[entry(row, expert)]);
  }

  template <class Team, class Weight>
  __device__ __forceinline__ void weighted_sum(int row, uint32_t column, Weight weight_of,
                                               float (&sums)[N]) const {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (int first = 0; first < args.source.experts; first += kBatch) {
      const uint4* rows[kBatch];
      uint4 vectors[kBatch] = {};
      float weights[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = expert_row(row, first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i]) vectors[i] = read_once<Team>(args.plan, rows[i] + column);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i]) weights[i] = weight_of(first + i);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float values[N];
        formats::unpack<T>(vectors[i], values);
#pragma unroll
        for (int j = 0; j < N; ++j) sums[j] += __fmul_rn(weights[i], values[j]);
      }
    }
  }
};

// Experts whose rows are each normalised first. A row's 1 / rms joins its weight, and gamma is
// applied to the sum.
template <class T>
struct NormedExperts : Experts<T> {
  using Experts<T>::N;
  using Experts<T>::kBatch;
  using Experts<T>::args;

  // The barriers also keep this call's writes apart from the reads of the previous row.
  template <class Team>
  __device__ __forceinline__ void prepare(Team& team, int row) const {
    __shared__ Table tables[kMaxNormedExperts];
    const SourceOperands& in = args.source;
    const int warp = threadIdx.x / kWarpSize, warps = args.plan.row_threads / kWarpSize;
#pragma unroll 1
    for (int first = 0; first < in.experts; first += kBatch) {
      typename Team::Squares squares[kBatch];
      thread_squares(team, row, first, squares);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < in.experts) team.post(tables, first + i, squares[i]);
      }
    }
    team.await_posts();
#pragma unroll 1
    for (int expert = warp; expert < in.experts; expert += warps) {
      const float weight = this->weight(row, expert);
      const float sum = team.collect(tables, expert);
      if (lane() == 0) weights()[expert] = weight * inverse_rms(args.plan, sum, in.eps);
    }
    sync_row_threads(args.plan);
  }

  template <class Team>
  __device__ __forceinline__ uint4 load(Team&, int row, uint32_t column) const {
    float sums[N], gain[N];
    this->template weighted_sum<Team>(
        row, column, [&](int expert) { return weights()[expert]; }, sums);
    load_gain<T>(args.source.gamma, false, column, args.source.gain_center, gain);
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] *= gain[j];
    return formats::pack<T>(sums);
  }

  template <class Team>
  __device__ __forceinline__ void thread_squares(Team& team, int row, int first,
                                                 typename Team::Squares (&squares)[kBatch]) const {
    const SourceOperands& in = args.source;
    const uint4* rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = this->expert_row(row, first + i);
    }
    team.each(args.plan.vectors, [&](uint32_t column) {
      uint4 vectors[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i]) vectors[i] = rows[i][column];
      }
      float gain[N];
      load_gain<T>(in.gamma, false, column, in.gain_center, gain);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float values[N];
        formats::unpack<T>(vectors[i], values);
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] *= in.gamma_before_norm ? gain[j] : 1.0f;
        squares[i].add(column, sum_of_squares(values));
      }
    });
  }

  __device__ __forceinline__ static float* weights() {
    __shared__ float table[kMaxNormedExperts];
    return table;
  }
};

}  // namespace allreduce
