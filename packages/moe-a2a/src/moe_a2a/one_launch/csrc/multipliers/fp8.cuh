// Products with FP8 rows. Each step multiplies 128 values deep, and adds that to an FP32 sum under
// the scales of the rows and of the weights.
#pragma once

#include "steps.cuh"

namespace moe_a2a::one_launch {

template <class P>
class Fp8Multiplier {
 public:
  __device__ __forceinline__ static void wide(Sums& sums, int depth, Turn<kStages>& stage) {
    const int first_row = uniform(warpgroup()) * 64;
    float products[kBlock / 2] = {};
#pragma unroll 1
    for (const uint32_t end = stage.count + steps_of<P>(depth); stage.count != end; ++stage.count) {
      const Operands<P>& operands = await_step<P>(stage);
      const Scales<P>& scales = shared().scales[stage.place()].of<P>();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        start_product(products, operands.rows[0][first_row], operands.weights[2 * half][0]);
        float factors[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          factors[i / 2][i % 2] =
              block_scale(scales, 2 * half + i / 2) * scales.rows[wide_row(i % 2)];
        }
        ptx::pin<4>(factors[0]);
        finish_product(products);
        if (half == 1) stage.signal(shared().drained);
#pragma unroll
        for (int i = 0; i < kBlock / 2; ++i) {
          sums[half][i] = fmaf(products[i], factors[i / 32][i / 2 % 2], sums[half][i]);
        }
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void narrow(Sums& sums, Quarters quarters, int depth,
                                                Turn<kStages>& stage) {
    if constexpr (P::kIsUnpacked) {
      narrow_from_registers<kWidth>(sums, quarters, depth, stage);
    } else {
      narrow_from_memory<kWidth>(sums, quarters, depth, stage);
    }
  }

 private:
  // Beside all the sums, the registers hold the products of so many rows.
  static constexpr int kRowsAtOnce = 64;

  __device__ __forceinline__ static float block_scale(const Scales<P>& scales, int quarter) {
    if constexpr (P::Weights::kHasBlockScales) return scales.blocks[quarter];
    return 1;
  }

  template <int N>
  __device__ __forceinline__ static void start_product(float (&products)[N],
                                                       const uint4* fixed_side,
                                                       const uint4* other_side) {
    const uint64_t a = ptx::swizzled_matrix(fixed_side), b = ptx::swizzled_matrix(other_side);
    ptx::pin<N>(products);
    ptx::wgmma_fence();
#pragma unroll
    for (int vector = 0; vector < kLineVectors; vector += kVectorsDeep) {
      ptx::Wgmma<2 * N>::e4m3(products, a + vector, b + vector, vector > 0);
    }
    ptx::wgmma_commit();
  }

  template <int N>
  __device__ __forceinline__ static void finish_product(float (&products)[N]) {
    ptx::wgmma_wait<0>();
    ptx::pin<N>(products);
  }

  // The scales of the rows that a thread has in a narrow tile.
  template <int kWidth>
  struct RowScales {
    float2 pairs[kWidth / 8];

    __device__ explicit RowScales(const float* scales) {
#pragma unroll
      for (int eight = 0; eight < kWidth / 8; ++eight) {
        pairs[eight] = reinterpret_cast<const float2*>(scales)[4 * eight + place_in_quad()];
      }
    }
    __device__ __forceinline__ float of_sum(int i) const {
      return i % 2 ? pairs[i / 4].y : pairs[i / 4].x;
    }
  };

  template <int kWidth>
  __device__ __forceinline__ static void narrow_from_memory(Sums& sums, Quarters quarters,
                                                            int depth, Turn<kStages>& stage) {
    float products[2][kWidth / 2] = {};
#pragma unroll 1
    for (const uint32_t end = stage.count + steps_of<P>(depth); stage.count != end; ++stage.count) {
      const Operands<P>& operands = await_step<P>(stage);
      const Scales<P>& scales = shared().scales[stage.place()].of<P>();
      float of_weights[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        start_product(products[half], operands.weights[quarters[half]][0], operands.rows[0][0]);
        of_weights[half] = block_scale(scales, quarters[half]);
      }
      const RowScales<kWidth> of_rows(scales.rows);
      finish_product(products[0]);
      ptx::pin<kWidth / 2>(products[1]);
      stage.signal(shared().drained);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          sums[half][i] =
              fmaf(products[half][i], of_weights[half] * of_rows.of_sum(i), sums[half][i]);
        }
      }
    }
  }

