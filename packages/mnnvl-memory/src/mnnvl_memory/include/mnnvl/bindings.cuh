// The functions that LoadedKernels calls.
//
// Include this in the first source of a library, and in no other: it is slow to compile.
#pragma once
#define MNNVL_HAS_BINDINGS

#include <mnnvl/ffi.cuh>
#include <mnnvl/registry.cuh>

namespace mnnvl::bindings {

struct Launch {
  const void* kernel;
  void* args;
  int32_t device;
  int32_t blocks;
  int32_t threads;
  int32_t shared_bytes;
  bool pdl;
};

// A line for each kernel: its name, its address and the size of its arguments. Needs no GPU.
static std::string list_kernels() {
  std::string listing;
  for (const auto& [name, kernel, args_bytes] : registered_kernels()) {
    listing += name + " " + std::to_string(reinterpret_cast<uintptr_t>(kernel)) + " " +
               std::to_string(args_bytes) + "\n";
  }
  return listing;
}

// Loads every kernel now: a first launch could block behind a kernel that waits for it.
static void load_kernels(int device, int64_t max_shared_bytes) {
  const ffi::DeviceScope scope(device);
  for (const NamedKernel& named : registered_kernels()) {
    cudaFuncAttributes attributes;
    ffi::check(cudaFuncGetAttributes(&attributes, named.kernel));
    if (max_shared_bytes <= attributes.maxDynamicSharedSizeBytes) continue;
    ffi::check(cudaFuncSetAttribute(named.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(max_shared_bytes)));
  }
}

static void launch(int64_t launch_address, int64_t stream) {
  Launch launch = ffi::mirrored<Launch>(launch_address);
  const ffi::DeviceScope scope(launch.device);
  cudaLaunchAttribute pdl = {};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = launch.blocks;
  config.blockDim = launch.threads;
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  config.attrs = &pdl;
  config.numAttrs = launch.pdl;
  ffi::check(cudaLaunchKernelExC(&config, launch.kernel, &launch.args));
}

}  // namespace mnnvl::bindings

TVM_FFI_DLL_EXPORT_TYPED_FUNC(list_kernels, mnnvl::bindings::list_kernels);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(load_kernels, mnnvl::bindings::load_kernels);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(launch, mnnvl::bindings::launch);
