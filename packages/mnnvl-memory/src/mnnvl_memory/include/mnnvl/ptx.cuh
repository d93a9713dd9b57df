// Named PTX primitives. A name gives the memory order and the scope.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <mnnvl/peers.cuh>

namespace mnnvl {

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

}  // namespace mnnvl

namespace mnnvl::ptx {

__device__ __forceinline__ uint32_t ld_relaxed_gpu(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ uint64_t ld_acquire_gpu(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void st_release_gpu(uint64_t* address, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

__device__ __forceinline__ uint32_t ld_relaxed_sys(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ uint64_t ld_relaxed_sys(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

// The words of a vector are separate accesses: each may be old or new.
__device__ __forceinline__ uint4 ld_relaxed_sys(const uint4* address) {
  uint4 value;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ ulonglong2 ld_relaxed_sys(const ulonglong2* address) {
  ulonglong2 value;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(value.x), "=l"(value.y)
               : "l"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ uint64_t ld_acquire_sys(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ void st_relaxed_sys(uint32_t* address, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ __forceinline__ void st_relaxed_sys(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

__device__ __forceinline__ void st_relaxed_sys(uint4* address, uint4 value) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

__device__ __forceinline__ void st_relaxed_sys(ulonglong2* address, ulonglong2 value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(value.x),
               "l"(value.y)
               : "memory");
}

__device__ __forceinline__ void st_relaxed_sys_evict_first(uint4* address, uint4 value) {
  asm volatile(
      "st.relaxed.sys.global.L1::evict_first.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

__device__ __forceinline__ void st_release_sys(uint32_t* address, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ __forceinline__ void st_release_sys(uint64_t* address, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// A flag stands for other data: a release must come before its store, and an acquire after its
// poll. The remarks stay in the PTX, where a test checks that on every path.
__device__ __forceinline__ void st_flag_relaxed_sys(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1; // flag" ::"l"(address), "l"(value) : "memory");
}

__device__ __forceinline__ uint64_t ld_flag_relaxed_sys(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1]; // flag"
               : "=l"(value)
               : "l"(address)
               : "memory");
  return value;
}

// With relaxed stores after it, this is one release for all of them.
__device__ __forceinline__ void fence_release_sys() {
  asm volatile("fence.release.sys;" ::: "memory");
}

// With relaxed polls before it, this is one acquire for all of them.
__device__ __forceinline__ void fence_acquire_sys() {
  asm volatile("fence.acquire.sys;" ::: "memory");
}

// Barriers for `threads` of a block's threads, which may reach them from different code.
// __syncthreads uses the one with id 0.
template <int kId>
__device__ __forceinline__ void barrier_sync(int threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kId), "r"(threads) : "memory");
}

// Counts towards the barrier without waiting for it.
template <int kId>
__device__ __forceinline__ void barrier_arrive(int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kId), "r"(threads) : "memory");
}

// Waits at the barrier, and tells whether `condition` holds for any thread there.
template <int kId>
__device__ __forceinline__ bool barrier_any(int threads, bool condition) {
  uint32_t any = condition;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, %1, %2, p;"
      "  selp.u32 %0, 1, 0, p; }"
      : "+r"(any)
      : "n"(kId), "r"(threads)
      : "memory");
  return any;
}

// Sums of the numbers in two words. Each rounds to nearest, and is never fused with a product.
__device__ __forceinline__ uint32_t add_f32(uint32_t word, uint32_t other) {
  asm("add.rn.f32 %0, %0, %1;" : "+r"(word) : "r"(other));
  return word;
}

__device__ __forceinline__ uint32_t add_f16x2(uint32_t word, uint32_t other) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(other));
  return word;
}

__device__ __forceinline__ uint32_t add_bf16x2(uint32_t word, uint32_t other) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(other));
  return word;
}

// Hides where an address came from. Otherwise nvcc computes it anew for each conditional access.
template <class T>
__device__ __forceinline__ T* computed_once(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Programmatic dependent launch: returns once earlier grids on the stream have finished and their
// writes are visible. Nothing they use may be touched before it.
__device__ __forceinline__ void wait_for_prior_grids() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next grid start, up to its own wait. Call it after wait_for_prior_grids: the other
// order lets a chain of waiting grids take the SMs that a running one needs.
__device__ __forceinline__ void launch_dependent_grids() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ __forceinline__ uint64_t global_timer_ns() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ __forceinline__ uint32_t global_timer_low_ns() {
  uint32_t now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

}  // namespace mnnvl::ptx
