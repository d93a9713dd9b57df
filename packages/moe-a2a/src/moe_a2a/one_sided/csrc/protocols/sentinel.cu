// Dispatch and combine, sentinel protocol. One link crossing each: the data announces itself.
//
// An inbox rests filled with the sentinel word. A sender stores words that are never the sentinel;
// the receiver polls until it sees no sentinel in any word, uses the data and restores the inbox.
// The handshake's header, sent beside the data, tells the peers that the other phase's inbox is
// restored, so one inbox a phase suffices. That rests on the assumption in handshake.cuh.
//
// Dispatch is lossless: in a line of 32 vectors, the first says which words of the others were the
// sentinel. It copies rows out of the inbox, so they lie where the other protocols put them.
// Combine carries floats, where the sentinel is a NaN and is sent as another NaN.
#include <mnnvl/registry.cuh>
#include "../payloads.cuh"
#include "../routing.cuh"
#include "../sums.cuh"

namespace moe_a2a {
namespace {

constexpr uint32_t kSentinelWord = 0xffffffffu;
constexpr uint32_t kOtherNan = 0x7fff7fffu;
constexpr int kLineVectors = kWarpSize - 1;
constexpr int kLinesInFlight = 2;
constexpr int kPushesInFlight = 8;
constexpr int kEagerPolls = 32;  // Of all partials at once, before waiting for them one by one.

template <class Map>
__device__ __forceinline__ uint4 map_words(uint4 vector, Map map) {
  return {map(vector.x), map(vector.y), map(vector.z), map(vector.w)};
}

__device__ __forceinline__ uint32_t largest_word(uint4 vector) {
  return max(max(vector.x, vector.y), max(vector.z, vector.w));
}

__device__ __forceinline__ bool has_arrived(uint4 vector) {
  return largest_word(vector) != kSentinelWord;
}

__device__ __forceinline__ uint4 sentinel() {
  return {kSentinelWord, kSentinelWord, kSentinelWord, kSentinelWord};
}

__device__ __forceinline__ void restore(uint4* slot) { ptx::st_relaxed_sys(slot, sentinel()); }

// Lane 0 comes with zero and leaves with the bitmap, in which its own bit is therefore clear.
__device__ __forceinline__ uint32_t escape(uint32_t word) {
  const uint32_t escaped_lanes = __ballot_sync(kWholeWarp, word == kSentinelWord);
  return lane() == 0 ? escaped_lanes : word == kSentinelWord ? 0 : word;
}

__device__ __forceinline__ uint32_t unescape(uint32_t word) {
  return __shfl_sync(kWholeWarp, word, 0) >> lane() & 1 ? kSentinelWord : word;
}

__device__ __forceinline__ uint32_t canonical(uint32_t word) {
  return word == kSentinelWord ? kOtherNan : word;
}

// A lane's place in a line of a record.
struct LineSlot {
  int index;
  bool holds_data;
  bool travels;
  int64_t offset;

  __device__ LineSlot(const DispatchArgs& args, int64_t row, int line)
      : index(line * kLineVectors + lane() - 1),
        holds_data(lane() > 0 && index < args.record_vectors),
        travels(index < args.record_vectors),
        offset(args.step.inbox_offset + row * args.record_stride +
               (line * kWarpSize + lane()) * kVectorBytes) {}
};

__device__ __forceinline__ void send_lines(const DispatchArgs& args) {
  const Step& step = args.step;
  const Share share = worker_share(step);
  for (int task = share.first; task < step.tokens * step.pieces.value; task += share.stride) {
    const auto [token, line] = step.pieces.divide(task);
    const int64_t row = step.row(step.rank, token);
    const Route route(args, token);
    const LineSlot slot(args, row, line);
    const RecordVector part(args, slot.index);
    const uint4 data = slot.holds_data ? part.load(token) : uint4{};
    const uint4 escaped = map_words(data, escape);
    bool stays_here = false;
    route.for_each_destination([&](int rank) {
      stays_here |= rank == step.rank;
      if (rank != step.rank && slot.travels) {
        ptx::st_relaxed_sys(step.peers.at<uint4>(rank, slot.offset), escaped);
      }
    });
    if (stays_here && slot.holds_data) part.deliver(row, data);
  }
}

// A line of the inbox, which its source may or may not fill.
class IncomingLine {
 public:
  __device__ IncomingLine(const DispatchArgs& args, int task)
      : args_(args),
        place_(args.step, args.step.pieces, task),
        slot_(args, args.step.row(place_.peer, place_.token), place_.part) {}

  __device__ __forceinline__ uint4 poll() const {
    return slot_.travels ? ptx::ld_relaxed_sys(inbox()) : uint4{};
  }

