// Router weights that are given only at combine. A rank sums its picks of a token before the sum
// crosses the link, so the weights first go to where the token went. That is one more crossing.
//
// Each half of a weight travels in a word with the round, so it announces itself. The inbox is free
// again once the next dispatch has acquired the peers' headers. A source's part never moves, so one
// that has been left out disturbs nobody.
#pragma once

#include "sums.cuh"

namespace moe_a2a {

class LateWeight {
 public:
  // Loads whatever the inbox holds now, so that the first poll is in flight beside other loads.
  __device__ LateWeight(const CombineArgs& args, int source, int token, int pick)
      : source_(source),
        inbox_(args.step.local<ulonglong2>(offset(args, source, token, pick))),
        round_(round_with(args, source)),
        words_(ptx::ld_relaxed_sys(inbox_)) {}

  // NaN if it never comes, so that a source that is only late gets no wrong sum.
  __device__ __forceinline__ float await(const Step& step) {
    if (round_ == 0) return 0.0f;
    const bool arrived = step.watchdog.wait({source_, kCombine, round_}, [&] {
      if (is_of_round(words_.x) && is_of_round(words_.y)) return true;
      words_ = ptx::ld_relaxed_sys(inbox_);
      return false;
    });
    const uint32_t bits = (words_.x & 0xffff) | words_.y << 16;
    return arrived ? __uint_as_float(bits) : CUDART_NAN_F;
  }

  // A warp sends a token's weights to each of its targets: lane k has pick k.
  __device__ __forceinline__ static void send_all(const CombineArgs& args, Share share) {
    const Step& step = args.step;
    for (int token = share.first; token < step.tokens; token += share.stride) {
      const int pick = min(lane(), step.top_k() - 1), target = target_of(step, token);
      const uint32_t bits = __float_as_uint(args.weights[int64_t{token} * step.top_k() + pick]);
      if (__any_sync(kWholeWarp, failed_earlier(step))) return;
      const int count = count_targets(target);
      const uint64_t target_round = lane() < count ? round_with(args, target) : 0;
      for (int index = 0; index < count; ++index) {
        const int peer = __shfl_sync(kWholeWarp, target, index);
        const uint64_t tag = __shfl_sync(kWholeWarp, target_round, index) << 16;
        auto* inbox = step.peers.at<ulonglong2>(peer, offset(args, step.rank, token, pick));
        if (lane() == pick) ptx::st_relaxed_sys(inbox, {tag | (bits & 0xffff), tag | bits >> 16});
      }
    }
  }

 private:
  __device__ static int64_t offset(const CombineArgs& args, int source, int token, int pick) {
    const int64_t index = int64_t{token} * args.step.top_k() + pick;
    return args.weights_offset + source * args.weights_stride + index * sizeof(ulonglong2);
  }

  __device__ bool is_of_round(uint64_t word) const { return (word ^ round_ << 16) >> 16 == 0; }

  const int source_;
  const ulonglong2* inbox_;
  const uint64_t round_;
  ulonglong2 words_;
};

}  // namespace moe_a2a
