// What the shared expert needs before its GEMMs and after them. It is one group of all tokens.
#include <mnnvl/formats.cuh>
#include <mnnvl/ptx.cuh>
#include <mnnvl/registry.cuh>
#include "args.cuh"
#include "vectors.cuh"

namespace moe_a2a {
namespace {

using namespace mnnvl;

__global__ void __launch_bounds__(kThreads) stage_shared(const __grid_constant__ StageArgs args) {
  if (first_task() == 0) *args.offsets = args.tokens;
  if (args.rows == nullptr) return;
  const int64_t vectors = int64_t{args.tokens} * args.hidden / kVectorValues;
  for (int64_t vector = first_task(); vector - lane() < vectors; vector += task_stride()) {
    float values[kVectorValues] = {};
    if (vector < vectors) {
      formats::unpack<__nv_bfloat16>(reinterpret_cast<const uint4*>(args.x)[vector], values);
    }
    store_as_fp8(values, vector, vector < vectors, args.rows, args.scales);
  }
}

__device__ __forceinline__ float weight_at(const AddArgs& args, int64_t value) {
  return args.weights == nullptr ? 1.0f : args.weights[value / args.hidden];
}

__global__ void __launch_bounds__(kThreads) add_shared(const __grid_constant__ AddArgs args) {
  const int64_t values = int64_t{args.tokens} * args.hidden;
  if (args.hidden % kVectorValues != 0 || reinterpret_cast<uintptr_t>(args.output) % 16 != 0) {
    for (int64_t value = first_task(); value < values; value += task_stride()) {
      const float sum = fmaf(weight_at(args, value), __bfloat162float(args.rows[value]),
                             __bfloat162float(args.output[value]));
      args.output[value] = __float2bfloat16_rn(sum);
    }
    return;
  }
  uint4* output = reinterpret_cast<uint4*>(args.output);
  for (int64_t vector = first_task(); vector < values / kVectorValues; vector += task_stride()) {
    const float weight = weight_at(args, vector * kVectorValues);
    float sums[kVectorValues], terms[kVectorValues];
    formats::unpack<__nv_bfloat16>(output[vector], sums);
    formats::unpack<__nv_bfloat16>(reinterpret_cast<const uint4*>(args.rows)[vector], terms);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
    output[vector] = formats::pack<__nv_bfloat16>(sums);
  }
}

const Registered registered[] = {{"stage_shared", stage_shared}, {"add_shared", add_shared}};

}  // namespace
}  // namespace moe_a2a
