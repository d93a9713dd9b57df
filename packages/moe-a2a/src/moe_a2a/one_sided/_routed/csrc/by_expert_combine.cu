// Combine of the rows that a dispatch by expert has placed. turns.cuh says why its buffers are
// safe.
//
//   1. A rank pushes each pick's row to the token's owner, into row t·K + k of its inbox. That
//      needs nothing of any peer, and when it ends the source is free.
//   2. The owner weighs and sums the rows, under the ids and weights that the combine was given.
//      If this half is a later launch, the first has kept them in the step's bank.
//
// A long step that runs both halves at once `presums`: it first sends its weights, and two ranks
// that both do so add up a token's picks before they cross the link. To give the same bits, the
// owner always sums in that way: each rank's picks in FP32, rounded, and then the ranks in order.
#include <mnnvl/registry.cuh>
#include "../../csrc/sums.cuh"
#include "turns.cuh"

namespace moe_a2a {
namespace {

using Args = ByExpertCombineArgs;
using CombineTurn = Turn<kCombine>;

constexpr int kPieceBytes = kWarpSize * kVectorBytes;
constexpr int kPiecesInFlight = 4;
constexpr int kSumsInFlight = 6;  // They need no second accumulator.

// A pick as the combine names it: which pick of the dispatch it is (-1: none), and its weight.
struct alignas(8) Choice {
  int32_t pick;
  float weight;
};

// A pick as the caller gave it. An invalid id is -1.
struct alignas(8) Given {
  int32_t id;
  float weight;
};
static_assert(sizeof(Given) == sizeof(Choice));

__device__ __forceinline__ int64_t choice_offset(const Args& args, int source, int token, int k) {
  const int64_t index = args.step.row(source, token) * args.step.top_k() + k;
  return args.weights_offset + index * sizeof(Choice);
}

__device__ __forceinline__ Given load_given(const Args& args, int pick) {
  return {Ids{args.ids, args.has_wide_ids}.among(pick, 0, args.experts), args.weights[pick]};
}

// No peer writes where this rank's own choices would lie, and a step in two launches sends none.
__device__ __forceinline__ Given* kept_picks(const Args& args, const CombineTurn& turn) {
  return args.step.local<Given>(turn.bank_offset() + choice_offset(args, args.step.rank, 0, 0));
}

__device__ __forceinline__ void keep_picks(const Args& args, const CombineTurn& turn) {
  const Share share = reversed(worker_share(args.step));
  const int picks = args.step.tokens * args.step.top_k();
#pragma unroll 1
  for (int pick = share.first * kWarpSize + lane(); pick < picks;
       pick += share.stride * kWarpSize) {
    kept_picks(args, turn)[pick] = load_given(args, pick);
  }
}

// An own token. Lane k holds pick k of the dispatch and of the combine. Constructing it only starts
// the loads.
class Token {
 public:
  __device__ Token(const Args& args, const CombineTurn& turn, int token) : index(token) {
    const Step& step = args.step;
    if (token >= step.tokens || lane() >= step.top_k()) return;
    const int pick = token * step.top_k() + lane();
    const Given given = step.sends ? load_given(args, pick) : kept_picks(args, turn)[pick];
    id_ = given.id, weight_ = given.weight;
    sent_ = args.schedule.kept.picks()[pick];
  }

  // The rank that the dispatch's pick went to, if that still takes part; else -1.
  __device__ __forceinline__ int rank(const Args& args, const CombineTurn& turn) const {
    const bool was_sent = static_cast<uint32_t>(sent_.y) < args.step.ranks();
    return was_sent && turn.takes_part(sent_.y) ? sent_.y : -1;
  }

  __device__ __forceinline__ Choice choice(const Args& args) const {
    int pick = id_ >= 0 && id_ == sent_.x ? lane() : -1;
    if (__any_sync(kWholeWarp, id_ >= 0 && pick < 0)) {
      for (int other = 0; other < args.step.top_k(); ++other) {
        const int id = __shfl_sync(kWholeWarp, sent_.x, other);
        if (id_ >= 0 && pick < 0 && id == id_) pick = other;
      }
    }
    return {pick, weight_};
  }

  // Whether the combine names an expert to which the token was never dispatched.
  __device__ __forceinline__ bool lacks_a_row(Choice choice) const {
    return __any_sync(kWholeWarp, id_ >= 0 && choice.pick < 0);
  }

  int index;

