// What the kernels of the exchanges that keep their routes are given. abi.py mirrors these structs.
#pragma once

#include "../../csrc/args.cuh"

namespace moe_a2a {

// An argument that only a kernel can check is wrong. faults.py knows this kind.
constexpr Fault kMisuse = Fault{6};

// Rows by expert: see turns.cuh.

constexpr int kRollCall = 0;  // The phase that faults name. Dispatch and combine follow it.
constexpr int kBanks = 4;
constexpr int kMaxDeliveries = 3;
constexpr int kColumnsAtOnce = 8;

enum Signal : int32_t { kWeightsSent = 0, kRowsSent = 1, kSignals };

// It lies at Step::flags_offset. Peers write `flags`; the rest is private.
struct Mailbox {
  uint64_t flags[kSignals][kBanks][kMaxRanks];  // For each team of blocks, of each source.
  uint32_t steps[kMaxBlocks];                   // Each block counts for itself.
  uint32_t finished[kMaxBlocks];
  uint32_t arrived[kSignals][kMaxBlocks];  // In each team.
};

// What a handle keeps, as int32 words. Its dispatch writes them, and every combine reads them.
struct KeptRoutes {
  int32_t* words;

  __device__ int32_t& most_tokens() const { return words[0]; }
  // Names the dispatch, as this rank and `peer` count. Zero if that peer took no part.
  __device__ int32_t& label(int peer) const { return words[2 + peer]; }
  // For each pick of an own token: its id, and the rank that it went to or -1.
  __device__ int2* picks() const { return reinterpret_cast<int2*>(words + 2 + kMaxRanks); }
  // For each pick of a source's token: its row among this rank's, or -1.
  __device__ int32_t* slots(const Step& step, int token, int source) const {
    const int64_t before = 2 * step.tokens + token * step.ranks() + source;
    return words + 2 + kMaxRanks + before * step.top_k();
  }
};

__device__ __forceinline__ uint64_t* count_for(uint64_t* counts, int peer) {
  return counts == nullptr ? nullptr : counts + peer;
}

struct Schedule {
  KeptRoutes kept;
  uint64_t* waited_ns;  // The caller's own count for each peer, or null.
  int64_t bank_bytes;
  Divisor ranks;
  Divisor teams;
  int32_t later_steps;  // Sent since the one that this launch waits for.
  bool calls_roll;      // roll_call.cu runs before each send.
};

// A matrix in the inbox, and where its rows go.
struct Delivery {
  char* target;
  int64_t offset;
  int32_t row_bytes;
  int32_t unit;
  int32_t piece_bytes;
  int32_t first;  // Its first piece in a row.
  bool is_scales;
};

struct ByExpertDispatchArgs {
  DispatchArgs out;  // Offsets are those in the first bank.
  Schedule schedule;
  int64_t counts_offset;
  int64_t entries_offset;
  int64_t lists_offset;
  Delivery by_columns;  // The scales, if they are column-major.
  Divisor column_groups;
  int32_t local_experts;
  int32_t token_bytes;  // On the link.
  int32_t delivery_count;
  Delivery deliveries[kMaxDeliveries];
  Divisor pieces;  // In a received row.
  ScaleMatrix scales;
  int64_t scale_bytes;          // For each expert.
  const float* global_scales;   // For NVFP4.
  int32_t global_scale_stride;  // Zero if the experts share one.
  int32_t* counts;
  int32_t* cumulative_counts;
  int32_t* origins;
  int64_t* ranges;
};

struct ByExpertCombineArgs {
  Step step;
  Schedule schedule;
  const char* source;
  char* output;
  const void* ids;
  const float* weights;
  int64_t weights_offset;
  int32_t experts;
  int32_t source_rows;
  int32_t row_bytes;
  int32_t span;   // The pieces that a sending task takes.
  Divisor spans;  // In a row.
  Divisor picks_per_token;
  int32_t pieces_per_worker;  // Of the sums.
  bool has_wide_ids;
  bool presums;
};

struct RollCallArgs {
  Step step;
  int64_t patience_ns;
  uint64_t* waited_ns;  // As in Schedule.
};

// Compact rows: see compact_routes.cu and stream.cuh.

// The steps that are counted, beside kDispatch and kCombine.
constexpr int kRoute = 2;

// Which of 32 tokens of a source come here, and the row of the first that does.
struct alignas(8) Arrivals {
  uint32_t tokens;
  int32_t first_row;
};

struct Summary {
  int32_t label;  // The round that made the routes.
  int32_t most_tokens;
  int32_t rows;
};

// Experts lie on the ranks in order, and the first `extra` ranks hold one more.
struct Placement {
  int32_t each;
  int32_t extra;

  __device__ int first(int rank) const { return rank * each + min(rank, extra); }
  __device__ int count(int rank) const { return each + (rank < extra); }
};

struct Ids {
  const void* data;
  bool are_wide;

  // Counted from `first`, or -1 for an id outside [first, first + count).
  __device__ int among(int64_t index, int first, int count) const {
    const int64_t id = are_wide ? static_cast<const int64_t*>(data)[index]
                                : static_cast<const int32_t*>(data)[index];
    return id >= first && id < first + count ? id - first : -1;
  }
};

struct CountArgs {
  Ids ids;
  Placement placement;
  int32_t ranks;
  int32_t tokens;
  int32_t top_k;
  int32_t* per_rank;
  int32_t* per_expert;
  bool* goes_to;
};

struct RouteArgs {
  Step step;
  Placement placement;
  const bool* goes_to;
  const int32_t* per_rank;
  const int32_t* per_expert;
  int32_t* positions;
  int64_t inbox_stride;
  int32_t room_for_tokens;
  int32_t room_for_rows;
  int32_t alignment;
  bool expands;
  Summary* summary;
  int32_t* source_ends;
  int32_t* prefix_matrix;
  int32_t* expert_counts;
  int32_t* expert_ends;
  int32_t* cumulative_counts;
  int32_t* for_host;  // Pinned: the most tokens, the rows, and each expert's count.
  Arrivals* arrivals;
  int32_t* origins;
  int32_t origin_columns;
  int32_t origin_stride;  // What a source adds to the number of its token.
  const int64_t* received_ids;
};

struct StreamArgs {
  Step step;
  const Summary* summary;
  const Arrivals* arrivals;  // [token / 32, source]
  const int32_t* positions;  // [own token, rank]: negative if it does not go there.
  const int32_t* slots;      // [row, pick], if there is a row for each pick.
  const int32_t* prefix_matrix;
  int32_t token_bytes;  // On the link.
  int32_t slots_stride;
  int32_t rows;  // Of this rank's experts.
  int32_t lead;
  int32_t row_bytes;
  int32_t value_pieces;
  Divisor picks_per_token;
  const char* source;
  char* target;
  const float* weights;
  float* target_weights;
  // For dispatch.
  Ids ids;
  int64_t* target_ids;
  int32_t first_expert;
  int32_t local_experts;
  const uint32_t* scales;
  uint32_t* target_scales;
  int32_t scale_words;
  int64_t scale_strides[2];
  int64_t target_scale_strides[2];
  const int32_t* expert_counts;
  int32_t* cumulative_counts;
  const int32_t* expert_ends;
  int32_t alignment;
  // For combine.
  const char* biases[2];
};

}  // namespace moe_a2a
