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
//
// The lanes of a warp leave every wait together. If some ran on while others waited long, the
// kernel could hang on an H200 with no wait left to time out.
#pragma once

#include <mnnvl/multimem.cuh>

#include "arguments.cuh"
#include "streaming.cuh"

namespace allreduce {

enum Phase { kHandshake, kContribution, kSum };

constexpr int kNobody = -1;
constexpr uint32_t kEmptyWord = 0x80000000u;
constexpr uint32_t kNanWord = 0x7fffffffu;  // In every dtype.

__device__ __forceinline__ uint4 splat(uint32_t word) { return {word, word, word, word}; }

// As a signed integer, the empty word is the smallest.
__device__ __forceinline__ int smallest_word(uint4 vector) {
  const int4 words = formats::bit_cast<int4>(vector);
  return min(min(words.x, words.y), min(words.z, words.w));
}

__device__ __forceinline__ bool has_arrived(uint4 vector) {
  return smallest_word(vector) != static_cast<int>(kEmptyWord);
}

// column / slice. The estimate is at most one short.
__device__ __forceinline__ uint32_t slice_of(const Plan& plan, uint32_t column) {
  const uint32_t estimate = __umulhi(column, plan.inverse_slice);
  return estimate + (column - estimate * plan.slice >= plan.slice);
}

// The rounded sums of two vectors of T.
template <class T>
__device__ __forceinline__ uint4 add_vectors(uint4 left, uint4 right) {
  const auto add = [](uint32_t word, uint32_t other) {
    if constexpr (std::is_same_v<T, float>) return ptx::add_f32(word, other);
    return std::is_same_v<T, __half> ? ptx::add_f16x2(word, other) : ptx::add_bf16x2(word, other);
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

// One thread's view of the round. A slot is a byte offset into a rank's memory.
class Round {
 public:
  __device__ __forceinline__ explicit Round(const Args& args)
      : workspace_(args.workspace),
        plan_(args.plan),
        state_(formats::bit_cast<RoundState>(ptx::ld_relaxed_sys(states() + blockIdx.x))),
        failed_(ptx::ld_relaxed_gpu(workspace_.watchdog.tripped)) {}

  // The slot of a row's first vector.
  __device__ __forceinline__ int64_t row_slot(uint32_t row) const {
    return workspace_.buffers + row * plan_.pitch + (parity() ? workspace_.buffer_bytes : 0);
  }

  // One warp of each block calls this, once all the block's threads have read the state. Block 0
  // stands in for the blocks not launched.
  __device__ __forceinline__ void announce() const {
    const uint32_t words = plan_.blocks_per_row > 0 ? plan_.rows * plan_.tables * kTableWords : 0;
    const uint4 next = formats::bit_cast<uint4>(RoundState{state_.number + 1, words});
    if (lane() == 0) states()[blockIdx.x] = next;
    if (failed_) return;
    if (blockIdx.x == 0) {
#pragma unroll 1
      for (int block = gridDim.x + lane(); block < workspace_.max_blocks; block += kWarpSize) {
        states()[block] = next;
      }
    }
    // Tables have many readers, so it falls to the next round to empty them.
    uint4* used = reinterpret_cast<uint4*>(tables(parity() ^ 1));
#pragma unroll 1
    for (uint32_t i = blockIdx.x * kWarpSize + lane(); i < state_.used_table_words / 4;
         i += gridDim.x * kWarpSize) {
      used[i] = splat(kEmptyWord);
    }
  }

  // One warp of the grid calls this and then await_headers, and waits for nothing before them.
  __device__ __forceinline__ void send_headers() const {
#pragma unroll 1
    for (int peer = lane(); peer < workspace_.ranks && !failed_; peer += kWarpSize) {
      ptx::st_relaxed_sys(headers(peer) + workspace_.rank, state_.number << 32 | plan_.signature);
    }
  }

  __device__ __forceinline__ void await_headers() {
#pragma unroll 1
    for (int peer = lane(); peer < workspace_.ranks; peer += kWarpSize) {
      uint64_t header;
      const auto is_new = [&] {
        header = ptx::ld_relaxed_sys(headers(workspace_.rank) + peer);
        return header != 0 && header >> 32 == static_cast<uint32_t>(state_.number);
      };
      failed_ =
          failed_ || !workspace_.watchdog.timed_wait({peer, kHandshake, state_.number}, is_new);
      if (!failed_ && static_cast<uint32_t>(header) != plan_.signature) {
        workspace_.watchdog.trip(Fault::kMismatch, {peer, kHandshake, state_.number});
        failed_ = true;
      }
    }
    __syncwarp();
  }

  // False if this thread has given up, now or earlier.
  template <class Ready>
  __device__ __forceinline__ bool await(int peer, Phase phase, Ready ready) {
    Watchdog watchdog = workspace_.watchdog;
    // A sum is late whenever any contribution is. Let the wait that knows whose it is report.
    if (phase == kSum) watchdog.timeout_ns += watchdog.timeout_ns / 4;
    if (!failed_ && !watchdog.wait({peer, phase, state_.number}, ready)) failed_ = true;
    return !failed_;
  }

  __device__ __forceinline__ void send(int peer, int64_t slot, uint4 vector) const {
    if (!failed_) ptx::st_relaxed_sys(peers().at<uint4>(peer, slot), vector);
  }

  // To every rank but `skipped`, this one included. A multicast store skips none.
  __device__ __forceinline__ void broadcast(int64_t slot, uint4 vector,
                                            int skipped = kNobody) const {
    if (failed_) return;
    if (workspace_.multicast) return multicast().st_relaxed_sys(slot, vector);
    char* address = workspace_.base + slot;
    int first = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kUnrolled;
           ++i, address = ptx::computed_once(address + workspace_.stride)) {
        if (takes_part(first, i, skipped)) {
          ptx::st_relaxed_sys(reinterpret_cast<uint4*>(address), vector);
        }
      }
    } while ((first += kUnrolled) < workspace_.ranks);
  }

  // The vector that peer() sent, or NaN. Empties its slot.
  template <class Team, class Peer>
  __device__ __forceinline__ uint4 take(Peer peer, Phase phase, int64_t slot) {
    uint4* address = ptx::computed_once(own(slot));
    const uint32_t lanes = __activemask();
    uint4 vector;
#pragma unroll 1
    for (int polls = 1;; ++polls) {
      vector = ptx::ld_relaxed_sys(address);
      const uint32_t waiting = __ballot_sync(lanes, !has_arrived(vector) && !failed_);
      if (waiting == 0) break;
      if (polls >= Team::kEagerPolls) doze(lanes, waiting, peer(), phase, address);
    }
    if (failed_) return splat(kNanWord);
    empty<Team>(address);
    return vector;
  }

  // An inbox holds a vector from each rank for each column. Ranks alternate line by line, so that
  // one address serves for all the loads of a sum.
  __device__ __forceinline__ uint32_t inbox_offset(uint32_t column, uint32_t sender) const {
    return ((column / kLine * workspace_.ranks + sender) * kLine + column % kLine) * kVectorBytes;
  }

  // The FP32 sum in rank order of a column of an inbox, or NaN. It is never -0.0. Rank `skipped`
  // has sent nothing, and `in_its_place` is added for it.
  template <class T, class Team>
  __device__ __forceinline__ uint4 sum_inbox(int64_t first_slot, int skipped = kNobody,
                                             uint4 in_its_place = {}) {
    constexpr int kBatch = Team::kBatch;
    float sums[formats::kVectorValues<T>] = {};
    int first = 0;
#pragma unroll 1
    do {
      uint4 vectors[kBatch];
      receive_batch<Team>(first, skipped, ptx::computed_once(own(first_slot) + first * kLine),
                          vectors);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i == 4 && first + i >= workspace_.ranks) break;
        float values[formats::kVectorValues<T>];
        formats::unpack<T>(is_skipped(first, i, skipped) ? in_its_place : vectors[i], values);
#pragma unroll
        for (int j = 0; j < formats::kVectorValues<T>; ++j) sums[j] += values[j];
      }
    } while ((first += kBatch) < workspace_.ranks);
    return failed_ ? splat(kNanWord) : formats::pack<T>(sums);
  }

  template <class T>
  __device__ __forceinline__ uint4 sum_in_switch(int64_t slot) const {
    return without_negative_zero<T>(multicast().ld_sum_relaxed_sys<T>(slot));
  }

  // After a failure the buffers stay as they are: a late peer may yet read them through the switch.
  template <class Team>
  __device__ __forceinline__ void clear(int64_t slot) const {
    if (!failed_) empty<Team>(own(slot));
  }

  template <class Team>
  __device__ __forceinline__ void clear_inbox(int64_t first_slot, int skipped = kNobody) const {
    if (failed_) return;
    uint4* slots = ptx::computed_once(own(first_slot));
    int first = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kUnrolled; ++i, slots += kLine) {
        if (takes_part(first, i, skipped)) empty<Team>(slots);
      }
    } while ((first += kUnrolled) < workspace_.ranks);
  }

  // Empty words through which this rank's blocks pass sums to each other.
  __device__ __forceinline__ uint32_t* tables() const { return tables(parity()); }
  __device__ __forceinline__ uint64_t number() const { return state_.number; }
  __device__ __forceinline__ bool failed() const { return failed_; }
  __device__ __forceinline__ Peers peers() const { return {workspace_.base, workspace_.stride}; }

 private:
  static constexpr int kLine = 8;  // Vectors in a cache line.
  static constexpr int kUnrolled = 8;
  static constexpr uint32_t kPollsPerAliasFence = 1024;

  // Of rank first + i, where i is a constant.
  __device__ __forceinline__ static bool is_skipped(int first, int i, int skipped) {
    return skipped != kNobody && i == skipped - first;
  }
  __device__ __forceinline__ bool takes_part(int first, int i, int skipped) const {
    return i < workspace_.ranks - first && !is_skipped(first, i, skipped);
  }

  template <class Team>
  __device__ __forceinline__ void empty(uint4* slot) const {
    if (streams<Team>(plan_)) return ptx::st_relaxed_sys_evict_first(slot, splat(kEmptyWord));
    ptx::st_relaxed_sys(slot, splat(kEmptyWord));
  }

  // `lanes` call together, and one of the `waiting` waits for its slot; then all should look again.
  // A long wait then polls one slot instead of all.
  __device__ __forceinline__ void doze(uint32_t lanes, uint32_t waiting, int peer, Phase phase,
                                       const uint4* slot) {
    if (waiting >> lane() == 1) {
      uint32_t polls = 0;
      await(peer, phase, [&] {
        // A multicast store reaches a slot by another address. Without a proxy fence a poll could
        // keep finding the slot empty, but never wrong.
        if (++polls % kPollsPerAliasFence == 0 && workspace_.multicast) fence_proxy_alias();
        return has_arrived(ptx::ld_relaxed_sys(slot));
      });
    }
    failed_ = __any_sync(lanes, failed_);
  }

  // Zeros stand for ranks that take no part.
  template <class Team>
  __device__ __forceinline__ void receive_batch(int first, int skipped, const uint4* slots,
                                                uint4 (&vectors)[Team::kBatch]) {
    const uint32_t lanes = __activemask();
#pragma unroll 1
    for (int polls = 1;; ++polls) {
#pragma unroll
      for (int i = 0; i < Team::kBatch; ++i) {
        vectors[i] =
            takes_part(first, i, skipped) ? ptx::ld_relaxed_sys(slots + i * kLine) : uint4{};
      }
      int smallest = 0;
#pragma unroll
      for (const uint4& vector : vectors) smallest = min(smallest, smallest_word(vector));
      const uint32_t waiting =
          __ballot_sync(lanes, smallest == static_cast<int>(kEmptyWord) && !failed_);
      if (waiting == 0) return;
      if (polls < Team::kEagerPolls) continue;
      int late = 0;
#pragma unroll
      for (int i = 1; i < Team::kBatch; ++i) late = has_arrived(vectors[i]) ? late : i;
      doze(lanes, waiting, first + late, kContribution, slots + late * kLine);
    }
  }

  __device__ __forceinline__ uint32_t parity() const { return state_.number % 2; }
  __device__ __forceinline__ Multicast multicast() const {
    return {workspace_.multicast, peers(), workspace_.ranks};
  }
  __device__ __forceinline__ uint4* own(int64_t slot) const {
    return reinterpret_cast<uint4*>(workspace_.own + slot);
  }
  __device__ __forceinline__ uint4* states() const { return own(workspace_.states); }
  __device__ __forceinline__ uint64_t* headers(int rank) const {
    return peers().at<uint64_t>(rank, workspace_.headers) + parity() * workspace_.ranks;
  }
  __device__ __forceinline__ uint32_t* tables(uint32_t parity) const {
    return reinterpret_cast<uint32_t*>(
        own(workspace_.tables + (parity ? workspace_.table_bytes : 0)));
  }

  const WorkspaceView& workspace_;
  const Plan& plan_;
  const RoundState state_;
  uint32_t failed_;
};

}  // namespace allreduce
