// The CFT primitives: all of that protocol which needs Blackwell and a fabric.
// They are compiled and have never run on hardware.
#pragma once

#include <mnnvl/copy.cuh>
#include "../warps.cuh"

namespace moe_a2a::fabric {

enum class Status { kPending, kDelivered, kFailed };

// These two order a rank's accesses by pointer before the puts of a peer that has its header.
__device__ __forceinline__ void fence_before_header() {
  asm volatile("fence.proxy.fabric::generic.alias.release.sys;" ::: "memory");
}

__device__ __forceinline__ void fence_before_puts() {
  asm volatile("fence.proxy.fabric::generic.alias.acquire.sys;" ::: "memory");
}

// After a counter has shown its total: makes the bytes it counted visible to ordinary loads.
__device__ __forceinline__ void fence_after_counter() {
  asm volatile("fence.proxy.generic::fabric.alias.acquire.sys;" ::: "memory");
}

// One thread's counted puts: some calls of put(), then submit(), then poll() until it is over.
class Puts {
 public:
  __device__ Puts(const Step& step, uint64_t* barrier)
      : first_endpoint_(step.first_endpoint), barrier_(ptx::shared_address(barrier)) {}

  __device__ __forceinline__ void open() {
    asm volatile("mbarrier.init.layout::v1.shared::cta.b64 [%0], 1;" ::"r"(barrier_) : "memory");
    ptx::fence_proxy_async_shared();
  }

  __device__ __forceinline__ void put(int rank, uint64_t offset, uint64_t counter_offset,
                                      const char* shared, uint32_t bytes) {
    asm volatile(
        "fabric.try_put.async.shared::cta.mbarrier::complete_tx::16B.mbarrier::report::fabric"
        ".counted::bytes.relaxed.sys.b128 [%0, %1, %2], [%3], %4, [%5];" ::"r"(first_endpoint_ +
                                                                               rank),
        "l"(offset), "l"(counter_offset), "r"(ptx::shared_address(shared)), "r"(bytes),
        "r"(barrier_)
        : "memory");
    unsubmitted_bytes_ += bytes;
  }

  __device__ __forceinline__ void submit() {
    asm volatile(
        "fabric.submit;"
        "mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;" ::"r"(barrier_),
        "r"(unsubmitted_bytes_ / 16)
        : "memory");
    unsubmitted_bytes_ = 0;
  }

  __device__ __forceinline__ Status poll() {
    uint32_t done, failed;
    asm volatile(
        "{ .reg .pred done, failed; .reg .b8 report;"
        "  mbarrier.try_wait.parity.phase_type::primary.acquire.cta.shared::cta.b64"
        "      done|failed, report, [%2], %3;"
        "  selp.u32 %0, 1, 0, done; selp.u32 %1, 1, 0, failed; }"
        : "=r"(done), "=r"(failed)
        : "r"(barrier_), "r"(parity_)
        : "memory");
    if (!done) return Status::kPending;
    parity_ ^= 1;
    return failed ? Status::kFailed : Status::kDelivered;
  }

 private:
  const uint32_t first_endpoint_;
  const uint32_t barrier_;
  uint32_t parity_ = 0;
  uint32_t unsubmitted_bytes_ = 0;
};

}  // namespace moe_a2a::fabric
