// PTX primitives for moving rows: cache hints, bulk copies and their barriers.
#pragma once

#include <mnnvl/ptx.cuh>

namespace mnnvl::ptx {

// For a row that is read once, while L2 is needed for others.
template <class T>
__device__ __forceinline__ T ld_evict_first(const T* address) {
  if constexpr (sizeof(T) != 16) {
    return *address;
  } else {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    uint4 value;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(address), "l"(policy)
                 : "memory");
    return value;
  }
}

constexpr int kCacheLineBytes = 128;

__device__ __forceinline__ void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}

// Reads every line of the arguments into the constant cache. PTX has no prefetch for them, and
// drops a load whose value is unused, so the value decides on a sleep of no length.
template <class Args>
__device__ __forceinline__ void prefetch_kernel_arguments(const Args& args) {
  constexpr int kWordsPerLine = 16;
  uint32_t mixed = 0;
#pragma unroll
  for (int word = 0; word < sizeof(Args) / 4; word += kWordsPerLine) {
    mixed ^= reinterpret_cast<const uint32_t*>(&args)[word];
  }
  if (mixed == 0) __nanosleep(0);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Orders this thread's ordinary accesses with the copy engine's.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async;" ::: "memory");
}

__device__ __forceinline__ void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_init_for_one(uint64_t* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
  fence_proxy_async_shared();
}

__device__ __forceinline__ bool mbarrier_try_wait(uint64_t* barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
      "  selp.u32 %0, 1, 0, done; }"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done;
}

// The barrier's phase ends when the bytes are in shared memory.
__device__ __forceinline__ void bulk_load(void* shared, const void* global, uint32_t bytes,
                                          uint64_t* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

__device__ __forceinline__ void bulk_store(void* global, const void* shared, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;"
      :
      : "l"(global), "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Returns once this thread's bulk stores have read their shared memory.
__device__ __forceinline__ void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns once this thread's bulk stores are written.
__device__ __forceinline__ void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ __forceinline__ void st_release_cta(int* shared, int value) {
  asm volatile("st.release.cta.shared.s32 [%0], %1;" ::"r"(shared_address(shared)), "r"(value)
               : "memory");
}

__device__ __forceinline__ int ld_acquire_cta(const int* shared) {
  int value;
  asm volatile("ld.acquire.cta.shared.s32 %0, [%1];"
               : "=r"(value)
               : "r"(shared_address(shared))
               : "memory");
  return value;
}

// A barrier for the first `warps` warps of the block, which may reach it from different code.
__device__ __forceinline__ void sync_warps(int warps) {
  asm volatile("barrier.sync 1, %0;" ::"r"(warps * 32) : "memory");
}

// Counts from 0 to `last` and round again; true for the caller that finds `last`.
__device__ __forceinline__ bool arrive_acq_rel_gpu(uint32_t* counter, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before == last;
}

}  // namespace mnnvl::ptx
