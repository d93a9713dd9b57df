// Dispatch and combine, sentinel protocol. One link crossing each: the data announces itself.
//
// An inbox rests filled with the sentinel word. A sender stores words that are never the sentinel;
// the receiver polls until it sees no sentinel in any word, uses the data and restores the inbox.
// The handshake's flag, sent beside the data, tells the peers that the other phase's inbox is
// restored, so one inbox a phase suffices.
//
// Dispatch is lossless: in a line of 32 vectors, the first says which words of the others were the
// sentinel. It copies rows out of the inbox, so they lie where the other protocols put them.
// Combine carries floats, where the sentinel is a NaN and is sent as another NaN.
#include "payloads.cuh"
#include "registry.cuh"
#include "routing.cuh"
#include "sums.cuh"

namespace moe_a2a {
namespace {

constexpr uint32_t kSentinelWord = 0xffffffffu;
constexpr uint32_t kOtherNan = 0x7fff7fffu;
constexpr int kLineVectors = kWarpSize - 1;
constexpr int kPushesInFlight = 4;
constexpr int kEagerPolls = 32;  // Of all partials at once, before waiting for them one by one.

template <class Map>
__device__ __forceinline__ uint4 map_words(uint4 vector, Map map) {
  return {map(vector.x), map(vector.y), map(vector.z), map(vector.w)};
}

__device__ __forceinline__ bool has_arrived(uint4 vector) {
  return max(max(vector.x, vector.y), max(vector.z, vector.w)) != kSentinelWord;
}

__device__ __forceinline__ void restore(uint4* slot) {
  ptx::st_relaxed_sys(slot, uint4{kSentinelWord, kSentinelWord, kSentinelWord, kSentinelWord});
}

// Lane 0 comes with zero and leaves with the bitmap, in which its own bit is therefore clear.
__device__ __forceinline__ uint32_t escape(uint32_t word) {
  const uint32_t escaped_lanes = __ballot_sync(kWholeWarp, word == kSentinelWord);
  return lane() == 0 ? escaped_lanes : word == kSentinelWord ? 0 : word;
}

__device__ __forceinline__ uint32_t unescape(uint32_t word) {
  return __shfl_sync(kWholeWarp, word, 0) >> lane() & 1 ? kSentinelWord : word;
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
  const Router router(args);
  const Share share = spread_share();
  for (int task = share.first; task < step.tokens * step.pieces.value; task += share.stride) {
    const auto [token, line] = step.pieces.divide(task);
    const int64_t row = step.row(step.rank, token);
    const int pick = router.pick(token);
    const LineSlot slot(args, row, line);
    const RecordVector part(args, slot.index);
    const uint4 data = slot.holds_data ? part.load(token) : uint4{};
    const uint4 escaped = map_words(data, escape);
    bool stays_here = false;
    router.for_each_destination(pick, [&](int rank) {
      stays_here |= rank == step.rank;
      if (rank != step.rank && slot.travels) {
        ptx::st_relaxed_sys(step.peers.at<uint4>(rank, slot.offset), escaped);
      }
    });
    if (stays_here && slot.holds_data) part.deliver(row, data);
  }
}

__device__ __forceinline__ void receive_lines(const DispatchArgs& args) {
  const Step& step = args.step;
  const Share share = spread_share(workers() - 1 - worker());
  const int tasks = (step.ranks() - 1) * step.rows.value * step.pieces.value;
  for (int task = share.first; task < tasks; task += share.stride) {
    const auto [remote_row, line] = step.pieces.divide(task);
    const Divided place = step.rows.divide(remote_row);
    const int source = place.quotient + (place.quotient >= step.rank), token = place.remainder;
    const int64_t row = step.row(source, token);
    const LineSlot slot(args, row, line);
    const RecordVector part(args, slot.index);
    const uint64_t round = round_with(args, source);
    if (__any_sync(kWholeWarp, round == 0 || failed_earlier(step))) continue;
    uint4* inbox = step.local<uint4>(slot.offset);
    uint4 escaped = {};
    step.watchdog.wait({source, kDispatch, round}, [&] {
      if (slot.travels) escaped = ptx::ld_relaxed_sys(inbox);
      const PresenceWord word = PresenceWord::poll(args, source, token / kGroupTokens, round);
      const bool stays_empty = word.is_of(round) && !(word.tokens() >> token % kGroupTokens & 1);
      return stays_empty || has_arrived(escaped);
    });
    if (!__all_sync(kWholeWarp, has_arrived(escaped))) continue;
    const uint4 data = map_words(escaped, unescape);
    if (slot.holds_data) part.deliver(row, data);
    if (slot.travels) restore(inbox);
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    sentinel_dispatch(const __grid_constant__ DispatchArgs args) {
  enter_grid(args);
  if (is_control_warp()) return shake_hands_beside_rows(args, kSentinel);
  if (args.step.sends) send_lines(args);
  if (args.step.waits) receive_lines(args);
}

// A task is a chunk of up to four pieces of another rank's row.
__device__ __forceinline__ void push_partials(const CombineArgs& args) {
  const Step& step = args.step;
  const Share share = spread_share(workers() - 1 - worker());
  const int tasks = (step.ranks() - 1) * step.rows.value * args.chunks.value;
  for (int task = share.first; task < tasks; task += share.stride) {
    const auto [remote_row, chunk] = args.chunks.divide(task);
    const Divided place = step.rows.divide(remote_row);
    const int owner = place.quotient + (place.quotient >= step.rank), token = place.remainder;
    const bool wanted = step.is_present(owner, token) & !failed_earlier(step);
    // A warp's first task decides the latency, so it loads the row before it knows that.
    if (task != share.first && !wanted) continue;
    const int start = chunk * args.chunk_bytes + lane() * kVectorBytes;
    const int end = min((chunk + 1) * args.chunk_bytes, args.row_bytes());
    const char* source = args.source + step.row(owner, token) * args.row_bytes();
    char* inbox =
        step.peers.at(owner, step.inbox_offset + step.row(step.rank, token) * args.row_bytes());
    uint4 data[kPushesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPushesInFlight; ++i) {
      const int byte = start + i * kWarpSize * kVectorBytes;
      if (byte < end)
        data[i] = ptx::ld_hinted(reinterpret_cast<const uint4*>(source + byte), step.hints[0]);
    }
#pragma unroll
    for (int i = 0; i < kPushesInFlight; ++i) {
      const int byte = start + i * kWarpSize * kVectorBytes;
      if (byte >= end || !wanted) break;
      const auto canonical = [](uint32_t word) { return word == kSentinelWord ? kOtherNan : word; };
      ptx::st_relaxed_sys(reinterpret_cast<uint4*>(inbox + byte), map_words(data[i], canonical));
    }
  }
}

// False if a partial never came.
template <class Wire>
__device__ __forceinline__ bool poll_and_sum(const CombineArgs& args, const Piece<uint4>& piece,
                                             int target, typename Wire::Values& sum) {
  const Step& step = args.step;
  const uint64_t round = round_with(args, step.rank);
  const char* rows = target == step.rank ? args.source : step.local(step.inbox_offset);
  const Partials partials(target, rows + piece.offset(args, target));
  const uint32_t all =
      __ballot_sync(kWholeWarp, lane() < partials.count() && !failed_earlier(step));
  const uint32_t remote = all & __ballot_sync(kWholeWarp, target != step.rank);
  const uint32_t lane_bytes = piece.read_lane() * kVectorBytes;
  const auto slot = [&](int index) {
    return reinterpret_cast<uint4*>(partials[index] + lane_bytes);
  };
  for (int base = 0; base < partials.count(); base += kRowsInFlight) {
    uint4 vectors[kRowsInFlight] = {};
    uint32_t missing = all >> base & ((1u << kRowsInFlight) - 1);
    for (int polls = 0; missing != 0; ++polls) {
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const uint4* address = slot(base + i);
        if (missing >> i & 1) vectors[i] = ptx::ld_relaxed_sys(address);
      }
      missing = 0;
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) missing |= !has_arrived(vectors[i]) << i;
      missing = __reduce_or_sync(kWholeWarp, missing) & remote >> base;
      if (missing == 0 || polls < kEagerPolls) continue;
      const int late = base + __ffs(missing) - 1;
      const uint4* address = slot(late);
      const Awaited awaited = {__shfl_sync(kWholeWarp, target, late), kCombine, round};
      const bool arrived =
          step.watchdog.wait(awaited, [&] { return has_arrived(ptx::ld_relaxed_sys(address)); });
      if (!__all_sync(kWholeWarp, arrived)) return false;
    }
    // A vector beyond the count is +0, which changes no sum that began at +0.
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      add<Wire>(vectors[i], sum);
      uint4* address = slot(base + i);
      if (piece.live() && remote >> (base + i) & 1) restore(address);
    }
  }
  return true;
}

template <class T>
__global__ void __maxnreg__(104) sentinel_combine(const __grid_constant__ CombineArgs args) {
  using Wire = ExactWire<T>;
  __shared__ bool agreed;
  enter_grid(args);
  const Step& step = args.step;
  if (is_control_warp()) {
    const CombineHandshake handshake(args);
    if (step.sends && is_first_block()) handshake.open(kSentinel);
    if (step.sends && is_last_block()) handshake.release(0);
    if (!step.waits) return;
    const bool headers_agree = handshake.await_headers();
    if (lane() == 0) agreed = headers_agree;
    __barrier_sync(0);
    if (headers_agree && is_last_block()) handshake.acquire(0);
    return;
  }
  const Share share = spread_share();
  int target = target_of(step, step.pieces.divide(share.first).quotient);
  if (step.sends) push_partials(args);
  if (!step.waits) return;
  for (int task = share.first;; task += share.stride) {
    const Piece<uint4> piece(args, task);
    const int upcoming = target_of(step, step.pieces.divide(task + share.stride).quotient);
    typename Wire::Values sum = {};
    const bool complete = piece.token < step.tokens && poll_and_sum<Wire>(args, piece, target, sum);
    if (task == share.first) __barrier_sync(0);  // No sum is stored before the headers are seen.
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
