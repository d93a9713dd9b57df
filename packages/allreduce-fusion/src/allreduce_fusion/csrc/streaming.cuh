// Cache hints for rounds whose tensors overflow L2. They change no result.
//
// Such a round marks each line that it is done with to be evicted first. Otherwise those lines push
// out slots between their write, their read and their emptying, which costs extra trips to memory.
// Smaller rounds leave their results in L2 for the next kernel.
#pragma once

#include <mnnvl/copy.cuh>

#include "arguments.cuh"

namespace allreduce {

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
  ptx::bulk_prefetch_to_l2(row, min(vectors * kVectorBytes, kMostBytes));
}

}  // namespace allreduce
