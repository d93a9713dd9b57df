// Number formats. formats.py defines them, and gives the same bits on the host.
//
// A lane holds N consecutive values of a row as floats. In the block quantisers neighbouring lanes
// share a scale: all 32 lanes must call together (idle ones with any values), lane order is row
// order, and a block starts at a lane that is a multiple of (block size / N).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstdint>
#include <cstring>
#include <mnnvl/peers.cuh>
#include <type_traits>

namespace mnnvl::formats {

constexpr float kE4m3Max = 448.0f;
constexpr float kE2m1Max = 6.0f;
constexpr int kBlockFp8Size = 128;
constexpr int kMxBlockSize = 32;
constexpr int kNvfp4BlockSize = 16;

// The type that one load or store of 2, 4, 8 or 16 bytes moves.
template <int kBytes>
using Bytes = std::conditional_t<
    kBytes == 2, uint16_t,
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// 16-byte vectors of T: __half, __nv_bfloat16 or float.

template <class T>
constexpr int kVectorValues = sizeof(uint4) / sizeof(T);

template <class T>
__device__ __forceinline__ void unpack(uint4 vector, float (&values)[kVectorValues<T>]) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      values[2 * i] = __uint_as_float(words[i] << 16);
      values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000u);
    } else {
      static_assert(std::is_same_v<T, __half>);
      values[2 * i] = __half2float(__ushort_as_half(words[i] & 0xffffu));
      values[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
    }
  }
}