  // The unpacker folds the weights' scales into their values, in a unit that it chooses for each
  // weight row. The sums count in that unit until the end.
  template <int kWidth>
  __device__ __forceinline__ static void narrow_from_registers(Sums& sums, Quarters quarters,
                                                               int depth, Turn<kStages>& stage) {
    typename P::Weights::ToFp8 unpackers[4];  // By half and row.
    const auto scale_sums = [&](int row, float factor) {
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] *= factor;
    };
    constexpr int kRest = kWidth % kRowsAtOnce;
    float products[kRowsAtOnce / 2] = {}, products_of_rest[std::max(kRest / 2, 1)] = {};
#pragma unroll 1
    for (const uint32_t end = stage.count + steps_of<P>(depth); stage.count != end; ++stage.count) {
      const Operands<P>& operands = await_step<P>(stage);
      int exponents[4];
      bool all_fit = true;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const uint8_t* scales = group_scales<P>(stage, quarters, row / 2, row % 2, 0, kBlock);
        exponents[row] = scales[place_in_quad()];
        all_fit &= unpackers[row].holds(exponents[row]);
      }
      if (!__all_sync(kWholeWarp, all_fit)) {
#pragma unroll
        for (int row = 0; row < 4; ++row)
          scale_sums(row, unpackers[row].make_room_for(exponents[row]));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t weights[8][2];  // By vector and row.
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          Codes<P::Weights::kBits> codes;
          uint32_t values[8];
          load_codes(operands, quarters.weight_row(half, which), codes);
          unpackers[2 * half + which].unpack(codes, exponents[2 * half + which], values);
#pragma unroll
          for (int vector = 0; vector < 8; ++vector) weights[vector][which] = values[vector];
        }
        ptx::pin<16>(weights[0]);
#pragma unroll
        for (int first = 0; first < kWidth - kRest; first += kRowsAtOnce) {
          add_rows(sums[half], products, weights, stage, first,
                   half == 1 && first + kRowsAtOnce == kWidth);
        }
        if constexpr (kRest > 0) {
          add_rows(sums[half], products_of_rest, weights, stage, kWidth - kRest, half == 1);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) scale_sums(row, unpackers[row].unit());
  }

  // Adds the step's products of one quarter with 2 N rows.
  template <int N>
  __device__ __forceinline__ static void add_rows(float* sums, float (&products)[N],
                                                  const uint32_t (&weights)[8][2],
                                                  const Turn<kStages>& stage, int first_row,
                                                  bool ends_step) {
    const Operands<P>& operands = shared().operands[stage.place()].of<P>();
    const uint64_t rows = ptx::swizzled_matrix(operands.rows[0][first_row]);
    ptx::pin<N>(products);
    ptx::wgmma_fence();
#pragma unroll
    for (int vector = 0; vector < kLineVectors; vector += kVectorsDeep) {
      ptx::Wgmma<2 * N>::e5m2(products, weights[vector], rows + vector, vector > 0);
    }
    ptx::wgmma_commit();
    const RowScales<2 * N> of_rows(shared().scales[stage.place()].of<P>().rows + first_row);
    finish_product(products);
    if (ends_step) stage.signal(shared().drained);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[first_row / 2 + i] = fmaf(products[i], of_rows.of_sum(i), sums[first_row / 2 + i]);
    }
  }
};

}  // namespace moe_a2a::one_launch
