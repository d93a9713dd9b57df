// What the multipliers share. A tile's product is a series of steps along the depth. Rows never
// meet, and every width adds in the same order, so a row's bits are the same in any tile.
//
//   narrow  The weights take the tensor cores' fixed side, so few rows cost little, and the weights
//           may come from registers. A warpgroup has two quarters of them.
//   wide    Each warpgroup has 64 rows on the fixed side, and all the weights. That reads less
//   shared
//           memory, and leaves each warp with whole rows.
#pragma once

#include "../block.cuh"
#include "wgmma.cuh"

namespace moe_a2a::one_launch {

// Two products, as ptx::Wgmma lays them out: one of each box, or in a narrow tile of each quarter.
using Sums = float[2][kTileRows / 2];

constexpr int kVectorsDeep = 2;  // What one instruction multiplies.

__device__ __forceinline__ int warpgroup() { return warp() / 4; }

// In a wide tile a thread has two rows, eight apart.
__device__ __forceinline__ int wide_row(int which) { return warp() * 16 + which * 8 + lane() / 4; }

// A warpgroup's weights in a narrow tile: the same place in both boxes, or one whole box.
class Quarters {
 public:
  __device__ Quarters(Gemm gemm, int run) : alternates_singly_(run == 1) {
    const int group = uniform(warpgroup());
    quarters_[0] = gemm == kFirst ? group : 2 * group;
    quarters_[1] = gemm == kFirst ? group + 2 : 2 * group + 1;
  }

  __device__ __forceinline__ int operator[](int half) const { return quarters_[half]; }

  // Of the tile's 256 weight rows, a thread has two in each quarter, eight apart.
  __device__ __forceinline__ int weight_row(int half, int which) const {
    return quarters_[half] * 64 + warp() % 4 * 16 + which * 8 + lane() / 4;
  }

  // Whether those two have odd numbers in the expert's matrix.
  __device__ __forceinline__ bool is_odd_row(int half) const {
    return alternates_singly_ ? half : lane() / 4 % 2;
  }

 private:
  int quarters_[2];
  bool alternates_singly_;
};

// Calls visit(width) with the least width that holds the rows. Sums beyond them mean nothing.
template <int kWidth, class Visit>
__device__ __forceinline__ void with_least_width(int rows, Visit visit) {
  if constexpr (kWidth > 16) {
    if (rows <= kWidth - 16) return with_least_width<kWidth - 16>(rows, visit);
  }
  visit(std::integral_constant<int, kWidth>{});
}

template <class P>
__device__ __forceinline__ const Operands<P>& await_step(const Turn<kStages>& stage) {
  stage.await(shared().filled);
  ptx::fence_proxy_async_shared();  // The rows came by ordinary copies.
  return shared().operands[stage.place()].of<P>();
}

// This thread's 32 packed values of a weight row.
template <class P>
__device__ __forceinline__ void load_codes(const Operands<P>& operands, int row,
                                           Codes<P::Weights::kBits>& codes) {
  constexpr int kVectors = P::Weights::kBits / 4;
  const int swizzle = P::kWeightBytes == kLineBytes ? lane() / 4 : 0;
  const uint4* vectors = operands.weights[0][0] + row * 4 * kVectors;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint4 vector = vectors[(place_in_quad() * kVectors + i) ^ swizzle];
    memcpy(codes + 4 * i, &vector, sizeof(vector));
  }
}

// The step's scales of one of this thread's weight rows. They keep their place within a word.
template <class P>
__device__ __forceinline__ const uint8_t* group_scales(const Turn<kStages>& stage,
                                                       Quarters quarters, int half, int which,
                                                       uint32_t step, uint32_t depth) {
  constexpr int kBytes = P::Weights::kScaleBytes;
  const uint32_t pitch = depth * kBytes / kBlock;  // It is even.
  const uint32_t skipped = kBytes % 8 ? (quarters.is_odd_row(half) * pitch + step * kBytes) % 4 : 0;
  const auto* words = shared().scales[stage.place()].of<P>().groups;
  return reinterpret_cast<const uint8_t*>(words + quarters.weight_row(half, which)) + skipped;
}

}  // namespace moe_a2a::one_launch
