// The activation between the two grouped GEMMs, and its requantising.
//
// The buffers have room for the worst case, in which every pick of every rank comes here. Only the
// device knows how many rows are in use, so a fixed grid walks up to the last offset and no
// further. Block 0 also adds each group's rows to its load, which saves that count a launch.
#include <mnnvl/formats.cuh>
#include <mnnvl/ptx.cuh>
#include <mnnvl/registry.cuh>
#include "args.cuh"
#include "vectors.cuh"

namespace moe_a2a {
namespace {

using namespace mnnvl;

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

struct Inputs {
  const __nv_bfloat16* gate;
  const __nv_bfloat16* up;
};

// A row is a whole number of runs. Without a gate, both are the up value.
template <ActivationKind kKind>
__device__ __forceinline__ Inputs inputs_of(const ActivateArgs& args, uint32_t output) {
  if (!is_gated(kKind)) return {args.gate_and_up + output, args.gate_and_up + output};
  const __nv_bfloat16* gate = args.gate_and_up + (2 * int64_t{output} - output % args.run);
  return {gate, gate + args.run};
}

template <ActivationKind kKind>
__device__ __forceinline__ float activate_value(const ActivateArgs& args, uint32_t output) {
  const auto [gate, up] = inputs_of<kKind>(args, output);
  return args.activation.apply<kKind>(__bfloat162float(*gate), __bfloat162float(*up));
}

template <ActivationKind kKind>
__device__ __forceinline__ void activate_vector(const ActivateArgs& args, uint32_t vector,
                                                float gain, float (&values)[kVectorValues]) {
  const auto [gate, up] = inputs_of<kKind>(args, vector * kVectorValues);
  float gates[kVectorValues], ups[kVectorValues];
  formats::unpack<__nv_bfloat16>(*reinterpret_cast<const uint4*>(gate), gates);
  formats::unpack<__nv_bfloat16>(*reinterpret_cast<const uint4*>(up), ups);
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) {
    values[i] = gain * args.activation.apply<kKind>(gates[i], ups[i]);
  }
}

template <ActivationKind kKind>
__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ ActivateArgs args) {
  const uint32_t vectors = outputs_in_use(args) / kVectorValues;
  const float gain = *args.gain;
  for (uint32_t vector = first_task(); vector < vectors; vector += task_stride()) {
    float values[kVectorValues];
    activate_vector<kKind>(args, vector, gain, values);
    static_cast<uint4*>(args.output)[vector] = formats::pack<__nv_bfloat16>(values);
  }
  count_load(args);
}

// For runs that are no whole number of vectors.
template <ActivationKind kKind>
__global__ void __launch_bounds__(kThreads)
    activate_singly(const __grid_constant__ ActivateArgs args) {
  const uint32_t outputs = outputs_in_use(args);
  const float gain = *args.gain;
  for (uint32_t output = first_task(); output < outputs; output += task_stride()) {
    const float value = gain * activate_value<kKind>(args, output);
    static_cast<__nv_bfloat16*>(args.output)[output] = __float2bfloat16_rn(value);
  }
  count_load(args);
}

template <ActivationKind kKind>
__global__ void __launch_bounds__(kThreads)
    activate_to_fp8(const __grid_constant__ ActivateArgs args) {
  const uint32_t vectors = outputs_in_use(args) / kVectorValues;
  const float gain = *args.gain;
  for (uint32_t vector = first_task(); vector - lane() < vectors; vector += task_stride()) {
    float values[kVectorValues] = {};
    if (vector < vectors && args.run % kVectorValues == 0) {
      activate_vector<kKind>(args, vector, gain, values);
    } else if (vector < vectors) {
#pragma unroll
      for (int i = 0; i < kVectorValues; ++i) {
        values[i] = gain * activate_value<kKind>(args, vector * kVectorValues + i);
      }
    }
    store_as_fp8(values, vector, vector < vectors, args.output, args.output_scales);
  }
  count_load(args);
}

const Registered registered[] = {
    {"swiglu", activate<ActivationKind::kSwiGlu>},
    {"swiglu_singly", activate_singly<ActivationKind::kSwiGlu>},
    {"swiglu_to_fp8", activate_to_fp8<ActivationKind::kSwiGlu>},
    {"geglu", activate<ActivationKind::kGeGlu>},
    {"geglu_singly", activate_singly<ActivationKind::kGeGlu>},
    {"geglu_to_fp8", activate_to_fp8<ActivationKind::kGeGlu>},
    {"situ", activate<ActivationKind::kSitu>},
    {"situ_singly", activate_singly<ActivationKind::kSitu>},
    {"situ_to_fp8", activate_to_fp8<ActivationKind::kSitu>},
    {"relu2", activate<ActivationKind::kRelu2>},
    {"relu2_singly", activate_singly<ActivationKind::kRelu2>},
    {"relu2_to_fp8", activate_to_fp8<ActivationKind::kRelu2>},
};

}  // namespace
}  // namespace moe_a2a
