// The launchers. Each takes a tensor, which names the device and stream, and its kernel's
// arguments as the address of their mirror.
#include <mnnvl/ffi.cuh>
#include <mnnvl/launch.cuh>

#include "exchange.cuh"
#include "route.cuh"
#include "sum.cuh"

namespace two_sided {
namespace {

// By dtype, in the order of SUM_DTYPES in _plan.py: for any rows, and for rows of whole vectors.
void (*const kSumKernels[][2])(SumArgs) = {
    {sum_returns<__nv_bfloat16, 1>, sum_returns<__nv_bfloat16, 8>},
    {sum_returns<__half, 1>, sum_returns<__half, 8>},
    {sum_returns<float, 1>, sum_returns<float, 4>},
};

template <class Args>
void run(void (*kernel)(Args), int blocks, int threads, const ffi::Tensor& on, const Args& args) {
  const ffi::DeviceScope scope(on);
  ffi::check(launch(kernel, {blocks, threads, scope.stream(), /*pdl=*/true}, args));
}

void preload_kernels(ffi::Tensor on) {
  const ffi::DeviceScope scope(on);
  ffi::check(preload(route));
  ffi::check(preload(exchange));
  for (const auto& kernels : kSumKernels) {
    for (const auto kernel : kernels) ffi::check(preload(kernel));
  }
}

void launch_route(ffi::Tensor on, int64_t address) {
  const auto& args = ffi::mirrored<RouteArgs>(address);
  run(route, args.workspace.world_size, kRouteThreads, on, args);
}

void launch_exchange(ffi::Tensor on, int64_t address) {
  const auto& args = ffi::mirrored<ExchangeArgs>(address);
  const int links = args.workspace.world_size * args.workspace.channels;
  run(exchange, ceil_div(links, kLinksPerBlock), kExchangeThreads, on, args);
}

void launch_sum(ffi::Tensor on, int64_t address, int64_t dtype, bool whole_vectors) {
  const auto& args = ffi::mirrored<SumArgs>(address);
  if (args.tokens > 0) run(kSumKernels[dtype][whole_vectors], args.tokens, kSumThreads, on, args);
}

}  // namespace
}  // namespace two_sided

TVM_FFI_DLL_EXPORT_TYPED_FUNC(preload, two_sided::preload_kernels);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(route, two_sided::launch_route);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(exchange, two_sided::launch_exchange);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(sum_returns, two_sided::launch_sum);
