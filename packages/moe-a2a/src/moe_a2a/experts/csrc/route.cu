// Turns expert ids into slots. A token's place in the batch draws a ticket, and the table says
// which of an expert's copies serves that ticket. An id that names no expert becomes -1.
#include <mnnvl/registry.cuh>
#include "args.cuh"

namespace moe_a2a {
namespace {

__global__ void __launch_bounds__(kThreads) route(const __grid_constant__ RouteArgs args) {
  const int pick = blockIdx.x * kThreads + threadIdx.x;
  if (pick >= args.picks) return;
  const int64_t id = args.ids_are_int64 ? static_cast<const int64_t*>(args.ids)[pick]
                                        : static_cast<const int32_t*>(args.ids)[pick];
  const uint32_t token = pick / args.top_k;
  const uint32_t ticket = (token * kTokenStep + args.phase) >> (32 - kTicketBits);
  args.slots[pick] = id >= 0 && id < args.experts ? args.table[(id << kTicketBits) + ticket] : -1;
}

const mnnvl::Registered registered[] = {{"route", route}};

}  // namespace
}  // namespace moe_a2a
