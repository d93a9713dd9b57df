// What every round does, whatever its transport.
//
// Data announces itself. An empty slot holds 0x80000000 in each word, and senders turn -0.0 into
// +0.0, so no word of data looks empty. A receiver polls its own memory until all four words of a
// vector have changed, and needs no fence because it reads nothing else on the strength of them.
//
// Each rank also sends every peer a header with the round's number and shape, and awaits theirs.
// That finds ranks that disagree, and makes even an empty round a meeting of all ranks.
//
// Why reuse is safe: rounds take two buffers in turn, and a receiver empties each slot as soon as
// it has read it, while the line is still in L2. A peer next writes a slot of round n in round
// n + 2, after its kernel n + 1 has ended. That kernel took our header n + 1, which we sent after
// our kernel n had ended.
#pragma once

#include <mnnvl/multimem.cuh>

#include "arguments.cuh"

namespace allreduce {

enum Phase { kHandshake, kContribution, kSum };

constexpr uint32_t kEmptyWord = 0x80000000u;
constexpr uint32_t kNanWord = 0x7fffffffu;  // In every dtype.

__device__ __forceinline__ uint4 splat(uint32_t word) { return {word, word, word, word}; }

// As a signed integer, the empty word is the smallest.
__device__ __forceinline__ bool has_arrived(uint4 vector) {
  const int4 words = formats::bit_cast<int4>(vector);
  return min(min(words.x, words.y), min(words.z, words.w)) != static_cast<int>(kEmptyWord);
}

// The rounded sums of two vectors of T.
template <class T>
__device__ __forceinline__ uint4 add_vectors(uint4 left, uint4 right) {
  const auto add = [](uint32_t word, uint32_t other) {
    if constexpr (std::is_same_v<T, float>) {
      asm("add.rn.f32 %0, %0, %1;" : "+r"(word) : "r"(other));
    } else if constexpr (std::is_same_v<T, __half>) {
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(other));
    } else {
      asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(other));
    }
    return word;
  };
  return {add(left.x, right.x), add(left.y, right.y), add(left.z, right.z), add(left.w, right.w)};
}

// Adding +0.0 changes -0.0 and no other number.
template <class T>
__device__ __forceinline__ uint4 without_negative_zero(uint4 vector) {
  return add_vectors<T>(vector, splat(0));
}

// Each block has a copy, so that none has to wait until the others have read it.
struct RoundState {
  uint64_t number;
  uint32_t used_table_words;  // By the previous round.
  uint32_t unused;
};

// One thread's view of the round. Slots count vectors from the start of the round's buffer.
class Round {
 public:
  __device__ __forceinline__ explicit Round(const Args& args)
      : channel_(args.channel),
        plan_(args.plan),
        state_(formats::bit_cast<RoundState>(ptx::ld_relaxed_sys(states() + blockIdx.x))),
        failed_(channel_.watchdog.has_tripped()) {}

  // Every thread of the block calls this, before anything else.
  __device__ __forceinline__ void begin() {
    failed_ = __syncthreads_or(failed_);  // Also: all have read the state, so it may advance.
    buffer_ = peers().at<uint4>(channel_.rank, channel_.buffers + parity() * channel_.buffer_bytes);
  }

  // The first warp of each block calls this once. Block 0 stands in for blocks not launched.
  __device__ __forceinline__ void announce() const {
    const uint32_t words = plan_.blocks_per_row > 1 ? plan_.rows * plan_.tables * kWarpSize : 0;
    const uint4 next = formats::bit_cast<uint4>(RoundState{state_.number + 1, words});
    if (threadIdx.x == 0) states()[blockIdx.x] = next;
    if (failed_) return;
    if (blockIdx.x == 0) {
      const uint64_t header = state_.number << 32 | plan_.signature;
#pragma unroll 1
      for (int peer = threadIdx.x; peer < channel_.ranks; peer += kWarpSize) {
        ptx::st_relaxed_sys(headers(peer) + channel_.rank, header);
      }
#pragma unroll 1
      for (int block = gridDim.x + threadIdx.x; block < channel_.max_blocks; block += kWarpSize) {
        states()[block] = next;
      }
    }
    // Tables have many readers, so it falls to the next round to empty them.
    uint4* used = reinterpret_cast<uint4*>(tables(parity() ^ 1));
#pragma unroll 1
    for (uint32_t i = blockIdx.x * kWarpSize + threadIdx.x; i < state_.used_table_words / 4;
         i += gridDim.x * kWarpSize) {
      used[i] = splat(kEmptyWord);
    }
  }

