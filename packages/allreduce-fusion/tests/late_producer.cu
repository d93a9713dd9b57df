// A copy that lets the next kernel start at once, and writes 100 us later.
#include <mnnvl/ffi.cuh>
#include <mnnvl/launch.cuh>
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

void run(ffi::Tensor from, ffi::Tensor to) {
  const ffi::DeviceScope scope(from);
  const Args args = {ffi::data<uint32_t>(from), ffi::data<uint32_t>(to), from.numel() / 4};
  ffi::check(launch(copy_late, {1, 256, scope.stream()}, args));
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(copy_late, run);
