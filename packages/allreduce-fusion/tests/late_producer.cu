// A copy that lets the next kernel start at once, and writes 100 us later.
#include <mnnvl/bindings.cuh>
#include <mnnvl/ptx.cuh>

namespace {

using namespace mnnvl;

struct Args {
  const uint32_t* from;
  uint32_t* to;
  int64_t words;
};

__global__ void copy_late(Args args) {
  ptx::launch_dependent_grids();
  const uint64_t start = ptx::global_timer_ns();
  while (ptx::global_timer_ns() - start < 100'000) {
  }
  for (int64_t i = threadIdx.x; i < args.words; i += blockDim.x) args.to[i] = args.from[i];
}

const Registered registered = {"copy_late", copy_late};

}  // namespace
