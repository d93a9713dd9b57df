// Multicast: one store reaches every rank, and one load sums over every rank inside the switch.
//
// These instructions have not run on hardware. With MNNVL_MULTICAST_STAND_IN, which is for tests
// alone, loops over peer memory take their place, so that the kernels around them run anywhere.
#pragma once

#include <mnnvl/formats.cuh>
#include <mnnvl/peers.cuh>
#include <mnnvl/ptx.cuh>

namespace mnnvl {

// Orders accesses through a multicast address against those through the unicast one.
__device__ __forceinline__ void fence_proxy_alias() {
  asm volatile("fence.proxy.alias;" ::: "memory");
}

struct Multicast {
  char* base;
  // The same memory by its unicast addresses. Only the stand-ins use these.
  Peers peers;
  int ranks;

  __device__ __forceinline__ void st_relaxed_sys(int64_t offset, uint4 value) const {
#ifdef MNNVL_MULTICAST_STAND_IN
    for (int rank = 0; rank < ranks; ++rank) {
      ptx::st_relaxed_sys(peers.at<uint4>(rank, offset), value);
    }
#else
    asm volatile(
        "multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(base + offset),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
        : "memory");
#endif
  }

  // The FP32 sum over all ranks of a vector of T, in an order that the switch chooses.
  template <class T>
  __device__ __forceinline__ uint4 ld_sum_relaxed_sys(int64_t offset) const {
#ifdef MNNVL_MULTICAST_STAND_IN
    float sums[formats::kVectorValues<T>] = {};
    for (int rank = ranks - 1; rank >= 0; --rank) {  // Backwards, so that no test relies on order.
      float values[formats::kVectorValues<T>];
      formats::unpack<T>(ptx::ld_relaxed_sys(peers.at<uint4>(rank, offset)), values);
      for (int i = 0; i < formats::kVectorValues<T>; ++i) sums[i] += values[i];
    }
    return formats::pack<T>(sums);
#else
    uint4 sum;
#define MNNVL_LD_REDUCE(type)                                                              \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];" \
               : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)                        \
               : "l"(base + offset)                                                        \
               : "memory")
    if constexpr (std::is_same_v<T, float>) {
      MNNVL_LD_REDUCE(".v4.f32");
    } else if constexpr (std::is_same_v<T, __half>) {
      MNNVL_LD_REDUCE(".acc::f32.v4.f16x2");
    } else {
      MNNVL_LD_REDUCE(".acc::f32.v4.bf16x2");
    }
#undef MNNVL_LD_REDUCE
    return sum;
#endif
  }
};

}  // namespace mnnvl
