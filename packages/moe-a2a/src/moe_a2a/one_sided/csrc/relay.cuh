// How the blocks of a fence kernel tell the peers what they have stored.
//
// In a small group each block releases its own flag to every peer, which is the shortest way. In a
// large one that would take blocks × ranks stores, and a system fence on every SM. There the step
// `relays`: blocks release to their own GPU, and the last block acquires from all of them and
// releases once for the grid. Ordering is transitive, so its flag covers every block's stores.
#pragma once

#include "handshake.cuh"

namespace moe_a2a {

// The flag of each peer that speaks for the stores of the block that matches this one.
__device__ __forceinline__ int matching_slot(const Step& step) {
  return step.relays ? kGridSlot : blockIdx.x;
}

// One warp of each block has one, and calls publish() until that returns false.
template <class Args>
class Publisher {
 public:
  __device__ Publisher(const Args& args, const Handshake<Args>& handshake)
      : step_(args.step), handshake_(handshake), round_(round_with(args, args.step.rank)) {}

  // `progress` covers what the warp has done or acquired. True while there is more to publish.
  __device__ __forceinline__ bool publish(int progress) {
    if (!step_.relays) return release(blockIdx.x, progress);
    if (progress > own_) {
      __syncwarp();
      if (lane() == 0) ptx::st_release_gpu(flag_of(blockIdx.x), round_ << kProgressBits | progress);
      own_ = progress;
    }
    if (!is_last_block()) return progress != kAllDone;
    // The other blocks wait only for peers, so the watchdog bounds this wait too.
    if (__any_sync(kWholeWarp, step_.watchdog.has_tripped())) return false;
    return release(kGridSlot, least_of_all_blocks());
  }

 private:
  __device__ __forceinline__ bool release(int slot, int progress) {
    if (progress > released_) handshake_.release(slot, released_ = progress);
    return released_ != kAllDone;
  }

  __device__ __forceinline__ int least_of_all_blocks() const {
    int least = kAllDone;
#pragma unroll 1
    for (int block = lane(); block < gridDim.x; block += kWarpSize) {
      least = min(least, progress_in(ptx::ld_acquire_gpu(flag_of(block)), round_));
    }
    return __reduce_min_sync(kWholeWarp, least);
  }

  __device__ __forceinline__ uint64_t* flag_of(int block) const {
    return step_.local<uint64_t>(step_.flag_offset(Handshake<Args>::kPhase, block, step_.rank));
  }

  const Step& step_;
  const Handshake<Args>& handshake_;
  const uint64_t round_;
  int own_ = 0;
  int released_ = 0;
};

}  // namespace moe_a2a
