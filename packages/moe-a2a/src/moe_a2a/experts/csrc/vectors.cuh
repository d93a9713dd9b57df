// How a fixed grid walks rows, and stores them as block FP8.
#pragma once

#include <mnnvl/formats.cuh>
#include "args.cuh"

namespace moe_a2a {

__device__ __forceinline__ uint32_t first_task() { return blockIdx.x * kThreads + threadIdx.x; }
__device__ __forceinline__ uint32_t task_stride() { return gridDim.x * kThreads; }

// Half a warp shares a scale. Every lane of a warp must call this, since the quantiser shuffles.
__device__ __forceinline__ void store_as_fp8(const float (&values)[kVectorValues], uint64_t vector,
                                             bool is_in_use, void* rows, float* scales) {
  constexpr int kLanesPerScale = mnnvl::formats::kBlockFp8Size / kVectorValues;
  const auto [codes, scale] = mnnvl::formats::quantize_block_fp8(values);
  if (!is_in_use) return;
  static_cast<uint2*>(rows)[vector] = codes;
  if (vector % kLanesPerScale == 0) scales[vector / kLanesPerScale] = scale;
}

}  // namespace moe_a2a
