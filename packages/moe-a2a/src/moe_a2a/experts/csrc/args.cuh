// The arguments of the layer's kernels. _kernels.py mirrors them.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "picks.cuh"
#include "swiglu.cuh"

namespace moe_a2a {

constexpr int kThreads = 256;
constexpr int kVectorValues = 8;

struct ActivateArgs {
  const __nv_bfloat16* gate_and_up;  // [rows, 2 * width]: `run` gate values, `run` up values, ...
  void* output;                      // [rows, width]
  float* output_scales;              // [rows, width / 128], if the output is block FP8
  const int32_t* offsets;            // [groups]: the row at which each group ends
  int64_t* load;                     // [groups]: the rows that each group has had so far
  const float* gain;                 // 1, or NaN while the weights cannot be trusted
  int32_t groups;
  int32_t width;
  int32_t run;
  SwiGlu activation;
};

struct RouteArgs {
  Picks picks;
  int32_t* slots;  // [tokens, top_k]
};

}  // namespace moe_a2a