  // One warp of the grid calls this, before it waits for any data.
  __device__ __forceinline__ void await_headers() {
#pragma unroll 1
    for (int peer = threadIdx.x % kWarpSize; peer < channel_.ranks; peer += kWarpSize) {
      uint64_t header;
      const bool arrived = await(peer, kHandshake, [&] {
        header = ptx::ld_relaxed_sys(headers(channel_.rank) + peer);
        return header != 0 && header >> 32 == static_cast<uint32_t>(state_.number);
      });
      if (arrived && static_cast<uint32_t>(header) != plan_.signature) {
        channel_.watchdog.trip(Fault::kMismatch, {peer, kHandshake, state_.number});
        failed_ = true;
      }
    }
  }

  // False if this thread has given up, now or earlier.
  template <class Ready>
  __device__ __forceinline__ bool await(int peer, Phase phase, Ready ready) {
    Watchdog watchdog = channel_.watchdog;
    // A sum is late whenever any contribution is. Let the wait that knows whose it is report.
    if (phase == kSum) watchdog.timeout_ns += watchdog.timeout_ns / 4;
    failed_ = failed_ || !watchdog.wait({peer, phase, state_.number}, ready);
    return !failed_;
  }

  __device__ __forceinline__ void send(int peer, int64_t slot, uint4 vector) const {
    char* address =
        reinterpret_cast<char*>(buffer_ + slot) + (peer - channel_.rank) * channel_.stride;
    if (!failed_) ptx::st_relaxed_sys(reinterpret_cast<uint4*>(address), vector);
  }

  // To every rank, this one included.
  __device__ __forceinline__ void broadcast(int64_t slot, uint4 vector) const {
    if (failed_) return;
    if (channel_.multicast) return multicast().st_relaxed_sys(offset(slot), vector);
    // Each rank starts at its successor, so that they do not all share one link.
    char* const own = reinterpret_cast<char*>(buffer_ + slot);
    char* address = own;
#pragma unroll 1
    for (int left = channel_.ranks - 1 - channel_.rank; left > 0; --left) {
      ptx::st_relaxed_sys(reinterpret_cast<uint4*>(address += channel_.stride), vector);
    }
    address = own - channel_.rank * channel_.stride;
#pragma unroll 1
    for (int left = channel_.rank + 1; left > 0; --left, address += channel_.stride) {
      ptx::st_relaxed_sys(reinterpret_cast<uint4*>(address), vector);
    }
  }

  // The vector that `peer` sent, or NaN. Empties its slot.
  __device__ __forceinline__ uint4 take(int peer, Phase phase, int64_t slot) {
    uint4 vector = ptx::ld_relaxed_sys(buffer_ + slot);
    if (!has_arrived(vector)) vector = await_vector(peer, phase, buffer_ + slot);
    clear(slot);
    return failed_ ? splat(kNanWord) : vector;
  }

  // An inbox holds a vector from each rank for each column. Ranks alternate line by line, so that
  // one address serves for all the loads of a sum.
  __device__ __forceinline__ int inbox_slot(uint32_t column, int sender) const {
    return (column / kLine * channel_.ranks + sender) * kLine + column % kLine;
  }

