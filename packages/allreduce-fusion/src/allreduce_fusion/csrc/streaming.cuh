// Cache hints for rounds whose tensors overflow L2. They change no result.
//
// Such a round marks each line that it is done with to be evicted first. Otherwise those lines push
// out slots between their write, their read and their emptying, which costs extra trips to memory.
// Smaller rounds leave their results in L2 for the next kernel.
#pragma once

#include "arguments.cuh"

namespace allreduce {

__device__ __forceinline__ void st_relaxed_sys_evict_first(uint4* address, uint4 value) {
  asm volatile(
      "st.relaxed.sys.global.L1::evict_first.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

// No spread round is that large, so its kernels need not ask.
template <class Team>
__device__ __forceinline__ bool streams(const Plan& plan) {
  return !Team::kIsSpread && plan.streams;
}

template <class Team>
__device__ __forceinline__ uint4 read_once(const Plan& plan, const uint4* address) {
  return streams<Team>(plan) ? __ldcs(address) : *address;
}

template <class Team>
__device__ __forceinline__ void write_once(const Plan& plan, uint4* address, uint4 vector) {
  if (streams<Team>(plan)) return __stcs(address, vector);
  *address = vector;
}

// Starts to bring a row into L2, or the start of a row too long for every block to hold one there.
__device__ __forceinline__ void prefetch_row(const uint4* row, uint32_t vectors) {
  constexpr uint32_t kMostBytes = 32 * 1024;
  const uint32_t bytes = min(vectors * kVectorBytes, kMostBytes);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes) : "memory");
}

}  // namespace allreduce
