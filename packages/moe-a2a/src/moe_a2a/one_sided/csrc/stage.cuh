// A worker warp's buffer in shared memory, which the copy engine (TMA) fills and drains.
#pragma once

#include <mnnvl/copy.cuh>
#include "warps.cuh"

namespace moe_a2a {

// The whole warp calls each method, and lane 0 acts.
class Stage {
 public:
  __device__ Stage() {
    extern __shared__ __align__(128) char buffers[];
    __shared__ uint64_t barriers[kMaxThreads / kWarpSize];
    buffer_ = buffers + worker() * kStageBytes;
    barrier_ = &barriers[worker()];
    if (lane() == 0) ptx::mbarrier_init_for_one(barrier_);
  }

  __device__ __forceinline__ char* buffer() const { return buffer_; }

  __device__ __forceinline__ void await_drained() const {
    if (lane() == 0) ptx::wait_for_bulk_reads();
    __syncwarp();
  }

  // The source is local memory, so this wait needs no bound.
  __device__ __forceinline__ void fill(const char* source, int bytes) {
    await_drained();
    if (lane() == 0) {
      ptx::bulk_load(buffer_, source, bytes, barrier_);
      while (!ptx::mbarrier_try_wait(barrier_, parity_)) continue;
    }
    parity_ ^= 1;
    __syncwarp();
  }

  __device__ __forceinline__ void copy_to(char* target, int bytes) const {
    if (lane() == 0) ptx::bulk_store(target, buffer_, bytes);
  }

  // A release after this covers the copies.
  __device__ __forceinline__ void await_written() const {
    if (lane() == 0) {
      ptx::wait_for_bulk_writes();
      ptx::fence_proxy_async();
    }
    __syncwarp();
  }

 private:
  char* buffer_;
  uint64_t* barrier_;
  uint32_t parity_ = 0;
};

}  // namespace moe_a2a
