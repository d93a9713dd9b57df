// What this build multiplies: a weight format times a row format, for the routed experts and for
// the shared one. _variants.py sets the macros.
#pragma once

#include "activation.cuh"
#include "rows.cuh"
#include "unpackers/bf16.cuh"
#include "unpackers/fp8.cuh"
#include "unpackers/int4.cuh"
#include "unpackers/mxfp4.cuh"
#include "unpackers/nvfp4.cuh"

namespace moe_a2a::one_launch {

constexpr int kTileRows = 128;
constexpr int kLeastUnitRows = 96;
constexpr int kLineBytes = 128;  // Rows begin on lines, so no two share one in a cache.

template <class Format, int kRowBits, bool kMayHaveBias>
struct Product {
  using Weights = Format;
  static constexpr bool kHasBias = kMayHaveBias;
  static constexpr bool kIsFp8 = kRowBits == 8;
  static constexpr bool kIsUnpacked = Weights::kBits != kRowBits;
  using Rows = std::conditional_t<kIsFp8, Fp8Rows<kIsUnpacked>, Bf16Rows<kIsUnpacked>>;

  // A step: its values, its bytes of a weight row, and its lines of an input row.
  static constexpr int kDepth = kIsUnpacked ? kBlock : kLineBytes * 8 / kRowBits;
  static constexpr int kWeightBytes = kDepth * Weights::kBits / 8;
  static constexpr int kRowLines = kDepth * kRowBits / 8 / kLineBytes;
  // Sums, products and unpacked weights together leave no registers for more rows.
  static constexpr int kUnitRows = kIsFp8 && kIsUnpacked ? kLeastUnitRows : kTileRows;
  // A tile with more rows is wide: see multipliers/steps.cuh.
  static constexpr int kNarrowRows = kIsUnpacked ? kUnitRows : kIsFp8 ? 64 : 96;
};

constexpr auto kActivation = static_cast<ActivationKind>(MOE_A2A_ACTIVATION);
constexpr bool kIsGated = is_gated(kActivation);
constexpr bool kHasSharedExpert = MOE_A2A_HAS_SHARED_EXPERT;

// With no shared expert, the two are the same.
using OfRouted = Product<MOE_A2A_ROUTED_WEIGHTS, MOE_A2A_ROUTED_ROW_BITS, MOE_A2A_ROUTED_HAS_BIAS>;
using OfShared = Product<MOE_A2A_SHARED_WEIGHTS, MOE_A2A_SHARED_ROW_BITS, MOE_A2A_SHARED_HAS_BIAS>;

template <class Visit>
__device__ __forceinline__ void with_product(bool is_shared, Visit visit) {
  if constexpr (!std::is_same_v<OfRouted, OfShared>) {
    if (is_shared) return visit(OfShared{});
  }
  visit(OfRouted{});
}

}  // namespace moe_a2a::one_launch