 private:
  int id_ = -1;
  float weight_ = 0.0f;
  int2 sent_ = {-1, -1};
};

__device__ __forceinline__ int64_t inbox_offset(const Args& args, int token, int pick) {
  return args.step.inbox_offset + int64_t{token * args.step.top_k() + pick} * args.row_bytes;
}

__device__ __forceinline__ void send_choices(const Args& args, const CombineTurn& turn) {
  const Step& step = args.step;
  const Share share = worker_share(step);
  for (int index = share.first; index < step.tokens; index += share.stride) {
    const Token token(args, turn, index);
    const Choice choice = token.choice(args);
    const int rank = token.rank(args, turn);
    const int64_t offset = turn.bank_offset() + choice_offset(args, step.rank, index, lane());
    for (uint32_t left = __ballot_sync(kWholeWarp, rank >= 0); left != 0;) {
      const int peer = __shfl_sync(kWholeWarp, rank, __ffs(left) - 1);
      if (lane() < step.top_k()) *step.peers.at<Choice>(peer, offset) = choice;
      left &= ~__ballot_sync(kWholeWarp, rank == peer);
    }
  }
}

template <class T>
struct Sum {
  using Values = typename Lanes<T>::Values;
  Values values = {};

  __device__ __forceinline__ void add(uint4 bits, float weight) {
    Values term;
    Lanes<T>::unpack(bits, term);
#pragma unroll
    for (int i = 0; i < Lanes<T>::kValues; ++i) {
      values[i] = __fadd_rn(values[i], __fmul_rn(weight, term[i]));
    }
  }

  __device__ __forceinline__ void add(uint4 bits) { moe_a2a::add<ExactWire<T>>(bits, values); }

  // The rounded sum. It then starts again from zero.
  __device__ __forceinline__ uint4 take() {
    const uint4 bits = Lanes<T>::pack(values);
    *this = {};
    return bits;
  }
};

// An idle lane reads along with the last live one.
__device__ __forceinline__ uint4 load_piece(const Args& args, const char* row, int piece) {
  const int byte = min(piece * kPieceBytes + lane() * kVectorBytes, args.row_bytes - kVectorBytes);
  return ptx::ld_evict_first(reinterpret_cast<const uint4*>(row + byte));
}

__device__ __forceinline__ void store_piece(const Args& args, char* row, int piece, uint4 bits) {
  const int byte = piece * kPieceBytes + lane() * kVectorBytes;
  if (byte < args.row_bytes) *reinterpret_cast<uint4*>(row + byte) = bits;
}

// A few pieces of the rows for one token of a source.
struct Answer {
  int source;
  int token;
  int first_piece;

  __device__ Answer(const Args& args, int task) {
    const auto [row, span] = args.spans.divide(task);
    const auto [index, rank] = args.schedule.ranks.divide(row);
    source = rank, token = index, first_piece = span * args.span;
  }

