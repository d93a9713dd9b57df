// The arguments of the layer's kernels. _kernels.py mirrors them.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace moe_a2a {

constexpr int kThreads = 256;
constexpr int kVectorValues = 8;
constexpr int kTicketBits = 8;
constexpr uint32_t kTokenStep = 0x9E3779B9;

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
  float clamp;
  float alpha;
  float beta;
};

struct RouteArgs {
  const void* ids;       // [picks]
  const int32_t* table;  // [experts, 1 << kTicketBits]: the slot that serves each ticket
  int32_t* slots;        // [picks]
  int32_t picks;
  int32_t top_k;
  int32_t experts;
  uint32_t phase;  // Where this rank's tickets start.
  bool ids_are_int64;
};

}  // namespace moe_a2a
