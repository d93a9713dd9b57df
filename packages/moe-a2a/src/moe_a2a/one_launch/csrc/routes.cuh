// Where a pick goes.
#pragma once

#include "block.cuh"

namespace moe_a2a::one_launch {

struct Route {
  int rank;  // -1 if the pick goes nowhere.
  int expert;
};

__device__ __forceinline__ Route route_of(const Args& args, int slot) {
  const Shape& shape = args.shape;
  if (slot < 0) return {-1};
  const bool is_on_larger = slot < shape.larger_ranks * (shape.share + 1);
  const uint32_t among_equals = is_on_larger ? slot : slot - shape.larger_ranks;
  const int rank = among_equals / (shape.share + is_on_larger);
  return {shared().is_active(rank) ? rank : -1, slot - shape.first_slot_of(rank)};
}

// Lane k gets the token's pick k.
__device__ __forceinline__ Route routes_of(const Args& args, int token) {
  return route_of(args, lane() < args.picks.top_k ? args.picks.slot(token, lane()) : -1);
}

}  // namespace moe_a2a::one_launch