  // The FP32 sum in rank order of a column of an inbox, or NaN. It is never -0.0.
  template <class T>
  __device__ __forceinline__ uint4 sum_inbox(int64_t first_slot) {
    float sums[formats::kVectorValues<T>] = {};
#pragma unroll 1
    for (int first = 0; first < channel_.ranks; first += kBatch) {
      uint4 vectors[kBatch];
      receive_batch(first, buffer_ + first_slot + first * kLine, vectors);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i % 2 == 0 && first + i >= channel_.ranks) break;
        float values[formats::kVectorValues<T>];
        formats::unpack<T>(vectors[i], values);
#pragma unroll
        for (int j = 0; j < formats::kVectorValues<T>; ++j) sums[j] += values[j];
      }
    }
    return failed_ ? splat(kNanWord) : formats::pack<T>(sums);
  }

  template <class T>
  __device__ __forceinline__ uint4 sum_in_switch(int64_t slot) const {
    return without_negative_zero<T>(multicast().ld_sum_relaxed_sys<T>(offset(slot)));
  }

  // After a failure the buffers stay as they are: a late peer may yet read them through the switch.
  __device__ __forceinline__ void clear(int64_t slot) const {
    if (!failed_) ptx::st_relaxed_sys(buffer_ + slot, splat(kEmptyWord));
  }

  __device__ __forceinline__ void clear_inbox(int64_t first_slot) const {
#pragma unroll 1
    for (int first = 0; first < channel_.ranks; first += kBatch, first_slot += kBatch * kLine) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < channel_.ranks) clear(first_slot + i * kLine);
      }
    }
  }

  // Empty words through which this rank's blocks pass sums to each other.
  __device__ __forceinline__ uint32_t* tables() const { return tables(parity()); }
  __device__ __forceinline__ uint64_t number() const { return state_.number; }
  __device__ __forceinline__ bool failed() const { return failed_; }
  __device__ __forceinline__ Peers peers() const { return {channel_.base, channel_.stride}; }

 private:
  static constexpr int kLine = 8;          // Vectors in a cache line.
  static constexpr int kBatch = AR_BATCH;  // Loads in flight.
  static constexpr uint32_t kPollsPerAliasFence = 1024;

  // A multicast store reaches a slot by another address. Without a proxy fence a poll could keep
  // finding the slot empty, but never wrong.
  __device__ __forceinline__ uint4 await_vector(int peer, Phase phase, const uint4* slot) {
    uint4 vector;
    uint32_t polls = 0;
    await(peer, phase, [&] {
      if (++polls % kPollsPerAliasFence == 0 && channel_.multicast) fence_proxy_alias();
      return has_arrived(vector = ptx::ld_relaxed_sys(slot));
    });
    return vector;
  }

  // Zeros stand for ranks past the last. A long wait watches one slot, to leave L2 to others.
  __device__ __forceinline__ void receive_batch(int first_peer, const uint4* slots,
                                                uint4 (&vectors)[kBatch]) {
    const int count = channel_.ranks - first_peer;
#pragma unroll 1
    for (int sweeps = 1;; ++sweeps) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        vectors[i] = i < count ? ptx::ld_relaxed_sys(slots + i * kLine) : uint4{};
      }
      int late = -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) late = has_arrived(vectors[i]) ? late : i;
      if (late < 0 || failed_) return;
      if (sweeps >= plan_.eager)
        await_vector(first_peer + late, kContribution, slots + late * kLine);
    }
  }

  __device__ __forceinline__ uint32_t parity() const { return state_.number % 2; }
  __device__ __forceinline__ Multicast multicast() const {
    return {channel_.multicast, peers(), channel_.ranks};
  }
  __device__ __forceinline__ int64_t offset(int64_t slot) const {
    return reinterpret_cast<char*>(buffer_ + slot) - peers().at(channel_.rank, 0);
  }
  __device__ __forceinline__ uint4* states() const {
    return peers().at<uint4>(channel_.rank, channel_.states);
  }
  __device__ __forceinline__ uint64_t* headers(int rank) const {
    return peers().at<uint64_t>(rank, channel_.headers) + parity() * channel_.ranks;
  }
  __device__ __forceinline__ uint32_t* tables(uint32_t parity) const {
    return peers().at<uint32_t>(channel_.rank, channel_.tables + parity * channel_.table_bytes);
  }

  const Channel& channel_;
  const Plan& plan_;
  const RoundState state_;
  bool failed_;
  uint4* buffer_;
};

}  // namespace allreduce
