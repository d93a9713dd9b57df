// The boundary to Python. These headers are slow to compile: include them in one file a library.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

namespace mnnvl::ffi {

using Tensor = tvm::ffi::TensorView;
using OptionalTensor = tvm::ffi::Optional<Tensor>;

inline void check(cudaError_t status) {
  TVM_FFI_CHECK(status == cudaSuccess, RuntimeError) << "CUDA: " << cudaGetErrorString(status);
}

template <class T = char>
T* data(const Tensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

template <class T = char>
T* data(const OptionalTensor& tensor) {
  return tensor.has_value() ? data<T>(tensor.value()) : nullptr;
}

// The struct behind ctypes.addressof() of its mirror.
template <class T>
const T& mirrored(int64_t address) {
  return *reinterpret_cast<const T*>(address);
}

// Makes a device, or a tensor's, current for a scope, and gives torch's current stream on
// it if the function was passed a tensor.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor) : DeviceScope(tensor.device().device_id) {}
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  cudaStream_t stream() const {
    return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_));
  }

 private:
  int device_;
  int previous_;
};

}  // namespace mnnvl::ffi
