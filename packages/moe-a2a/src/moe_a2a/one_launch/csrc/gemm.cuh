// One tile's product. Each step multiplies 128 values deep, and adds that to an FP32 sum under both
// scales. Rows never meet, so a row's bits are the same in any tile.
//
//   narrow  The weights take the tensor cores' fixed side, so few rows cost little. A warpgroup has
//           two quarters of the weights, and each thread needs the scales of many rows.
//   wide    Loading those scales would saturate shared memory. So each warpgroup has 64 rows on the
//           fixed side, and both halves of the weights.
#pragma once

#include "block.cuh"
#include "wgmma.cuh"

namespace moe_a2a::one_launch {

constexpr int kNarrowRows = 64;

// Two products, as ptx::wgmma lays them out: gate and up in the first GEMM, and neighbouring
// columns in the second.
using Sums = float[2][kTileRows / 2];

__device__ __forceinline__ int warpgroup() { return warp() / 4; }

// In a wide tile a thread has two rows, eight apart.
__device__ __forceinline__ int wide_row(int which) { return warp() * 16 + which * 8 + lane() / 4; }

__device__ __forceinline__ const Operands& await_step(const Turn<kStages>& stage) {
  stage.await(shared().filled);
  ptx::fence_proxy_async_shared();  // The rows came by ordinary copies.
  return shared().operands[stage.place()];
}

template <int N>
__device__ __forceinline__ void start_product(float (&products)[N], const uint4* fixed_side,
                                              const uint4* other_side) {
  constexpr int kVectorsDeep = 2;
  const uint64_t a = ptx::swizzled_matrix(fixed_side), b = ptx::swizzled_matrix(other_side);
  ptx::wgmma_begin(products);
#pragma unroll
  for (int vector = 0; vector < kLineVectors; vector += kVectorsDeep) {
    ptx::wgmma(products, a + vector, b + vector, vector > 0);
  }
  ptx::wgmma_commit();
}

__device__ __forceinline__ void multiply_wide(Sums& sums, int steps, Turn<kStages>& stage) {
  const int first_row = uniform(warpgroup()) * 64;
  float products[kBlock / 2] = {};
#pragma unroll 1
  for (const uint32_t end = stage.count + steps; stage.count != end; ++stage.count) {
    const Operands& operands = await_step(stage);
    const Scales& scales = shared().scales[stage.place()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_product(products, operands.rows[first_row], operands.weights[2 * half][0]);
      float factors[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        factors[i / 2][i % 2] = scales.weights[2 * half + i / 2] * scales.rows[wide_row(i % 2)];
      }
      ptx::pin(factors[0]), ptx::pin(factors[1]);
      ptx::wgmma_wait(products);
      if (half == 1) stage.signal(shared().drained);
#pragma unroll
      for (int i = 0; i < kBlock / 2; ++i) {
        sums[half][i] = fmaf(products[i], factors[i / 32][i / 2 % 2], sums[half][i]);
      }
    }
  }
}

// At the least width that holds the tile's rows. Sums beyond those rows mean nothing.
template <int kWidth = kNarrowRows>
__device__ __forceinline__ void multiply_narrow(Sums& sums, Gemm gemm, int rows, int steps,
                                                Turn<kStages>& stage) {
  if constexpr (kWidth > 16) {
    if (rows <= kWidth - 16) return multiply_narrow<kWidth - 16>(sums, gemm, rows, steps, stage);
  }
  const int group = uniform(warpgroup());
  const int quarters[] = {gemm == kFirst ? group : 2 * group,
                          gemm == kFirst ? group + 2 : 2 * group + 1};
  float products[2][kWidth / 2] = {};
#pragma unroll 1
  for (const uint32_t end = stage.count + steps; stage.count != end; ++stage.count) {
    const Operands& operands = await_step(stage);
    const Scales& scales = shared().scales[stage.place()];
    float of_weights[2];
    float2 of_rows[kWidth / 8];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_product(products[half], operands.weights[quarters[half]][0], operands.rows[0]);
      of_weights[half] = scales.weights[quarters[half]];
    }
#pragma unroll
    for (int eight = 0; eight < kWidth / 8; ++eight) {
      of_rows[eight] = reinterpret_cast<const float2*>(scales.rows)[4 * eight + lane() % 4];
    }
    ptx::wgmma_wait(products[0]);
    ptx::pin(products[1]);
    stage.signal(shared().drained);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float factor = of_weights[half] * (i % 2 ? of_rows[i / 4].y : of_rows[i / 4].x);
        sums[half][i] = fmaf(products[half][i], factor, sums[half][i]);
      }
    }
  }
}

}  // namespace moe_a2a::one_launch
