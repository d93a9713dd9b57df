// The activation's part of a backward pass, between the GEMMs. A warp takes a row at a time.
//
// From gate and up, and the gradient g of the activation's output, it gives the gradients of gate
// and up and the output itself, all three times the row's router weight. The sum of g times the
// output, in a fixed order, is the gradient of that weight.
#include <mnnvl/formats.cuh>
#include <mnnvl/ptx.cuh>
#include <mnnvl/registry.cuh>

#include "args.cuh"

namespace moe_a2a {
namespace {

using namespace mnnvl;

// An activation is a function of the gate times a function of the up value.
struct Factor {
  float value;
  float slope;

  __device__ __forceinline__ Factor operator*(Factor other) const {
    return {value * other.value, slope * other.value + value * other.slope};
  }
};

// Of `inner`, whose slope the result takes along.
__device__ __forceinline__ Factor sigmoid(Factor inner) {
  const float value = __fdividef(1.0f, 1.0f + __expf(-inner.value));
  return {value, value * (1.0f - value) * inner.slope};
}

__device__ __forceinline__ Factor soft_cap(float value, float bound) {
  const float part = tanhf(value / bound);
  return {bound * part, 1.0f - part * part};
}

// A NaN stays one.
__device__ __forceinline__ Factor cut(float value, float low, float high) {
  return value < low ? Factor{low, 0} : value > high ? Factor{high, 0} : Factor{value, 1};
}

template <ActivationKind kKind>
__device__ __forceinline__ Factor of_gate(const Activation& activation, float gate) {
  if constexpr (kKind == ActivationKind::kSwiGlu) {
    const Factor kept = cut(gate, -INFINITY, activation.clamp);
    return kept * sigmoid(kept * Factor{activation.alpha, 0});
  } else if constexpr (kKind == ActivationKind::kGeGlu) {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912f, kCubic = 0.044715f;
    const float square = kCubic * gate * gate;
    const Factor cubic = {gate * (1.0f + square), 1.0f + 3.0f * square};
    return Factor{gate, 1} * sigmoid(cubic * Factor{kTwiceRootOfTwoOverPi, 0});
  } else if constexpr (kKind == ActivationKind::kSitu) {
    return soft_cap(gate, activation.alpha) * sigmoid({gate, 1});
  } else {
    return {1, 0};
  }
}

template <ActivationKind kKind>
__device__ __forceinline__ Factor of_up(const Activation& activation, float up) {
  if constexpr (kKind == ActivationKind::kSwiGlu) {
    const Factor kept = cut(up, -activation.clamp, activation.clamp);
    return {kept.value + activation.beta, kept.slope};
  } else if constexpr (kKind == ActivationKind::kGeGlu) {
    return {up, 1};
  } else if constexpr (kKind == ActivationKind::kSitu) {
    return soft_cap(up, activation.beta);
  } else {
    const Factor kept = cut(up, 0, INFINITY);
    return kept * kept;
  }
}

template <int kValues>
__device__ __forceinline__ void load(const __nv_bfloat16* source, float (&values)[kValues]) {
  if constexpr (kValues == 1) {
    values[0] = __bfloat162float(*source);
  } else {
    formats::unpack<__nv_bfloat16>(*reinterpret_cast<const uint4*>(source), values);
  }
}

template <int kValues>
__device__ __forceinline__ void store(__nv_bfloat16* target, const float (&values)[kValues]) {
  if constexpr (kValues == 1) {
    *target = __float2bfloat16_rn(values[0]);
  } else {
    *reinterpret_cast<uint4*>(target) = formats::pack<__nv_bfloat16>(values);
  }
}

// A run is a whole number of `kValues`. Both arrays are overwritten in place.
template <ActivationKind kKind, int kValues>
__global__ void __launch_bounds__(kThreads)
    differentiate(const __grid_constant__ GradientArgs args) {
  constexpr int kWarps = kThreads / kWarpSize, kProjections = 1 + is_gated(kKind);
  for (int64_t row = blockIdx.x * kWarps + threadIdx.x / kWarpSize; row < args.rows;
       row += gridDim.x * kWarps) {
    const float weight = args.weights[row];
    float product = 0;
    for (int column = lane() * kValues; column < args.width; column += kWarpSize * kValues) {
      const int64_t index = row * args.width + column;
      __nv_bfloat16* gate =
          args.gate_and_up + (kProjections * (index - column % args.run) + column % args.run);
      __nv_bfloat16* up = gate + (kProjections - 1) * args.run;
      float gates[kValues], ups[kValues], inner[kValues];
      load(gate, gates), load(up, ups), load(args.inner + index, inner);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const Factor first = of_gate<kKind>(args.activation, gates[i]);
        const Factor second = of_up<kKind>(args.activation, ups[i]);
        const float output = first.value * second.value, weighted = weight * inner[i];
        product = fmaf(inner[i], output, product);
        gates[i] = weighted * first.slope * second.value;
        ups[i] = weighted * first.value * second.slope;
        inner[i] = weight * output;
      }
      if constexpr (is_gated(kKind)) store(gate, gates);
      store(up, ups), store(args.inner + index, inner);
    }
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      product += __shfl_xor_sync(kWholeWarp, product, distance);
    }
    if (lane() == 0) args.products[row] = product;
  }
}

const Registered registered[] = {
    {"swiglu_gradient", differentiate<ActivationKind::kSwiGlu, kVectorValues>},
    {"geglu_gradient", differentiate<ActivationKind::kGeGlu, kVectorValues>},
    {"situ_gradient", differentiate<ActivationKind::kSitu, kVectorValues>},
    {"relu2_gradient", differentiate<ActivationKind::kRelu2, kVectorValues>},
    {"swiglu_gradient_singly", differentiate<ActivationKind::kSwiGlu, 1>},
    {"geglu_gradient_singly", differentiate<ActivationKind::kGeGlu, 1>},
    {"situ_gradient_singly", differentiate<ActivationKind::kSitu, 1>},
    {"relu2_gradient_singly", differentiate<ActivationKind::kRelu2, 1>}};

}  // namespace
}  // namespace moe_a2a
