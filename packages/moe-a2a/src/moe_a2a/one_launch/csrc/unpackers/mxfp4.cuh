// E2M1, with a power of two for each 32 values.
#pragma once

#include "unpacker.cuh"

namespace moe_a2a::one_launch {

struct Mxfp4 : PlainWeights {
  static constexpr int kBits = 4;
  static constexpr int kScaleBytes = 4;

  // Exact.
  class ToBf16 {
   public:
    __device__ __forceinline__ void read(const uint8_t* exponents) {
      scale_ = max(exponents[place_in_quad()] * twice(1 << 7), twice(1 << 6));  // 0 is subnormal.
    }

    __device__ __forceinline__ uint32_t pair(const Codes<kBits>& codes, int octet, int j) const {
      const uint32_t values = multiply_pairs(tiny_e2m1_pair(codes[octet], j), two_to_the(126));
      return multiply_pairs(values, scale_);
    }

   private:
    uint32_t scale_;
  };

  // Follows one weight row through a tile. E5M2 holds every code exactly under 27 exponents, so a
  // group's exponent goes into its table of codes, counted from the largest that the row has had.
  // A group that is 2^23 times smaller than that one, too small to move an FP32 sum, counts as
  // zero.
  class ToFp8 {
   public:
    __device__ __forceinline__ bool holds(int exponent) const { return exponent <= top_ + kAbove; }

    // All lanes call this. It returns the factor that brings the row's sums to the new unit.
    __device__ __forceinline__ float make_room_for(int exponent) {
      exponent = max(exponent, __shfl_xor_sync(kWholeWarp, exponent, 1));
      exponent = max(exponent, __shfl_xor_sync(kWholeWarp, exponent, 2));
      const int rise = holds(exponent) ? 0 : exponent - top_;
      top_ += rise;
      return __int_as_float(max(127 - rise, 0) << 23);
    }

    // What the unpacked value 1 stands for.
    __device__ __forceinline__ float unit() const {
      return formats::from_e8m0(top_) / (1 << (kFieldOfTop - kFieldOfHalf));
    }

    // The 32 values in their order, four to a word.
    __device__ __forceinline__ void unpack(const Codes<kBits>& codes, int exponent,
                                           uint32_t (&values)[8]) const {
      const int field = exponent - top_ + kFieldOfTop;  // The exponent field of the code for 0.5.
      const uint32_t small = field > 0 ? 0x06040000 + field * 0x04040400 : 0;
      const uint32_t large = field > 0 ? 0x0e0c0a08 + field * 0x04040404 : 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t word = codes[i / 2], unsigned_codes = word & 0x77777777;
        const uint32_t sizes =
            pick_bytes(small, large, i % 2 ? pick_bytes(unsigned_codes, 0, 0x32) : unsigned_codes);
        const uint32_t signs = pick_bytes(word << 4, word, i % 2 ? 0x7362 : 0x5140);
        values[i] = masked_into(signs, 0x80808080, sizes);
      }
    }

   private:
    static constexpr int kFieldOfHalf = 14, kFieldOfTop = 23, kAbove = 4;

    int top_ = 0;
  };
};

}  // namespace moe_a2a::one_launch
