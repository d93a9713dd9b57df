// The two functions that Python calls. `anchor` is any tensor on the device.
#include <mnnvl/ffi.cuh>

#include "args.cuh"
#include "registry.cuh"

namespace moe_a2a {
namespace {

struct Launch {
  const void* kernel;
  void* args;
  int32_t blocks;
  int32_t threads;
  int32_t shared_bytes;
  bool pdl;
};

// Loads every kernel now: a first launch could block behind a kernel that waits for it.
std::string load_kernels(ffi::Tensor anchor, int64_t max_shared_bytes) {
  const ffi::DeviceScope device(anchor);
  std::string listing;
  for (const auto& [name, kernel] : kernels()) {
    ffi::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(max_shared_bytes)));
    cudaFuncAttributes attributes;
    ffi::check(cudaFuncGetAttributes(&attributes, kernel));
    listing += name + " " + std::to_string(reinterpret_cast<uintptr_t>(kernel)) + "\n";
  }
  return listing;
}

void launch(ffi::Tensor anchor, int64_t launch_address) {
  const ffi::DeviceScope device(anchor);
  Launch launch = ffi::mirrored<Launch>(launch_address);
  cudaLaunchAttribute pdl = {};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = launch.blocks;
  config.blockDim = launch.threads;
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = device.stream();
  config.attrs = &pdl;
  config.numAttrs = launch.pdl;
  ffi::check(cudaLaunchKernelExC(&config, launch.kernel, &launch.args));
}

}  // namespace
}  // namespace moe_a2a

TVM_FFI_DLL_EXPORT_TYPED_FUNC(load_kernels, moe_a2a::load_kernels);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(launch, moe_a2a::launch);
