// Block FP8 without a division for each value, which would keep the tensor cores waiting.
#pragma once

#include <cfloat>

#include "args.cuh"

namespace moe_a2a::one_launch {

// A block too small for a normal scale becomes zeros. A NaN lives on in the scale.
struct BlockScale {
  float scale;
  float inverse;

  __device__ static BlockScale roughly(float amax) {
    const float scale = amax * (1 / formats::kE4m3Max);
    return {scale, scale >= FLT_MIN ? __fdividef(1.0f, scale) : 0.0f};
  }

  __device__ static BlockScale exactly(float amax) {
    const float scale = amax / formats::kE4m3Max;
    return {scale, scale >= FLT_MIN ? __frcp_rn(scale) : 0.0f};
  }

  // One correction gives the rounded quotient. BF16 values often lie half way between two codes,
  // and so fall as in formats::quantize_block_fp8.
  __device__ __forceinline__ float divide(float value) const {
    const float estimate = value * inverse;
    return fmaf(fmaf(-estimate, scale, value), inverse, estimate);
  }
};

}  // namespace moe_a2a::one_launch