  // Waits until it is here, or known to stay empty. `escaped` is the result of an earlier poll.
  __device__ __forceinline__ void receive(uint4 escaped) const {
    const Step& step = args_.step;
    const int source = place_.peer, token = place_.token;
    const RecordVector part(args_, slot_.index);
    if (!__all_sync(kWholeWarp, has_arrived(escaped))) {
      const uint64_t round = round_with(args_, source);
      if (__any_sync(kWholeWarp, (round == 0) | failed_earlier(step))) return;
      step.watchdog.wait({source, kDispatch, round}, [&] {
        escaped = poll();
        const PresenceWord word = PresenceWord::poll(args_, source, token / kGroupTokens, round);
        const bool stays_empty = word.is_of(round) && !(word.tokens() >> token % kGroupTokens & 1);
        return stays_empty || has_arrived(escaped);
      });
      if (!__all_sync(kWholeWarp, has_arrived(escaped))) return;
    }
    const uint4 data = map_words(escaped, unescape);
    if (slot_.holds_data) part.deliver(step.row(source, token), data);
    if (slot_.travels) restore(inbox());
  }

 private:
  __device__ __forceinline__ uint4* inbox() const { return args_.step.local<uint4>(slot_.offset); }

  const DispatchArgs& args_;
  const RemoteTask place_;
  const LineSlot slot_;
};

// A warp's first line decides the latency, so it polls that at once. Of the others, it polls only
// those that the presence words promise.
__device__ __forceinline__ void receive_lines(const DispatchArgs& args) {
  const Step& step = args.step;
  const Share share = reversed(worker_share(step));
  const int count = (step.ranks() - 1) * step.rows.value * step.pieces.value;
  if (share.first < count) IncomingLine(args, share.first).receive(sentinel());
  const auto is_promised = [&](int task) {
    const RemoteTask place(step, step.pieces, task);
    const uint32_t tokens = await_presence(args, place.peer, place.token / kGroupTokens);
    return tokens >> place.token % kGroupTokens & 1;
  };
  sift_tasks({share[1], share.stride}, count, is_promised, [&](Share tasks, uint32_t promised) {
    load_then_use<kLinesInFlight>(
        promised, [&](int turn) { return IncomingLine(args, tasks[turn]).poll(); },
        [&](int turn, uint4 escaped) { IncomingLine(args, tasks[turn]).receive(escaped); });
  });
}

// Few enough registers that a combine can move in beside it.
__global__ void __maxnreg__(48) sentinel_dispatch(const __grid_constant__ DispatchArgs args) {
  enter_dispatch(args);
  if (is_control_warp()) return shake_hands_beside_rows(args, kSentinel);
  if (args.step.sends) send_lines(args);
  if (args.step.waits) receive_lines(args);
}

// A chunk of up to eight pieces of the row that answers another rank's token.
class Push {
 public:
  __device__ Push(const CombineArgs& args, int task) {
    const Step& step = args.step;
    const auto [owner, token, chunk] = RemoteTask(step, args.chunks, task);
    const int start = chunk * args.chunk_bytes + lane() * kVectorBytes;
    bytes_from_lane_ = min((chunk + 1) * args.chunk_bytes, args.row_bytes()) - start;
    source_ = args.source + step.row(owner, token) * args.row_bytes() + start;
    inbox_ = step.peers.at(
        owner, step.inbox_offset + step.row(step.rank, token) * args.row_bytes() + start);
    presence_ = step.present(owner, token / kGroupTokens);
    presence_bit_ = 1u << token % kGroupTokens;
  }

  // It loads the row before it knows whether a token came for it.
  __device__ __forceinline__ void run(const Step& step) const {
    const uint32_t presence = *presence_, tripped = *step.watchdog.tripped;
    uint4 data[kPushesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPushesInFlight; ++i) {
      if (i * kPieceBytes >= bytes_from_lane_) break;
      data[i] = *reinterpret_cast<const uint4*>(source_ + i * kPieceBytes);
    }
    if (!(presence & presence_bit_) || tripped != 0) return;
#pragma unroll
    for (int i = 0; i < kPushesInFlight; ++i) {
      if (i * kPieceBytes >= bytes_from_lane_) break;
      ptx::st_relaxed_sys(reinterpret_cast<uint4*>(inbox_ + i * kPieceBytes),
                          map_words(data[i], canonical));
    }
  }

 private:
  static constexpr int kPieceBytes = kWarpSize * kVectorBytes;

