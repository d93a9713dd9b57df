// The experts' activations. _activation.py gives their formulas.
#pragma once

namespace moe_a2a {

enum class ActivationKind { kSwiGlu, kGeGlu, kSitu, kRelu2 };

__host__ __device__ constexpr bool is_gated(ActivationKind kind) {
  return kind != ActivationKind::kRelu2;
}

struct Activation {
  float clamp;
  float alpha;
  float beta;

  // Without a gate, only `up` is read. A NaN stays one.
  template <ActivationKind kKind>
  __device__ __forceinline__ float apply(float gate, float up) const {
    if constexpr (kKind == ActivationKind::kSwiGlu) {
      gate = min_or_nan(gate, clamp);
      up = -min_or_nan(-min_or_nan(up, clamp), clamp);
      return gate * sigmoid(alpha, gate) * (up + beta);
    } else if constexpr (kKind == ActivationKind::kGeGlu) {
      // (1 + tanh z) / 2 is sigmoid(2 z), which does not cancel where the gate is negative.
      constexpr float kTwiceRootOfTwoOverPi = 1.59576912f, kCubic = 0.044715f;
      return gate * sigmoid(kTwiceRootOfTwoOverPi, gate * fmaf(kCubic * gate, gate, 1.0f)) * up;
    } else if constexpr (kKind == ActivationKind::kSitu) {
      return soft_cap(gate, alpha) * sigmoid(1.0f, gate) * soft_cap(up, beta);
    } else {
      const float negated = min_or_nan(-up, 0.0f);
      return negated * negated;
    }
  }

 private:
  __device__ __forceinline__ static float sigmoid(float slope, float value) {
    constexpr float kLog2OfE = 1.44269504f;
    return reciprocal(1.0f + power_of_two(-slope * kLog2OfE * value));
  }
  __device__ __forceinline__ static float soft_cap(float value, float bound) {
    value *= reciprocal(bound);
    asm("tanh.approx.f32 %0, %0;" : "+f"(value));
    return bound * value;
  }
  __device__ __forceinline__ static float min_or_nan(float value, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
  }
  __device__ __forceinline__ static float power_of_two(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
  __device__ __forceinline__ static float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
};

}  // namespace moe_a2a