  __device__ __forceinline__ const int32_t* slots(const Args& args) const {
    return args.schedule.kept.slots(args.step, token, source);
  }
};

// With both halves in one launch, own rows are summed from where they lie.
__device__ __forceinline__ bool skips_own_rows(const Args& args) {
  return args.step.sends && args.step.waits;
}

__device__ __forceinline__ bool has_row(const Args& args, const CombineTurn& turn,
                                        const Answer& answer) {
  if (!turn.takes_part(answer.source)) return false;
  if (answer.source == args.step.rank && skips_own_rows(args)) return false;
  int32_t all = -1;
#pragma unroll 8
  for (int pick = 0; pick < args.step.top_k(); ++pick) all &= answer.slots(args)[pick];
  return all >= 0;
}

__device__ __forceinline__ Choice choice_of(const Args& args, const CombineTurn& turn,
                                            const Answer& answer, bool presums) {
  const int pick = args.picks_per_token.divide(lane()).remainder;
  if (!presums) return {pick};
  const int64_t offset = choice_offset(args, answer.source, answer.token, pick);
  return *args.step.local<Choice>(turn.bank_offset() + offset);
}

// Each lane describes one piece of one pick, and the warp moves them in turn.
template <class T>
__device__ __forceinline__ void send_answer(const Args& args, const CombineTurn& turn,
                                            const Answer& answer, Choice choice, bool presums) {
  const Step& step = args.step;
  const auto [part, own_pick] = args.picks_per_token.divide(lane());
  const int row_vectors = args.row_bytes / kVectorBytes;
  const int first = (answer.first_piece + part) * kWarpSize;
  const bool is_chosen = static_cast<uint32_t>(choice.pick) < step.top_k();
  const uint32_t slot = is_chosen ? answer.slots(args)[choice.pick] : -1;
  const uint32_t items =
      __ballot_sync(kWholeWarp, part < args.span && first < row_vectors && slot < args.source_rows);
  // A sum takes the place of its first pick, and ends with the last lane of its piece.
  const int place = __shfl_sync(kWholeWarp, choice.pick, presums ? __ffs(items) - 1 & 31 : lane());
  const uint32_t later = items >> lane() >> 1 & ((1u << (step.top_k() - 1 - own_pick)) - 1);
  const uint32_t ends = __ballot_sync(kWholeWarp, later == 0);
  // Where the lane's piece lies and where it goes, in vectors.
  const uint32_t from = slot * row_vectors + first, to = place * row_vectors + first;
  const uint32_t whole = __ballot_sync(kWholeWarp, first + kWarpSize <= row_vectors);
  const uint32_t live = lane() < row_vectors % kWarpSize ? kWholeWarp : whole;
  const uint4* source = reinterpret_cast<const uint4*>(args.source) + lane();
  uint4* inbox =
      lane() +
      step.peers.at<uint4>(answer.source, turn.bank_offset() + inbox_offset(args, answer.token, 0));
  Sum<T> sum;
  load_then_use<kPiecesInFlight>(
      items,
      [&](int holder) {
        const uint4* vector = source + __shfl_sync(kWholeWarp, from, holder);
        return live >> holder & 1 ? ptx::ld_evict_first(vector) : uint4{};
      },
      [&](int holder, uint4 bits) {
        if (presums) {
          sum.add(bits, __shfl_sync(kWholeWarp, choice.weight, holder));
          if (!(ends >> holder & 1)) return;
          bits = sum.take();
        }
        uint4* vector = inbox + __shfl_sync(kWholeWarp, to, holder);
        if (live >> holder & 1) *vector = bits;
      });
}

template <class T>
__device__ __forceinline__ void send_rows(const Args& args, const CombineTurn& turn,
                                          const int* presuming) {
  const Step& step = args.step;
  const int most = min(args.schedule.kept.most_tokens(), step.rows.value);
  sift_tasks(
      worker_share(step), most * step.ranks() * args.spans.value,
      [&](int task) { return has_row(args, turn, Answer(args, task)); },
      [&](Share tasks, uint32_t left) {
        for (; left != 0; left &= left - 1) {
          const Answer answer(args, tasks[__ffs(left) - 1]);
          const bool presums = args.presums && presuming[answer.source];
          send_answer<T>(args, turn, answer, choice_of(args, turn, answer, presums), presums);
        }
      });
}

// A control warp counts the rows that go to a peer, while the workers send them.
__device__ __forceinline__ void count_sent(const Args& args, const CombineTurn& turn,
                                           const int* presuming) {
  const Step& step = args.step;
  const int most = min(args.schedule.kept.most_tokens(), step.rows.value);
#pragma unroll 1
  for (int peer = gridDim.x - 1 - blockIdx.x; peer < step.ranks(); peer += gridDim.x) {
    if (!turn.takes_part(peer)) continue;
    uint32_t rows = 0;
#pragma unroll 1
    for (int token = lane(); token < most; token += kWarpSize) {
      const int32_t* slots = args.schedule.kept.slots(step, token, peer);
      int picks = 0;
#pragma unroll 8
      for (int pick = 0; pick < step.top_k(); ++pick) picks += slots[pick] >= 0;
      rows += args.presums && presuming[peer] ? picks > 0 : picks;
    }
    rows = __reduce_add_sync(kWholeWarp, rows);
    if (lane() == 0) step.watchdog.tally->count_bytes(peer, uint64_t{rows} * args.row_bytes);
  }
}

// The rows that make up a token's sum, in order: lane i has the i-th.
struct Terms {
  const char* row;
  float weight;
  uint32_t present;  // A bit for each lane that has one.
  uint32_t ends;     // A bit for each rank's last.
  bool are_sums;     // Whether every rank has summed its picks already.
  bool is_unusable;

  __device__ Terms(const Args& args, const CombineTurn& turn, const Token& token, int own_slot,
                   const int* presuming) {
    constexpr uint32_t kNone = ~0u;
    const Step& step = args.step;
    const Choice choice = token.choice(args);
    is_unusable = token.lacks_a_row(choice);
    if (is_unusable && lane() == 0) step.watchdog.trip(kMisuse, turn.awaited(step.rank));
    __syncwarp();
    const int rank = __shfl_sync(kWholeWarp, token.rank(args, turn), choice.pick & 31);
    const int slot = __shfl_sync(kWholeWarp, own_slot, choice.pick & 31);
    const bool lies_in_source = rank == step.rank && skips_own_rows(args);
    const bool has_row = choice.pick >= 0 && rank >= 0 &&
                         (!lies_in_source || static_cast<uint32_t>(slot) < args.source_rows);
    const bool is_summed = has_row && !lies_in_source && args.presums && presuming[rank];
    const char* own_row =
        lies_in_source
            ? args.source + int64_t{slot} * args.row_bytes
            : step.local(turn.bank_offset() + inbox_offset(args, token.index, choice.pick));
    const uint32_t same_rank = __match_any_sync(kWholeWarp, has_row ? rank : -1);
    const bool counts = has_row && (!is_summed || __ffs(same_rank) - 1 == lane());
    const bool is_last = is_summed || 31 - __clz(same_rank) == lane();

    are_sums = __all_sync(kWholeWarp, is_summed || !has_row);

    uint32_t key = counts ? rank * kWarpSize + lane() : kNone;
    const int count = __popc(__ballot_sync(kWholeWarp, counts));
    int holder = 0;
    for (int index = 0; index < count; ++index) {
      const uint32_t least = __reduce_min_sync(kWholeWarp, key);
      if (lane() == index) holder = least % kWarpSize;
      if (key == least) key = kNone;
    }
    row = reinterpret_cast<const char*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), holder));
    weight = __shfl_sync(kWholeWarp, is_summed ? 1.0f : choice.weight, holder);
    present = __ballot_sync(kWholeWarp, lane() < count);
    ends = __ballot_sync(kWholeWarp, __shfl_sync(kWholeWarp, is_last, holder));
  }
};

