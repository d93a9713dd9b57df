// Kernels that get in the way, for tests.
#include <mnnvl/ptx.cuh>

#include <mnnvl/registry.cuh>

namespace {

struct LateCopy {
  const uint32_t* source;
  uint32_t* target;
  int64_t words;
  uint64_t delay_ns;
};

// Lets the next kernel start at once, and writes only after the delay. With no words it just
// holds its SM, if it takes all the shared memory.
__global__ void late_copy(LateCopy args) {
  mnnvl::ptx::wait_for_prior_grids();
  mnnvl::ptx::launch_dependent_grids();
  const uint64_t start = mnnvl::ptx::global_timer_ns();
  while (mnnvl::ptx::global_timer_ns() - start < args.delay_ns) continue;
  for (int64_t i = threadIdx.x; i < args.words; i += blockDim.x) args.target[i] = args.source[i];
}

const mnnvl::Registered registered = {"late_copy", late_copy};

}  // namespace
