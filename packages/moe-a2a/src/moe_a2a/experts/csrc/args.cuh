// The arguments of the layer's kernels. _kernels.py mirrors them.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "activation.cuh"
#include "picks.cuh"

namespace moe_a2a {

constexpr int kThreads = 256;
constexpr int kVectorValues = 8;

struct ActivateArgs {
  const __nv_bfloat16* gate_and_up;  // By row: `run` gate values, if any, `run` up values, ...
  void* output;                      // [rows, width]
  float* output_scales;              // [rows, width / 128], if the output is block FP8
  const int32_t* offsets;            // [groups]: the row at which each group ends
  int64_t* load;                     // [groups]: the rows that each group has had so far
  const float* gain;                 // 1, or NaN while the weights cannot be trusted
  int32_t groups;
  int32_t width;
  int32_t run;
  Activation activation;
};

struct GradientArgs {
  __nv_bfloat16* gate_and_up;  // As above. It becomes their gradients.
  __nv_bfloat16* inner;        // [rows, width]: the gradient of the output. It becomes the output.
  const float* weights;        // [rows]
  float* products;             // [rows]: the gradients of the weights
  int32_t rows;
  int32_t width;
  int32_t run;
  Activation activation;
};

struct StageArgs {
  const __nv_bfloat16* x;  // [tokens, hidden]
  void* rows;              // The same in block FP8, or null if the shared expert takes BF16
  float* scales;           // [tokens, hidden / 128]
  int32_t* offsets;        // [1]: where the shared expert's one group ends
  int32_t tokens;
  int32_t hidden;
};

struct AddArgs {
  __nv_bfloat16* output;      // [tokens, hidden]
  const __nv_bfloat16* rows;  // [tokens, hidden]
  const float* weights;       // [tokens], or null for ones
  int32_t tokens;
  int32_t hidden;
};

struct RouteArgs {
  Picks picks;
  int32_t* slots;  // [tokens, top_k]
};

}  // namespace moe_a2a
