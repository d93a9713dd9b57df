// Products with BF16 rows. The tensor cores add all steps to one FP32 sum.
#pragma once

#include "steps.cuh"

namespace moe_a2a::one_launch {

template <class P>
class Bf16Multiplier {
 public:
  __device__ __forceinline__ static void wide(Sums& sums, int depth, Turn<kStages>& stage) {
    const int first_row = uniform(warpgroup()) * 64;
    from_memory<kTileRows>(sums, depth, stage, [&](const Operands<P>& operands, int vector) {
      ptx::Wgmma<2 * kBlock>::bf16(reinterpret_cast<float*>(sums),
                                   ptx::swizzled_matrix(operands.rows[0][first_row]) + vector,
                                   ptx::swizzled_matrix(operands.weights) + vector);
    });
  }

  template <int kWidth>
  __device__ __forceinline__ static void narrow(Sums& sums, Quarters quarters, int depth,
                                                Turn<kStages>& stage) {
    if constexpr (P::kIsUnpacked) {
      from_registers<kWidth>(sums, quarters, depth, stage);
    } else {
      from_memory<kWidth>(sums, depth, stage, [&](const Operands<P>& operands, int vector) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          ptx::Wgmma<kWidth>::bf16(sums[half],
                                   ptx::swizzled_matrix(operands.weights[quarters[half]]) + vector,
                                   ptx::swizzled_matrix(operands.rows) + vector);
        }
      });
    }
  }

 private:
  // A tile of more rows begins each step while the last one runs. One of fewer waits for memory and
  // not for the tensor cores, so it frees each stage as soon as it can.
  static constexpr int kOverlapsAbove = 64;

  template <int kWidth>
  __device__ __forceinline__ static void pin_sums(Sums& sums) {
    ptx::pin<kWidth / 2>(sums[0]), ptx::pin<kWidth / 2>(sums[1]);
  }

  template <int kWidth, class Multiply>
  __device__ __forceinline__ static void from_memory(Sums& sums, int depth, Turn<kStages>& stage,
                                                     Multiply multiply) {
    constexpr int kInFlight = kWidth > kOverlapsAbove;
    const auto free_stage = [&](int back) { stage.after(-back).signal(shared().drained); };
    const int steps = steps_of<P>(depth);
    pin_sums<kWidth>(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage.count) {
      const Operands<P>& operands = await_step<P>(stage);
      ptx::wgmma_fence();
#pragma unroll
      for (int vector = 0; vector < kLineVectors; vector += kVectorsDeep)
        multiply(operands, vector);
      ptx::wgmma_commit();
      ptx::wgmma_wait<kInFlight>();
      if (step >= kInFlight) free_stage(kInFlight);
    }
    if constexpr (kInFlight > 0) ptx::wgmma_wait<0>(), free_stage(1);
    pin_sums<kWidth>(sums);
  }

  // A thread's part of one step's weights. Group j is pair j of every octet.
  struct Packed {
    using Group = uint32_t[2][4][2];  // By half, octet and row.

    Codes<P::Weights::kBits> codes[2][2];
    typename P::Weights::ToBf16 unpackers[2][2];

    __device__ __forceinline__ void load(const Turn<kStages>& stage, Quarters quarters, int step,
                                         int depth) {
      const Operands<P>& operands = await_step<P>(stage);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, which = i % 2;
        unpackers[half][which].read(group_scales<P>(stage, quarters, half, which, step, depth));
        load_codes(operands, quarters.weight_row(half, which), codes[half][which]);
      }
    }

    __device__ __forceinline__ void unpack(int j, Group& group) const {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int half = i / 8, octet = i / 2 % 4, which = i % 2;
        group[half][octet][which] = unpackers[half][which].pair(codes[half][which], octet, j);
      }
      ptx::pin<16>(group[0][0]);
    }
  };

  // Each group is unpacked while the tensor cores work on the one before. None stays in flight from
  // one pass of the loop to the next, or ptxas would make every product wait for the last.
  template <int kWidth>
  __device__ __forceinline__ static void from_registers(Sums& sums, Quarters quarters, int depth,
                                                        Turn<kStages>& stage) {
    constexpr bool kOverlaps = kWidth > kOverlapsAbove;
    const int steps = steps_of<P>(depth);
    Packed packed;
    typename Packed::Group groups[2];
    const auto begin_step = [&](const Turn<kStages>& its_stage, int step) {
      packed.load(its_stage, quarters, step, depth);
      packed.unpack(0, groups[0]);
    };
    if (kOverlaps) begin_step(stage, 0);
    pin_sums<kWidth>(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage.count) {
      if (!kOverlaps) begin_step(stage, step);
      const Operands<P>& operands = shared().operands[stage.place()].of<P>();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j > 0) packed.unpack(j, groups[j % 2]);
        const uint64_t rows = ptx::swizzled_matrix(operands.rows[j / 2]) + j % 2 * 4;
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int half = i % 2, octet = i - half;
          ptx::Wgmma<kWidth>::bf16(sums[half], groups[j % 2][half][octet], rows + octet);
        }
        ptx::wgmma_commit();
        if (j > 0) ptx::wgmma_wait<1>();
      }
      if (kOverlaps && step + 1 < steps) begin_step(stage.after(1), step + 1);
      ptx::wgmma_wait<0>();
      stage.signal(shared().drained);
    }
    pin_sums<kWidth>(sums);
  }
};

}  // namespace moe_a2a::one_launch