  const char* source_;
  char* inbox_;
  const uint16_t* presence_;
  uint32_t presence_bit_;
  int bytes_from_lane_;
};

// The slow way to wait: for one partial after another, so that a timeout can name its rank.
__device__ __forceinline__ bool await_each(const CombineArgs& args, const Partials& partials,
                                           uint32_t awaited, int target, uint32_t lane_bytes) {
  const uint64_t round = round_with(args, args.step.rank);
  for (; awaited != 0; awaited &= awaited - 1) {
    const int index = __ffs(awaited) - 1, peer = __shfl_sync(kWholeWarp, target, index);
    const auto* slot = reinterpret_cast<const uint4*>(partials[index] + lane_bytes);
    const bool arrived = args.step.watchdog.wait(
        {peer, kCombine, round}, [&] { return has_arrived(ptx::ld_relaxed_sys(slot)); });
    if (!__all_sync(kWholeWarp, arrived)) return false;
  }
  return true;
}

// False if a partial never came. A vector beyond the count is +0, which changes no sum.
template <class Wire>
__device__ __forceinline__ bool poll_and_sum(const CombineArgs& args, const Piece<uint4>& piece,
                                             int target, typename Wire::Values& sum) {
  const Step& step = args.step;
  const char* rows = target == step.rank ? args.source : step.local(step.inbox_offset);
  const Partials partials(target, rows + piece.offset(args, target));
  const uint32_t lane_bytes = piece.read_lane() * kVectorBytes;
  const auto slot = [&](int index) {
    return reinterpret_cast<uint4*>(partials[index] + lane_bytes);
  };
  const uint32_t remote =
      __ballot_sync(kWholeWarp, lane() < partials.count() && target != step.rank);
  for (int base = 0; base < partials.count(); base += kRowsInFlight) {
    const int count = partials.count() - base;
    const uint32_t polled = remote >> base;
    uint4 vectors[kRowsInFlight];
    for (int polls = 0;; ++polls) {
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const uint4* address = slot(base + i);
        vectors[i] = i < count ? ptx::ld_relaxed_sys(address) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (polled >> i & 1) largest = max(largest, largest_word(vectors[i]));
      }
      if (__all_sync(kWholeWarp, largest != kSentinelWord)) break;
      if (polls < kEagerPolls) continue;
      if (!await_each(args, partials, polled << base, target, lane_bytes)) return false;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      uint4* address = slot(base + i);
      if (piece.live() && (polled >> i & 1)) restore(address);
      add<Wire>(vectors[i], sum);
    }
  }
  return true;
}

template <class T>
__global__ void __maxnreg__(80) sentinel_combine(const __grid_constant__ CombineArgs args) {
  using Wire = ExactWire<T>;
  __shared__ bool agreed;
  const Step& step = args.step;
  const Share pushes = reversed(worker_share(step));
  const Push first_push(args, pushes.first);
  enter_grid(args);
  if (is_control_warp()) {
    const uint32_t returns = first_returns(step);
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) handshake.open(kSentinel);
    count_returns(args, returns);
    if (!step.waits) return;
    const bool headers_agree = handshake.await_headers().agreed;
    if (lane() == 0) agreed = headers_agree;
    return sync_workers(step);
  }
  const Share share = worker_share(step);
  int target = target_of(step, step.pieces.divide(share.first).quotient);
  const int push_count = step.sends ? (step.ranks() - 1) * step.rows.value * args.chunks.value : 0;
  if (pushes.first < push_count) first_push.run(step);  // It decides the latency.
  __syncwarp();
  for_each_answer(args, {pushes[1], pushes.stride}, push_count,
                  [&](int task) { Push(args, task).run(step); });
  if (!step.waits) return;
  for (int task = share.first;; task += share.stride) {
    const Piece<uint4> piece(args, task);
    const int upcoming = target_of(step, step.pieces.divide(task + share.stride).quotient);
    typename Wire::Values sum = {};
    const bool wanted = piece.token < step.tokens && (task == share.first || agreed);
    const bool complete = wanted && poll_and_sum<Wire>(args, piece, target, sum);
    if (task == share.first) sync_workers(step);  // No sum is stored before the headers are seen.
    if (piece.token >= step.tokens) return;
    store_sum<Wire>(args, piece, sum, !(complete && agreed));
    target = upcoming;
  }
}

const Registered registered[] = {
    {"sentinel_dispatch", sentinel_dispatch},
    {"sentinel_combine_bfloat16", sentinel_combine<__nv_bfloat16>},
    {"sentinel_combine_float16", sentinel_combine<__half>},
    {"sentinel_combine_float32", sentinel_combine<float>},
};

}  // namespace
}  // namespace moe_a2a
