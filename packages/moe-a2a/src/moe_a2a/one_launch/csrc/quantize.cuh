// The activations' block FP8, without a division, which would keep the tensor cores waiting.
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
};

}  // namespace moe_a2a::one_launch
