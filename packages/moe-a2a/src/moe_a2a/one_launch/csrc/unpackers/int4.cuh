// Nibbles less 8, with a BF16 multiplier for each group. The product rounds to BF16 once.
#pragma once

#include "unpacker.cuh"

namespace moe_a2a::one_launch {

template <int kGroup>
struct Int4 : PlainWeights {
  static constexpr int kBits = 4;
  static constexpr int kScaleBytes = 2 * 128 / kGroup;

  class ToBf16 {
   public:
    __device__ __forceinline__ void read(const uint8_t* scales) {
      scale_ = twice(reinterpret_cast<const uint16_t*>(scales)[place_in_quad() * 32 / kGroup]);
    }

    // As the mantissa of 128, a nibble adds itself.
    __device__ __forceinline__ uint32_t pair(const Codes<kBits>& codes, int octet, int j) const {
      constexpr uint32_t kMinus136 = twice(0xc308);
      const uint32_t raised = masked_into(codes[octet] >> 4 * j, twice(0xf), two_to_the(7));
      return multiply_pairs(ptx::add_bf16x2(raised, kMinus136), scale_);
    }

   private:
    uint32_t scale_;
  };
};

using Int4By32 = Int4<32>;
using Int4By128 = Int4<128>;

}  // namespace moe_a2a::one_launch
