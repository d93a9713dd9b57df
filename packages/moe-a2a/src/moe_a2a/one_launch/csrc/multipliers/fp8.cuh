// Products with FP8 rows. Each step multiplies 128 values deep, and adds that to an FP32 sum under
// the scales of the rows and of the weights.
#pragma once

#include "steps.cuh"

namespace moe_a2a::one_launch {

// Makes the two warpgroups start their products in turn, so that one adds while the other
// multiplies. Each waits at a barrier of its own, at which the other arrives.
template <bool kIsUsed>
class Alternation {
 public:
  __device__ Alternation() : own_(kFirstBarrier + uniform(warpgroup())) {
    if (own_ != kFirstBarrier) pass();
  }
  __device__ ~Alternation() {
    if (own_ == kFirstBarrier) await();
  }

  __device__ __forceinline__ void await() const {
    if (kIsUsed) asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(kMathThreads) : "memory");
  }
  __device__ __forceinline__ void pass() const {
    if (kIsUsed) asm volatile("bar.arrive %0, %1;" ::"r"(own_ ^ 1), "n"(kMathThreads) : "memory");
  }

 private:
  static constexpr int kFirstBarrier = kMathBarrier + 1;
  static_assert(kFirstBarrier % 2 == 0);

  const int own_;
};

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
    __device__ __forceinline__ void add(const float* products, float* sums) const {
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] = fmaf(products[i], of_sum(i), sums[i]);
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
    constexpr bool kHoldsBoth = kWidth <= 64;  // Whether the registers hold both halves' products.
    float products[1 + kHoldsBoth][kWidth / 2] = {};
    const Alternation<!kHoldsBoth> turns;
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
      uint32_t weights[2][8][2];  // By half, vector and row.
      const auto unpack = [&](int half) {
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          Codes<P::Weights::kBits> codes;
          uint32_t values[8];
          load_codes(operands, quarters.weight_row(half, which), codes);
          unpackers[2 * half + which].unpack(codes, exponents[2 * half + which], values);
#pragma unroll
          for (int vector = 0; vector < 8; ++vector) weights[half][vector][which] = values[vector];
        }
        ptx::pin<16>(weights[half][0]);
      };
      const float* row_scales = shared().scales[stage.place()].of<P>().rows;
      if constexpr (kHoldsBoth) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          unpack(half);
          start_product(products[half], weights[half], operands.rows[0][0]);
        }
        const RowScales<kWidth> of_rows(row_scales);
        ptx::wgmma_wait<1>();
        ptx::pin<kWidth / 2>(products[0]);
        of_rows.add(products[0], sums[0]);
        finish_product(products[1]);
        stage.signal(shared().drained);
        of_rows.add(products[1], sums[1]);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          unpack(half);
          turns.await();
          start_product(products[0], weights[half], operands.rows[0][0]);
          turns.pass();
          // In the widest tiles, the scales need the registers that the weights leave.
          constexpr bool kScalesWait = kWidth > 96;
          if (kScalesWait) finish_product(products[0]);
          const RowScales<kWidth> of_rows(row_scales);
          if (!kScalesWait) finish_product(products[0]);
          if (half == 1) stage.signal(shared().drained);
          of_rows.add(products[0], sums[half]);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) scale_sums(row, unpackers[row].unit());
  }

  template <int N>
  __device__ __forceinline__ static void start_product(float (&products)[N],
                                                       const uint32_t (&weights)[8][2],
                                                       const uint4* rows) {
    const uint64_t b = ptx::swizzled_matrix(rows);
    ptx::pin<N>(products);
    ptx::wgmma_fence();
#pragma unroll
    for (int vector = 0; vector < kLineVectors; vector += kVectorsDeep) {
      ptx::Wgmma<2 * N>::e5m2(products, weights[vector], b + vector, vector > 0);
    }
    ptx::wgmma_commit();
  }
};

}  // namespace moe_a2a::one_launch
