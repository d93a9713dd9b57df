// What the kernel knows of a weight format.
//
// The tensor cores read weights from shared memory if they have as many bits as the rows. Others
// are unpacked in registers. A thread then takes 32 neighbouring values of a weight row's 128: four
// octets, which share one scale or two. rows.cuh puts the rows' values in the order that fits.
//
//   ToBf16::read(scales)            takes the thread's scales from the row's scales of this step
//   ToBf16::pair(codes, octet, j)   gives the octet's values j and j + 4
#pragma once

#include <mnnvl/formats.cuh>
#include <mnnvl/ptx.cuh>

namespace moe_a2a::one_launch {

using namespace mnnvl;

// FP32 multipliers that hold for a whole weight row, and so apply to its finished sum.
enum class Factors { kNone, kByRow, kByProjection };

// Formats replace what does not hold for them.
struct PlainWeights {
  static constexpr int kScaleBytes = 0;  // Of 128 values of one row.
  static constexpr bool kHasBlockScales = false;
  static constexpr Factors kFactors = Factors::kNone;
  static constexpr float kShrunkBy = 1;  // Unpacking divides by this, and the factor undoes it.
};

// A thread's 32 values.
template <int kBits>
using Codes = uint32_t[kBits];

__device__ __forceinline__ int place_in_quad() { return lane() % 4; }

// A selector's nibble picks one of the eight bytes. With its top bit set, it spreads that byte's.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (value & mask) | rest, which the compiler would split if two of them are constants.
__device__ __forceinline__ uint32_t masked_into(uint32_t value, uint32_t mask, uint32_t rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(rest));
  return value;
}

// Two BF16 products. Subnormals are kept.
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t pair, uint32_t other) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

__device__ __forceinline__ constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

__device__ __forceinline__ constexpr uint32_t two_to_the(int power) {
  return twice((127 + power) << 7);
}

// E2M1 values j and j + 4 of a word, times 2^-126. In BF16's sign, lowest exponent bits and highest
// mantissa bit, the codes mean just that. One product shifts them to both places.
__device__ __forceinline__ uint32_t tiny_e2m1_pair(uint32_t word, int j) {
  const int shift = j % 2 * 4;
  const uint32_t nibbles = word >> j / 2 * 8 & twice(0xf << shift);
  return nibbles * ((1 << 12 | 1 << 6) >> shift) & twice(0x81c0);
}

}  // namespace moe_a2a::one_launch
