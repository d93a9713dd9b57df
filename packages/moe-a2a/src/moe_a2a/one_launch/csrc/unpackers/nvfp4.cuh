// E2M1, with an E4M3 multiplier for each 16 values and an FP32 one for each projection. A code
// times its group's multiplier is exact in BF16.
#pragma once

#include "unpacker.cuh"

namespace moe_a2a::one_launch {

struct Nvfp4 : PlainWeights {
  static constexpr int kBits = 4;
  static constexpr int kScaleBytes = 8;
  static constexpr Factors kFactors = Factors::kByProjection;
  static constexpr float kShrunkBy = 256;  // A multiplier times 2^126 would overflow.

  class ToBf16 {
   public:
    __device__ __forceinline__ void read(const uint8_t* scales) {
      constexpr float kRaise = 0x1p126f / kShrunkBy;
      const float2 both =
          formats::from_e4m3_pair(reinterpret_cast<const uint16_t*>(scales)[place_in_quad()]);
      scales_[0] = pick_bytes(__float_as_uint(both.x * kRaise), 0, 0x3232);
      scales_[1] = pick_bytes(__float_as_uint(both.y * kRaise), 0, 0x3232);
    }

    __device__ __forceinline__ uint32_t pair(const Codes<kBits>& codes, int octet, int j) const {
      return multiply_pairs(tiny_e2m1_pair(codes[octet], j), scales_[octet / 2]);
    }

   private:
    uint32_t scales_[2];
  };
};

}  // namespace moe_a2a::one_launch
