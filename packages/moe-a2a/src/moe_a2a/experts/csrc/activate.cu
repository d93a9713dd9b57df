// SwiGLU between the two grouped GEMMs, and its requantising.
//
// The buffers have room for the worst case, in which every pick of every rank comes here. Only the
// device knows how many rows are in use, so a fixed grid walks up to the last offset and no
// further. Block 0 also adds each group's rows to its load, which saves that count a launch.
#include <mnnvl/formats.cuh>
#include <mnnvl/ptx.cuh>
#include <mnnvl/registry.cuh>
#include "args.cuh"

namespace moe_a2a {
namespace {

using namespace mnnvl;

constexpr int kLanesPerScale = formats::kBlockFp8Size / kVectorValues;

__device__ __forceinline__ void count_load(const ActivateArgs& args) {
  if (blockIdx.x != 0) return;
  for (int group = threadIdx.x; group < args.groups; group += kThreads) {
    args.load[group] += args.offsets[group] - (group > 0 ? args.offsets[group - 1] : 0);
  }
}

// The host keeps the outputs below 2^31.
__device__ __forceinline__ uint32_t outputs_in_use(const ActivateArgs& args) {
  return args.offsets[args.groups - 1] * args.width;
}

// The gate value of an output; its up value lies `run` further. A row is a whole number of runs.
__device__ __forceinline__ const __nv_bfloat16* gate_of(const ActivateArgs& args, uint32_t output) {
  return args.gate_and_up + (2 * int64_t{output} - output % args.run);
}

__device__ __forceinline__ void activate_vector(const ActivateArgs& args, uint32_t vector,
                                                float gain, float (&values)[kVectorValues]) {
  const __nv_bfloat16* gate = gate_of(args, vector * kVectorValues);
  float gates[kVectorValues], ups[kVectorValues];
  formats::unpack<__nv_bfloat16>(*reinterpret_cast<const uint4*>(gate), gates);
  formats::unpack<__nv_bfloat16>(*reinterpret_cast<const uint4*>(gate + args.run), ups);
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) values[i] = gain * args.activation(gates[i], ups[i]);
}

__device__ __forceinline__ uint32_t first_task() { return blockIdx.x * kThreads + threadIdx.x; }
__device__ __forceinline__ uint32_t task_stride() { return gridDim.x * kThreads; }

__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ ActivateArgs args) {
  const uint32_t vectors = outputs_in_use(args) / kVectorValues;
  const float gain = *args.gain;
  for (uint32_t vector = first_task(); vector < vectors; vector += task_stride()) {
    float values[kVectorValues];
    activate_vector(args, vector, gain, values);
    static_cast<uint4*>(args.output)[vector] = formats::pack<__nv_bfloat16>(values);
  }
  count_load(args);
}

// For runs that are no whole number of vectors.
__global__ void __launch_bounds__(kThreads)
    activate_singly(const __grid_constant__ ActivateArgs args) {
  const uint32_t outputs = outputs_in_use(args);
  const float gain = *args.gain;
  for (uint32_t output = first_task(); output < outputs; output += task_stride()) {
    const __nv_bfloat16* gate = gate_of(args, output);
    const float value =
        args.activation(__bfloat162float(gate[0]), __bfloat162float(gate[args.run]));
    static_cast<__nv_bfloat16*>(args.output)[output] = __float2bfloat16_rn(gain * value);
  }
  count_load(args);
}

// Half a warp shares a scale. The lanes of a warp stay together, since the quantiser shuffles.
__global__ void __launch_bounds__(kThreads)
    activate_to_fp8(const __grid_constant__ ActivateArgs args) {
  const uint32_t vectors = outputs_in_use(args) / kVectorValues;
  const float gain = *args.gain;
  for (uint32_t vector = first_task(); vector - lane() < vectors; vector += task_stride()) {
    float values[kVectorValues] = {};
    if (vector < vectors) activate_vector(args, vector, gain, values);
    const auto [codes, scale] = formats::quantize_block_fp8(values);
    if (vector < vectors) {
      static_cast<uint2*>(args.output)[vector] = codes;
      if (vector % kLanesPerScale == 0) args.output_scales[vector / kLanesPerScale] = scale;
    }
  }
  count_load(args);
}

const Registered registered[] = {{"activate", activate},
                                 {"activate_singly", activate_singly},
                                 {"activate_to_fp8", activate_to_fp8}};

}  // namespace
}  // namespace moe_a2a
