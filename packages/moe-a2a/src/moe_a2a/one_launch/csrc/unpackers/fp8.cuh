// E4M3 weights, with an FP32 multiplier for each 128 × 128, for each row or for each projection.
#pragma once

#include "unpacker.cuh"

namespace moe_a2a::one_launch {

struct BlockFp8 : PlainWeights {
  static constexpr int kBits = 8;
  static constexpr bool kHasBlockScales = true;
};

template <Factors kKind>
struct FactoredFp8 : PlainWeights {
  static constexpr int kBits = 8;
  static constexpr Factors kFactors = kKind;

  struct ToBf16 {
    __device__ __forceinline__ void read(const uint8_t*) {}

    // Exact: in BF16's fields, a code means its value times 2^-120. The code for NaN gives 480.
    __device__ __forceinline__ uint32_t pair(const Codes<kBits>& codes, int octet, int j) const {
      const uint32_t extended =
          pick_bytes(codes[2 * octet], codes[2 * octet + 1], 0xc480 + j * 0x1111);
      return multiply_pairs(extended << 4 & twice(0x87f0), two_to_the(120));
    }
  };
};

using ChannelFp8 = FactoredFp8<Factors::kByRow>;
using TensorFp8 = FactoredFp8<Factors::kByProjection>;

}  // namespace moe_a2a::one_launch
