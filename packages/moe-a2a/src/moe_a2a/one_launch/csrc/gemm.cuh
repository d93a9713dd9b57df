// One tile's product. The weights take the tensor cores' fixed side, so few rows cost little.
//
// Each step multiplies 128 values deep, and adds the product to an FP32 sum under both scales. A
// row's columns never meet another's, so its bits are the same in a tile of any width.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

// For each half, 64 weight rows by the tile's rows, as ptx::wgmma lays them out. The halves of a
// warpgroup are gate and up in the first GEMM, and neighbours in the second.
using Sums = float[2][kTileRows / 2];

__device__ __forceinline__ int warpgroup() { return warp() / 4; }

template <int kWidth>
__device__ __forceinline__ void add_scaled(float (&sums)[kTileRows / 2],
                                           float (&products)[kWidth / 2], const Scales& scales,
                                           int half) {
  constexpr int kSixteens = kWidth / 16, kEarly = kSixteens < 2 ? kSixteens : 2;
  const float of_weights = scales.weights[warpgroup()][half];
  float4 factors[kSixteens];
  const auto load = [&](int i) {
    const float4 of_rows = reinterpret_cast<const float4*>(scales.rows)[4 * i + lane() % 4];
    factors[i] = {of_rows.x * of_weights, of_rows.y * of_weights, of_rows.z * of_weights,
                  of_rows.w * of_weights};
  };
#pragma unroll
  for (int i = 0; i < kEarly; ++i) load(i);
  ptx::wgmma_wait(products);
#pragma unroll
  for (int i = 0; i < kSixteens; ++i) {
    if (i + kEarly < kSixteens) load(i + kEarly);
    const auto [x, y, z, w] = factors[i];
    const float by_value[] = {x, y, x, y, z, w, z, w};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sums[8 * i + j] = fmaf(products[8 * i + j], by_value[j], sums[8 * i + j]);
    }
  }
}

template <int kWidth>
__device__ __forceinline__ void multiply_at_width(Sums& sums, Gemm gemm, int steps,
                                                  Turn<kStages>& stage) {
  constexpr int kDepth = 32, kHalfVectors = kBlock / 2 * kLineVectors;
  Shared& block = shared();
  const int first_half = uniform(warpgroup()) * (gemm == kFirst ? 1 : 2);
  const int half_stride = gemm == kFirst ? 2 : 1;
  float products[kWidth / 2] = {};
#pragma unroll 1
  for (const uint32_t end = stage.count + steps; stage.count != end; ++stage.count) {
    stage.await(block.filled);
#ifndef X_NOFENCE
    ptx::fence_proxy_async_shared();  // The rows came by ordinary copies.
#endif
    const Operands& operands = block.operands[stage.place()];
    const uint64_t rows = ptx::swizzled_matrix(operands.rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint64_t weights = ptx::swizzled_matrix(
          operands.weights[0][0] + (first_half + half * half_stride) * kHalfVectors);
      ptx::wgmma_begin(products);
#pragma unroll
      for (int depth = 0; depth < kBlock; depth += kDepth) {
        ptx::wgmma(products, weights + depth / 16, rows + depth / 16, depth > 0);
      }
      ptx::wgmma_commit();
      add_scaled<kWidth>(sums[half], products, block.scales[stage.place()], half);
    }
    stage.signal(block.drained);
  }
}

// At the least width that holds the tile's rows. Sums beyond those rows mean nothing.
template <int kWidth = kTileRows>
__device__ __forceinline__ void multiply(Sums& sums, Gemm gemm, int rows, int steps,
                                         Turn<kStages>& stage) {
  if constexpr (kWidth > 16) {
    if (rows <= kWidth - 16) return multiply<kWidth - 16>(sums, gemm, rows, steps, stage);
  }
  multiply_at_width<kWidth>(sums, gemm, steps, stage);
}

}  // namespace moe_a2a::one_launch
