// The experts' activation.
#pragma once

namespace moe_a2a {

struct SwiGlu {
  float clamp;
  float alpha;
  float beta;

  __device__ __forceinline__ float operator()(float gate, float up) const {
    constexpr float kLog2OfE = 1.44269504f;
    gate = min_or_nan(gate, clamp);
    up = -min_or_nan(-min_or_nan(up, clamp), clamp);
    return gate * reciprocal(1.0f + power_of_two(-alpha * kLog2OfE * gate)) * (up + beta);
  }

 private:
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
