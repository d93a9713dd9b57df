// Addresses in memory that every rank maps with one stride.
#pragma once

#include <cstdint>

namespace mnnvl {

constexpr int kWarpSize = 32;
constexpr uint32_t kWholeWarp = 0xffffffffu;

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

struct Peers {
  char* base;
  int64_t stride;

  template <class T = char>
  __device__ __forceinline__ T* at(int rank, int64_t offset) const {
    return reinterpret_cast<T*>(base + rank * stride + offset);
  }
};

}  // namespace mnnvl