template <class T>
__device__ __forceinline__ uint4 pack(const float (&values)[kVectorValues<T>]) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(values[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
          : "=r"(words[i])
          : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    } else {
      static_assert(std::is_same_v<T, __half>);
      asm("cvt.rn.f16x2.f32 %0, %1, %2;"
          : "=r"(words[i])
          : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Element formats. Conversions round to nearest even and saturate.

__device__ __forceinline__ uint16_t to_e4m3_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float2 from_e4m3_pair(uint16_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return {__half2float(__ushort_as_half(halves & 0xffffu)),
          __half2float(__ushort_as_half(halves >> 16))};
}

template <int N>
__device__ __forceinline__ Bytes<N> to_e4m3(const float (&values)[N]) {
  uint16_t pairs[N / 2];
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = to_e4m3_pair(values[2 * i], values[2 * i + 1]);
  return bit_cast<Bytes<N>>(pairs);
}

template <int N>
__device__ __forceinline__ void from_e4m3(Bytes<N> packed, float (&values)[N]) {
  uint16_t pairs[N / 2];
  memcpy(pairs, &packed, N);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float2 pair = from_e4m3_pair(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

// One byte. NaN becomes +6.
__device__ __forceinline__ uint32_t to_e2m1_pair(float low, float high) {
#if __CUDA_ARCH__ >= 1000
  uint32_t pair;
  asm("{ .reg .b8 codes; cvt.rn.satfinite.e2m1x2.f32 codes, %1, %2; cvt.u32.u8 %0, codes; }"
      : "=r"(pair)
      : "f"(high), "f"(low));
  return pair;
#else
  // The codes step by 0.5 up to 2, by 1 up to 4 and by 2 beyond. Adding 2^23 rounds to an integer.
  const auto nibble = [](float value) {
    constexpr float kRound = 8388608.0f;
    const float size = fabsf(value);
    const float code = fminf(fminf(fmaf(size, 2.0f, kRound), __fadd_rn(size, kRound + 2)),
                             fminf(fmaf(size, 0.5f, kRound + 4), kRound + 7));
    const uint32_t sign = isnan(value) ? 0 : __float_as_uint(value) >> 28 & 8;
    return (__float_as_uint(code) & 7) | sign;
  };
  return nibble(low) | nibble(high) << 4;
#endif
}

template <int N>
__device__ __forceinline__ Bytes<N / 2> to_e2m1(const float (&values)[N]) {
  uint16_t quads[N / 4];
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    quads[i] = to_e2m1_pair(values[4 * i], values[4 * i + 1]) |
               to_e2m1_pair(values[4 * i + 2], values[4 * i + 3]) << 8;
  }
  return bit_cast<Bytes<N / 2>>(quads);
}

constexpr uint32_t kSmallestE8m0 = 1u << 22;  // The bits of 2^-127, a subnormal.

// ceil(log2(value)) + 127 within 0..254, for a value that is not negative. NaN becomes 255.
__device__ __forceinline__ uint8_t to_e8m0(float value) {
  const uint32_t bits = __float_as_uint(value);
  if (isnan(value)) return 255;
  return bits <= kSmallestE8m0 ? 0 : min((bits + 0x7fffffu) >> 23, 254u);
}

// 2^(exponent - 127).
__device__ __forceinline__ float from_e8m0(uint8_t exponent) {
  return __uint_as_float(exponent == 255 ? 0x7fffffffu
                                         : max(uint32_t{exponent} << 23, kSmallestE8m0));
}

// 2^(127 - exponent).
__device__ __forceinline__ float inverse_of_e8m0(uint8_t exponent) {
  if (exponent == 255) return __uint_as_float(0x7fffffffu);
  return __uint_as_float(max((254u - exponent) << 23, kSmallestE8m0));
}

// Scale layouts.

enum class ScaleLayout : int32_t { kSwizzled128x4 = 0, kSwizzled8x4 = 1, kLinear = 2 };

__host__ __device__ __forceinline__ int64_t scale_offset(ScaleLayout layout, uint32_t row,
                                                         uint32_t column, uint32_t columns) {
  if (layout == ScaleLayout::kLinear) return int64_t{row} * columns + column;
  const int64_t tiles_across = ceil_div(columns, 4u);
  if (layout == ScaleLayout::kSwizzled8x4) {
    return (row / 8 * tiles_across + column / 4) * 32 + row % 8 * 4 + column % 4;
  }
  const int64_t tile = row / 128 * tiles_across + column / 4;
  return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4;
}

// Quantisers.

// The largest magnitude among `lanes` neighbours (a power of two), or NaN if they hold one.
template <int N>
__device__ __forceinline__ float shared_amax(const float (&values)[N], int lanes) {
  uint32_t largest = 0;  // As integers, magnitudes keep their order and NaN is above them all.
#pragma unroll
  for (int i = 0; i < N; ++i) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffffu);
  for (int step = 1; step < lanes; step *= 2) {
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, step));
  }
  return __uint_as_float(largest);
}

// Every lane of a block gets the block's scale; one of them should store it.
template <class Values, class Scale>
struct Quantized {
  Values values;
  Scale scale;
};

template <int N>
__device__ __forceinline__ Bytes<N> to_scaled_e4m3(const float (&values)[N], float factor) {
  float scaled[N];
#pragma unroll
  for (int i = 0; i < N; ++i) scaled[i] = values[i] * factor;
  return to_e4m3(scaled);
}

// Per-tensor FP8, given 1.0f / scale. Zeros stay zeros: a scale made from their amax is zero.
template <int N>
__device__ __forceinline__ Bytes<N> quantize_fp8(const float (&values)[N], float inverse_scale) {
  float scaled[N];
#pragma unroll
  for (int i = 0; i < N; ++i) scaled[i] = values[i] == 0.0f ? values[i] : values[i] * inverse_scale;
  return to_e4m3(scaled);
}

// Divides a block's values by its scale, with one reciprocal for all. A product alone would tip the
// many BF16 values that lie half way between two codes, so one correction rounds it as `/` would.
class BlockDivisor {
 public:
  __device__ explicit BlockDivisor(float scale)
      : boost_(scale < 0x1p-40f ? 0x1p80f : 1.0f),
        inverse_(1.0f / (scale * boost_)),
        finite_scale_(fminf(scale * boost_, FLT_MAX)) {}

  __device__ __forceinline__ float divide(float value) const {
    const float boosted = value * boost_, estimate = boosted * inverse_;
    const float remainder = fmaf(-estimate, finite_scale_, boosted);
    return copysignf(fmaf(remainder, inverse_, estimate), value);  // The sum would turn -0 into +0.
  }

 private:
  const float boost_;  // Keeps the inverse from overflowing, and the remainder from underflowing.
  const float inverse_;
  const float finite_scale_;
};

template <int N>
__device__ __forceinline__ Quantized<Bytes<N>, float> quantize_block_fp8(const float (&values)[N]) {
  const float scale = shared_amax(values, kBlockFp8Size / N) / kE4m3Max;
  if (scale == 0.0f) return {};
  const BlockDivisor divisor(scale);
  float scaled[N];
#pragma unroll
  for (int i = 0; i < N; ++i) scaled[i] = divisor.divide(values[i]);
  return {to_e4m3(scaled), scale};
}

template <int N, int kBlockSize = kMxBlockSize>
__device__ __forceinline__ Quantized<Bytes<N>, uint8_t> quantize_mxfp8(const float (&values)[N]) {
  const uint8_t exponent = to_e8m0(shared_amax(values, kBlockSize / N) / kE4m3Max);
  const Bytes<N> codes = to_scaled_e4m3(values, inverse_of_e8m0(exponent));
  return {exponent == 0 ? Bytes<N>{} : codes, exponent};
}

template <int N>
__device__ __forceinline__ Bytes<N / 2> to_scaled_e2m1(const float (&values)[N], float factor) {
  float scaled[N];
#pragma unroll
  for (int i = 0; i < N; ++i) scaled[i] = __fmul_rn(values[i], factor);
  return to_e2m1(scaled);
}

template <int N>
__device__ __forceinline__ Quantized<Bytes<N / 2>, uint8_t> quantize_mxfp4(
    const float (&values)[N]) {
  const uint8_t exponent = to_e8m0(shared_amax(values, kMxBlockSize / N) / kE2m1Max);
  const Bytes<N / 2> codes = to_scaled_e2m1(values, inverse_of_e8m0(exponent));
  return {exponent == 0 ? Bytes<N / 2>{} : codes, exponent};
}

// The scale is e4m3. Zeros stay zeros: a global scale made from their amax is infinite.
template <int N>
__device__ __forceinline__ Quantized<Bytes<N / 2>, uint8_t> quantize_nvfp4(const float (&values)[N],
                                                                           float global_scale) {
  const float amax = shared_amax(values, kNvfp4BlockSize / N);
  const uint16_t scale = to_e4m3_pair(amax == 0.0f ? 0.0f : global_scale * (amax / kE2m1Max), 0.0f);
  const float rounded = from_e4m3_pair(scale).x;
  const Bytes<N / 2> codes = to_scaled_e2m1(values, global_scale / rounded);
  return {rounded == 0.0f ? Bytes<N / 2>{} : codes, static_cast<uint8_t>(scale)};
}

}  // namespace mnnvl::formats