template <class T>
__device__ __forceinline__ uint4 sum_piece(const Args& args, const Terms& terms, int piece) {
  const auto load = [&](int index) {
    const uintptr_t row = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(terms.row), index);
    return load_piece(args, reinterpret_cast<const char*>(row), piece);
  };
  Sum<T> total, of_rank;
  if (terms.are_sums) {
    load_then_use<kSumsInFlight>(terms.present, load, [&](int, uint4 bits) { total.add(bits); });
    return total.take();
  }
  load_then_use<kPiecesInFlight>(terms.present, load, [&](int index, uint4 bits) {
    of_rank.add(bits, __shfl_sync(kWholeWarp, terms.weight, index));
    if (terms.ends >> index & 1) total.add(of_rank.take());
  });
  return total.take();
}

// A worker takes a run of neighbouring pieces. A failed step gives NaN.
template <class T>
__device__ __forceinline__ void receive(const Args& args, const CombineTurn& turn, int* presuming) {
  const Step& step = args.step;
  int task = is_control_warp() ? 0 : worker_share(step).first * args.pieces_per_worker;
  const int end =
      is_control_warp() ? 0 : min(task + args.pieces_per_worker, step.tokens * step.pieces.value);
  const auto own_slot_of = [&](const Token& token) {
    const bool exists = token.index < step.tokens && lane() < step.top_k();
    return exists ? args.schedule.kept.slots(step, token.index, step.rank)[lane()] : -1;
  };
  Token token(args, turn, step.pieces.divide(task).quotient);
  int own_slot = own_slot_of(token);
  const bool arrived = turn.acquire(kRowsSent, presuming);
  while (task < end) {
    const Terms terms(args, turn, token, own_slot, presuming);
    char* output = args.output + int64_t{token.index} * args.row_bytes;
    for (int piece = task - token.index * step.pieces.value;
         piece < step.pieces.value && task < end; ++piece, ++task) {
      constexpr uint4 kNotNumbers = {~0u, ~0u, ~0u, ~0u};
      const bool is_usable = arrived && !terms.is_unusable;
      store_piece(args, output, piece, is_usable ? sum_piece<T>(args, terms, piece) : kNotNumbers);
    }
    if (task < end) own_slot = own_slot_of(token = Token(args, turn, token.index + 1));
  }
}

template <class T>
__global__ void __maxnreg__(64) by_expert_combine(const __grid_constant__ Args args) {
  __shared__ int presuming[kSignals][kMaxRanks];
  const Step& step = args.step;
  enter_grid(args);
  const CombineTurn turn(step, args.schedule);
  if (step.sends) {
    bool agreed = true;
    if (args.presums) {
      if (!is_control_warp()) send_choices(args, turn);
      turn.release(kWeightsSent, true, false);
      agreed = turn.acquire(kWeightsSent, presuming[kWeightsSent]);
    } else {
      turn.say_no_weights();
    }
    if (!step.waits && !is_control_warp()) keep_picks(args, turn);
    if (agreed && !is_control_warp()) send_rows<T>(args, turn, presuming[kWeightsSent]);
    if (agreed && is_control_warp()) count_sent(args, turn, presuming[kWeightsSent]);
    turn.release(kRowsSent, args.presums, args.presums);
  }
  if (step.waits) receive<T>(args, turn, presuming[kRowsSent]);
}

const Registered registered[] = {
    {"by_expert_combine_bfloat16", by_expert_combine<__nv_bfloat16>},
    {"by_expert_combine_float16", by_expert_combine<__half>},
    {"by_expert_combine_float32", by_expert_combine<float>},
};

}  // namespace
}  // namespace moe_a2a
