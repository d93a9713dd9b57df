// Stands in for fabric.cuh on Hopper, in tests only. It is as unkind as the real puts may be: it
// delivers them late, in another order and in pieces. With kFailingEndpoint it loses them.
#pragma once

namespace moe_a2a::fabric {

enum class Status { kPending, kDelivered, kFailed };

constexpr uint32_t kFailingEndpoint = 0xbad;

__device__ inline void fence_before_header() {}
__device__ inline void fence_before_puts() {}
__device__ inline void fence_after_counter() { ptx::fence_acquire_sys(); }

class Puts {
 public:
  __device__ Puts(const Step& step, uint64_t*) : step_(step) {}

  __device__ void open() {}

  __device__ void put(int rank, uint64_t offset, uint64_t counter_offset, const char* shared,
                      uint32_t bytes) {
    const bool legal = offset % 16 == 0 && bytes % 16 == 0 && bytes > 0 &&
                       counter_offset % 256 == 0 && rank != step_.rank;
    failed_ |= !legal || step_.first_endpoint == kFailingEndpoint;
    queue_[queued_++] = {step_.peers.at<uint4>(rank, offset),
                         step_.peers.at<unsigned long long>(rank, counter_offset),
                         ptx::shared_address(shared), bytes / 16};
  }

  __device__ void submit() {}

  // Delivers the last piece of a put chosen at random.
  __device__ __noinline__ Status poll() {
    if (failed_) return Status::kFailed;
    if (queued_ == 0) return Status::kDelivered;
    const uint32_t chance = static_cast<uint32_t>(clock64()) * 2654435761u >> 8;
    __nanosleep(chance % 1000);
    Put& put = queue_[chance % queued_];
    const uint32_t vectors = min(put.vectors, 1 + chance % 199);
    const auto* source = static_cast<const uint4*>(__cvta_shared_to_generic(put.source));
    for (uint32_t i = 0; i < vectors; ++i, --put.vectors) {
      put.target[put.vectors - 1] = source[put.vectors - 1];
    }
    ptx::fence_release_sys();
    atomicAdd_system(put.counter, vectors * 16ull);
    if (put.vectors == 0) put = queue_[--queued_];
    return Status::kPending;
  }

 private:
  // The queue must fit the default stack of 1 KiB. A launch that enlarges the stacks waits for
  // every kernel on the GPU, and so for a peer's that waits for it.
  struct Put {
    uint4* target;
    unsigned long long* counter;
    uint32_t source;
    uint32_t vectors;
  };

  const Step& step_;
  Put queue_[32];
  int queued_ = 0;
  bool failed_ = false;
};

}  // namespace moe_a2a::fabric
