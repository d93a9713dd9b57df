// BF16 weights, which the tensor cores read as they are.
#pragma once

#include "unpacker.cuh"

namespace moe_a2a::one_launch {

struct Bf16 : PlainWeights {
  static constexpr int kBits = 16;
};

}  // namespace moe_a2a::one_launch
