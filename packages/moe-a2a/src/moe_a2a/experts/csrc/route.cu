// Writes each pick's slot, for an exchange that takes ids.
#include <mnnvl/registry.cuh>
#include "args.cuh"

namespace moe_a2a {
namespace {

__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ RouteArgs args) {
  const int index = blockIdx.x * kThreads + threadIdx.x, top_k = args.picks.top_k;
  if (index / top_k >= args.picks.tokens) return;
  args.slots[index] = args.picks.slot(index / top_k, index % top_k);
}

const mnnvl::Registered registered[] = {{"route", route}};

}  // namespace
}  // namespace moe_a2a
