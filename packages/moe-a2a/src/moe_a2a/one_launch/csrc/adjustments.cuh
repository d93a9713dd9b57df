// What a weight row does to its finished sums: a factor, and then a bias, both in FP32.
#pragma once

#include "multipliers/steps.cuh"

namespace moe_a2a::one_launch {

template <class P>
constexpr bool kAdjusts = P::kHasBias || P::Weights::kFactors != Factors::kNone;

template <class P>
struct Adjustment {
  float factor = 1;
  float bias = 0;

  Adjustment() = default;

  __device__ Adjustment(const Args& args, const Tile& tile, int box, int row_in_box) {
    const Bank& bank = tile.bank(args);
    const int rows = args.weight_rows(bank, tile.gemm);
    const int row = tile.expert * rows + min(tile.weight_row(args, box, row_in_box), rows - 1);
    if constexpr (P::Weights::kFactors == Factors::kByRow) {
      factor = __ldg(bank.factors[tile.gemm] + row);
    } else if constexpr (P::Weights::kFactors == Factors::kByProjection) {
      const bool has_two = kIsGated && tile.gemm == kFirst;
      factor = __ldg(bank.factors[tile.gemm] + (has_two ? 2 * tile.expert + box : tile.expert));
    }
    if (P::kHasBias && bank.biases[tile.gemm] != nullptr) {
      bias = __bfloat162float(__ldg(bank.biases[tile.gemm] + row));
    }
  }

  __device__ __forceinline__ void apply(float& sum) const {
    sum = fmaf(sum, factor * P::Weights::kShrunkBy, bias);
  }
};

// A thread has four weight rows. Created before the product, this loads their values meanwhile.
template <class P>
class NarrowAdjustments {
 public:
  __device__ NarrowAdjustments(const Args& args, const Tile& tile, Quarters quarters) {
    if constexpr (kAdjusts<P>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t row = quarters.weight_row(i / 2, i % 2);
        rows_[i / 2][i % 2] = Adjustment<P>(args, tile, row / kBlock, row % kBlock);
      }
    }
  }

  __device__ __forceinline__ void apply(Sums& sums) const {
    if constexpr (kAdjusts<P>) {
#pragma unroll
      for (int i = 0; i < P::kNarrowRows; ++i) rows_[i % 2][i / 4 % 2].apply(sums[i % 2][i / 2]);
    }
  }

 private:
  Adjustment<P> rows_[2][2];
};

template <class P>
__device__ __forceinline__ void adjust_wide(const Args& args, const Tile& tile, Sums& sums) {
  if constexpr (kAdjusts<P>) {
#pragma unroll
    for (int i = 0; i < kBlock / 2; ++i) {
      const int box = i / 32, eight = i / 2 % 16, odd = i % 2;
      const Adjustment<P> row(args, tile, box, 8 * eight + 2 * place_in_quad() + odd);
      row.apply(sums[box][4 * eight + odd]), row.apply(sums[box][4 * eight + 2 + odd]);
    }
  }
}

}  // namespace moe_a2a::one_launch
