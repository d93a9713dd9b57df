// Launching and preloading kernels.
#pragma once

#include <cuda_runtime.h>

namespace mnnvl {

struct LaunchShape {
  int blocks;
  int threads;
  cudaStream_t stream;
  bool pdl = false;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

template <class Args>
cudaError_t launch(void (*kernel)(Args), const LaunchShape& shape, const Args& args) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = shape.pdl;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = shape.stream;
  config.attrs = attributes;
  config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
  return cudaLaunchKernelEx(&config, kernel, args);
}

// Loads a kernel on the current device now. Loading at first launch can block behind a running
// kernel, which may be waiting for this very launch.
template <class Args>
cudaError_t preload(void (*kernel)(Args), int max_shared_bytes = 0) {
  if (max_shared_bytes > 0) {
    const cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes);
    if (status != cudaSuccess) return status;
  }
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel);
}

}  // namespace mnnvl
