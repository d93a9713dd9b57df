// A tile's outputs pass through shared memory, so that every store is 128 bytes or more of one row.
#pragma once

#include "multipliers/steps.cuh"

namespace moe_a2a::one_launch {

// A narrow tile's rows are spread over all math warps, which turn kStagedRows of them at a time.
// This calls stage(eight, staged_row) for each kAtOnce rows, and then store(first_row, fetch()).
template <int kMostRows, int kAtOnce, class Stage, class Fetch, class Store>
__device__ __forceinline__ void transpose(int rows, Stage stage, Fetch fetch, Store store) {
  sync_math_warps();
#pragma unroll
  for (int first = 0; first < kMostRows; first += kStagedRows) {
    if (first >= rows) break;
#pragma unroll
    for (int row = 0; row < kStagedRows; row += kAtOnce) {
      if (first + row < rows) stage((first + row) / 8, row);
    }
    sync_math_warps();
    const auto fetched = fetch();
    sync_math_warps();
    store(first, fetched);
  }
}

template <int N>
struct Vectors {
  uint4 all[N];
};

// For rows of 32 vectors. It calls store(row, vector) with this lane's part of a row.
template <int kMostRows, class Stage, class Store>
__device__ __forceinline__ void transpose_to_warps(int rows, Stage stage, Store store) {
  constexpr int kEach = kStagedRows / kMathWarps;
  const auto fetch = [] {
    Vectors<kEach> vectors;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      vectors.all[i] = shared().staged[i * kMathWarps + warp()][lane()];
    return vectors;
  };
  transpose<kMostRows, 8>(rows, stage, fetch, [&](int first, const Vectors<kEach>& vectors) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i * kMathWarps < rows) store(first + i * kMathWarps + warp(), vectors.all[i]);
    }
  });
}

// In a wide tile a warp has whole rows, so it needs no other warp. It stages eight rows at a time,
// with their vectors swizzled against bank conflicts.
template <int kRowVectors>
__device__ __forceinline__ uint4* staged_by_warp(int row, int vector) {
  return shared().staged[warp() * (kStagedRows / kMathWarps)] + row * kRowVectors + (vector ^ row);
}

// Calls store(row, index, vector) for what the warp has just staged.
template <int kRowVectors, class Store>
__device__ __forceinline__ void unstage(int which, Store store) {
  constexpr int kAtOnce = kWarpSize / kRowVectors;
  const int row = lane() / kRowVectors, index = lane() % kRowVectors;
  uint4 vectors[8 / kAtOnce];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8 / kAtOnce; ++i) {
    vectors[i] = *staged_by_warp<kRowVectors>(i * kAtOnce + row, index);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8 / kAtOnce; ++i) {
    store(warp() * 16 + which * 8 + i * kAtOnce + row, index, vectors[i]);
  }
}

__device__ __forceinline__ uint32_t to_bfloat16_pair(float low, float high) {
  return formats::bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// The BF16 pair of value(i) and value(i + 1).
template <class Value>
__device__ __forceinline__ uint32_t pair_at(Value value, int i) {
  return to_bfloat16_pair(value(i), value(i + 1));
}

// Eight rows of a wide tile, as 128 BF16 values each. `value` takes an index into a half of Sums.
template <class Value, class Store>
__device__ __forceinline__ void pass_wide_bf16(int which, Value value, Store store) {
  constexpr int kRowVectors = kBlock / 8;
#pragma unroll
  for (int first = 0; first < kRowVectors; first += 4) {
    const auto pair = [&](int i) { return pair_at(value, 4 * (first + i) + 2 * which); };
    ptx::store_matrices(staged_by_warp<kRowVectors>(lane() % 8, first + lane() / 8),
                        {pair(0), pair(1), pair(2), pair(3)});
  }
  unstage<kRowVectors>(which, store);
}

}  // namespace moe_a2a::one_launch
