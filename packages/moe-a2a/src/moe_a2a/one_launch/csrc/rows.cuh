// The formats of the rows that the GEMMs read. Eight neighbouring lanes encode a block of 128
// values.
//
// A row is its blocks, the last one filled up with zeros, and in FP8 then a scale for each. Beside
// weights that are unpacked, a block's values are reordered: the tensor cores give thread t of four
// word t of every vector, and there it must find its own 32 neighbours.
#pragma once

#include <cfloat>

#include "unpackers/unpacker.cuh"

namespace moe_a2a::one_launch {

constexpr int kBlock = formats::kBlockFp8Size;
constexpr int kBlockLanes = 8;

__device__ __forceinline__ int place_in_block() { return lane() % kBlockLanes; }

// A lane's part of a block: one vector of each line.
template <int kLines>
struct Encoded {
  uint4 vectors[kLines];
  float scale;
};

template <int kLines>
__device__ __forceinline__ void store_block(char* block, const Encoded<kLines>& encoded) {
#pragma unroll
  for (int i = 0; i < kLines; ++i) {
    reinterpret_cast<uint4*>(block)[i * kBlockLanes + place_in_block()] = encoded.vectors[i];
  }
}

// Word t of vector m has the values from 32 t + 4 m, if they are reordered.
template <bool kIsReordered>
struct Fp8Rows {
  static constexpr int kLines = 1, kOctets = kIsReordered ? 4 : 2;

  // The block's eight BF16 values that this lane needs as its octet i.
  __device__ __forceinline__ static int octet(int i) {
    return kIsReordered ? 4 * i + place_in_block() / 2 : 2 * place_in_block() + i;
  }

  // Where the four values from 4 × `word` go.
  __device__ __forceinline__ static int place_of(int word) {
    return kIsReordered ? word % 8 * 4 + word / 8 : word;
  }

  __device__ __forceinline__ static Encoded<kLines> encode(const uint4 (&octets)[kOctets], int) {
    float halves[2][8];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint4 vector = octets[i];
      if constexpr (kIsReordered) {
        const uint4 one = octets[2 * i], next = octets[2 * i + 1];
        vector =
            lane() % 2 ? uint4{one.z, one.w, next.z, next.w} : uint4{one.x, one.y, next.x, next.y};
      }
      formats::unpack<__nv_bfloat16>(vector, halves[i]);
    }
    const auto block = formats::quantize_block_fp8(reinterpret_cast<const float (&)[16]>(halves));
    return {{block.values}, block.scale};
  }
};

// Word t of vector 4 j + o has the values 32 t + 8 o + j and 4 further, if they are reordered.
template <bool kIsReordered>
struct Bf16Rows {
  static constexpr int kLines = 2, kOctets = kIsReordered ? 4 : 2;

  __device__ __forceinline__ static int octet(int i) {
    return kIsReordered ? 4 * i + place_in_quad() : kBlockLanes * i + place_in_block();
  }

  // The row has `left` values from this block on.
  __device__ __forceinline__ static Encoded<kLines> encode(const uint4 (&octets)[kOctets],
                                                           int left) {
    if constexpr (kIsReordered) {
      const uint32_t halves = place_in_block() < 4 ? 0x5410 : 0x7632;
      uint32_t words[kLines][4];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const bool exists = t < 2 || left >= kBlock;
        words[0][t] = exists ? pick_bytes(octets[t].x, octets[t].z, halves) : 0;
        words[1][t] = exists ? pick_bytes(octets[t].y, octets[t].w, halves) : 0;
      }
      return {{formats::bit_cast<uint4>(words[0]), formats::bit_cast<uint4>(words[1])}};
    } else {
      return {{octets[0], octets[1]}};  // Steps of 64 values never read the filling.
    }
  }
};

// The activations' block FP8, without a division, which would keep the tensor cores waiting. A
// block too small for a normal scale becomes zeros. A NaN lives on in the scale.
struct BlockScale {
  float scale;
  float inverse;

  __device__ static BlockScale roughly(float amax) {
    const float scale = amax * (1 / formats::kE4m3Max);
    return {scale, scale >= FLT_MIN ? __fdividef(1.0f, scale) : 0.0f};
  }
};

}  // namespace moe_a2a::one_launch
