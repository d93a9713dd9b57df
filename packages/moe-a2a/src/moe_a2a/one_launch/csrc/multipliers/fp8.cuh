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

  // A thread's two weight rows of one half. The unpacker folds the weights' scales into their
  // values, in a unit that it chooses for each row. The sums count in that unit until the end.
  template <int kWidth>
  class PackedHalf {
   public:
    uint32_t weights[8][2];  // By vector and row.

    __device__ PackedHalf(Sums& sums, Quarters quarters, int half)
        : sums_(sums[half]), quarters_(quarters), half_(half) {}

    __device__ __forceinline__ void load(const Turn<kStages>& stage) {
      const Operands<P>& operands = shared().operands[stage.place()].of<P>();
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        exponents_[row] = group_scales<P>(stage, quarters_, half_, row, 0, kBlock)[place_in_quad()];
        load_codes(operands, quarters_.weight_row(half_, row), codes_[row]);
      }
    }

    // The sums must have all earlier steps.
    __device__ __forceinline__ void make_room() {
      const bool fits = unpackers_[0].holds(exponents_[0]) & unpackers_[1].holds(exponents_[1]);
      if (__builtin_expect(__all_sync(kWholeWarp, fits), true)) return;
#pragma unroll
      for (int row = 0; row < 2; ++row) scale(row, unpackers_[row].make_room_for(exponents_[row]));
    }

    __device__ __forceinline__ void unpack() {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        uint32_t values[8];
        unpackers_[row].unpack(codes_[row], exponents_[row], values);
#pragma unroll
        for (int vector = 0; vector < 8; ++vector) weights[vector][row] = values[vector];
      }
      ptx::pin<16>(weights[0]);
    }

    __device__ __forceinline__ void finish() {
#pragma unroll
      for (int row = 0; row < 2; ++row) scale(row, unpackers_[row].unit());
    }

   private:
    __device__ __forceinline__ void scale(int row, float factor) {
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) sums_[i / 2 * 4 + row * 2 + i % 2] *= factor;
    }

    float* const sums_;
    const Quarters quarters_;
    const int half_;
    typename P::Weights::ToFp8 unpackers_[2];
    Codes<P::Weights::kBits> codes_[2];
    int exponents_[2];
  };

  // While the tensor cores multiply one half, the other is unpacked. The last step unpacks its
  // first half again, which costs less than a branch among the products would.
  template <int kWidth>
  __device__ __forceinline__ static void narrow_from_registers(Sums& sums, Quarters quarters,
                                                               int depth, Turn<kStages>& stage) {
    PackedHalf<kWidth> halves[] = {{sums, quarters, 0}, {sums, quarters, 1}};
    float products[kWidth / 2] = {};
    await_step<P>(stage);
    halves[0].load(stage), halves[1].load(stage);
    halves[0].make_room(), halves[0].unpack();
#pragma unroll 1
    for (const uint32_t end = stage.count + steps_of<P>(depth); stage.count != end; ++stage.count) {
      const Turn<kStages> next = stage.after(stage.count + 1 != end);
      const uint4* rows = shared().operands[stage.place()].of<P>().rows[0][0];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        halves[1 - half].make_room();
        start_product(products, halves[half].weights, rows);
        halves[1 - half].unpack();
        const RowScales<kWidth> of_rows(shared().scales[stage.place()].of<P>().rows);
        finish_product(products);
        half == 0 ? void(await_step<P>(next)) : stage.signal(shared().drained);
        halves[half].load(next);
        of_rows.add(products, sums[half]);
      }
    }
    halves[0].finish(), halves[1].finish();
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
