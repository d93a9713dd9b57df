// What the kernels are given. _abi.py mirrors these structs, and the plans fill them in.
#pragma once

#include <mnnvl/formats.cuh>
#include <mnnvl/peers.cuh>
#include <mnnvl/watchdog.cuh>

// A build for one geometry defines these. Zero means that the value is known only at run time.
#ifndef MOE_A2A_RANKS
#define MOE_A2A_RANKS 0
#define MOE_A2A_TOP_K 0
#define MOE_A2A_DISPATCH_ROW_BYTES 0
#define MOE_A2A_COMBINE_ROW_BYTES 0
#endif

namespace moe_a2a {

using namespace mnnvl;

constexpr int kMaxRanks = 256;
constexpr int kMaxBlocks = 160;
constexpr int kGridSlot = kMaxBlocks;  // The flag that speaks for all blocks.
constexpr int kFlagSlots = kGridSlot + 1;
constexpr int kMaxPayloads = 8;
constexpr int kMaxThreads = 1024;
constexpr int kVectorBytes = sizeof(uint4);
constexpr int kStageBytes = 4096;
constexpr int kCounterStride = 256;  // Of CFT's byte counters.
constexpr int kGroupTokens = 16;     // The tokens that one presence word speaks for.
constexpr uint64_t kEpochRounds = uint64_t{1} << 36;  // See _routed/csrc/roll_call.cu.

enum Phase : int32_t { kDispatch = 0, kCombine = 1, kPhases };
enum Protocol : int32_t { kFence = 0, kSentinel = 1, kCft = 2 };
enum class Format : int32_t { kPlain, kBlockFp8, kMxfp8, kMxfp4, kNvfp4, kBlockFp8Pow2, kUe8m0 };

__device__ constexpr int fixed_or(int fixed, int value) { return fixed != 0 ? fixed : value; }

struct Divided {
  int quotient;
  int remainder;
};

// Divides numbers below 2^31 by multiplying.
struct Divisor {
  int32_t value;
  uint32_t multiplier;
  uint32_t shift;

  __device__ __forceinline__ Divided divide(uint32_t dividend) const {
    const int quotient = (__umulhi(dividend, multiplier) + dividend) >> shift;
    return {quotient, static_cast<int>(dividend) - quotient * value};
  }
};

// The start of every rank's memory. Peers write `headers` and `calls`; the rest is private.
struct Control {
  uint64_t headers[2][kMaxRanks];
  uint64_t calls[kMaxRanks];
  uint64_t roll_calls[kMaxRanks];  // Held with each peer.
  // Rounds are counted for each pair of ranks, so a masked rank falls behind nobody. Each phase
  // reads one array and writes the other, so no block sees a value of its own kernel.
  uint64_t finished_rounds[kMaxRanks];
  uint64_t open_rounds[kMaxRanks];  // Zero for a rank that takes no part in the open round.
  uint32_t active[kMaxRanks / 32];
  uint32_t regrouped;   // The host sets it with `active`, and the next combine clears it.
  int32_t most_tokens;  // On any rank, in the open round.
  uint32_t counted_blocks;
  uint32_t tickets;  // Dispatch draws its tasks from this, and combine clears it.
  uint64_t counted_bytes[2][kMaxRanks];  // What the CFT counters showed after the last step.
  uint8_t pulling_blocks[kMaxRanks];     // Of each peer in its last combine, if that pulled.
};

// What dispatch and combine have in common. Offsets count from the start of a rank's memory.
struct Step {
  Peers peers;
  Watchdog watchdog;
  Control* control;
  int32_t rank;
  int32_t rank_count;
  int32_t tokens;
  int32_t pick_count;
  Divisor rows;    // For each source.
  Divisor pieces;  // Warp-sized tasks in a row.
  Divisor other_ranks;
  int32_t workers;  // In a block.
  uint32_t signature;
  int32_t groups;  // Presence words for each source, at capacity.
  int32_t flags_offset;
  int32_t received_bitmap_offset;
  int32_t targets_offset;
  uint32_t first_endpoint;
  int64_t inbox_offset;
  int32_t counters_offset;
  bool sends;
  bool waits;
  bool relays;         // One block speaks to the peers for all: see relay.cuh.
  bool triggers_late;  // The next kernel may start only when this one ends.

  __device__ __forceinline__ int ranks() const { return fixed_or(MOE_A2A_RANKS, rank_count); }
  __device__ __forceinline__ int top_k() const { return fixed_or(MOE_A2A_TOP_K, pick_count); }

  template <class T = char>
  __device__ __forceinline__ T* local(int64_t offset) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(control) + offset);
  }

  // The other ranks, from the next one on, so that ranks do not all begin with the same peer.
  __device__ __forceinline__ int other_rank(int index) const {
    const int peer = rank + 1 + index;
    return peer < ranks() ? peer : peer - ranks();
  }

  // The flags of both phases come first, then the words that say who has pulled.
  __device__ __forceinline__ int flag_offset(int bank, int slot, int source) const {
    return flags_offset + ((bank * kFlagSlots + slot) * ranks() + source) * 8;
  }

  // Token t of source s lies in row s·R + t, in every region.
  __device__ __forceinline__ int64_t row(int source, int token) const {
    return source * rows.value + token;
  }

  // Which of a source's tokens came here. Dispatch writes it, combine reads it.
  __device__ __forceinline__ uint16_t* present(int source, int group) const {
    return local<uint16_t>(received_bitmap_offset + 2 * (source * groups + group));
  }
  __device__ __forceinline__ bool is_present(int source, uint32_t token) const {
    return *present(source, token / kGroupTokens) >> token % kGroupTokens & 1;
  }

  // The ranks that an own token went to, ascending. -1 ends a list that is not full.
  __device__ __forceinline__ int max_targets() const { return min(top_k(), ranks()); }
  __device__ __forceinline__ int16_t* targets(int token) const {
    return local<int16_t>(targets_offset + 2 * token * max_targets());
  }
};

// One of the `parts` of a row that this rank exchanges with another. Neighbouring tasks concern
// different peers, so that the first stores already spread over all links.
struct RemoteTask {
  int peer;
  int token;
  int part;

  __device__ RemoteTask(const Step& step, const Divisor& parts, int task) {
    const Divided by_peer = step.other_ranks.divide(task), by_part = parts.divide(by_peer.quotient);
    peer = step.other_rank(by_peer.remainder), token = by_part.quotient, part = by_part.remainder;
  }
};

// A matrix of scales, addressed in bytes. Every layout keeps four neighbours together.
struct ScaleMatrix {
  static constexpr int32_t kColumnMajor = 3;

  int32_t layout;  // A formats::ScaleLayout, or kColumnMajor.
  int32_t row_bytes;
  int32_t padded_rows;  // To whole tiles.

  __device__ __forceinline__ int64_t offset(int row, int byte) const {
    if (layout == kColumnMajor) return (int64_t{byte / 4} * padded_rows + row) * 4 + byte % 4;
    return formats::scale_offset(static_cast<formats::ScaleLayout>(layout), row, byte, row_bytes);
  }
};

struct Quantizer {
  Format format;
  ScaleMatrix scales;
  const float* global_scale_tensor;
  float global_scale_value;

  __device__ __forceinline__ float global_scale() const {
    return global_scale_tensor != nullptr ? *global_scale_tensor : global_scale_value;
  }
};

struct Payload {
  const char* source;
  int64_t offset;
  int32_t row_bytes;
  int32_t unit;   // 16, 4 or 1: the widest access that the row's width allows.
  int32_t first;  // Its first piece in a row, or its first vector in a packed record.
  int32_t piece_bytes;
};

struct DispatchArgs {
  Step step;
  const int32_t* ids;
  int32_t experts;
  int32_t larger_ranks;  // The first ranks hold one expert more than the others.
  Divisor larger_share;
  Divisor smaller_share;
  uint32_t mask[kMaxRanks / 32];
  int32_t route_inbox_offset;
  int32_t invalid_id;
  int64_t ids_offset;  // Negative if empty rows are not to be marked.
  const int32_t* stats;
  int32_t stats_count;
  int32_t stats_offset;
  int32_t payload_count;
  bool draws_tickets;
  bool has_wide_ids;     // They are int64, and arrive as int32.
  bool may_be_masked;    // Peers may run rounds without this rank, and not tell it.
  int32_t first_packed;  // Payloads from here on travel packed into one record a token.
  int32_t record_vectors;
  int32_t record_stride;
  int32_t token_bytes;             // Of all payloads and scales.
  Payload payloads[kMaxPayloads];  // The widest comes first.
  Quantizer quantizer;
  int64_t scales_offset;

  // An id too large for int32 stays invalid instead of wrapping.
  __device__ __forceinline__ int32_t id(int token, int pick) const {
    const int64_t index = int64_t{token} * step.top_k() + pick;
    if (!has_wide_ids) return ids[index];
    const int64_t wide = reinterpret_cast<const int64_t*>(ids)[index];
    return wide == static_cast<int32_t>(wide) ? wide : invalid_id;
  }
  __device__ __forceinline__ bool narrows(const Payload& payload) const {
    return has_wide_ids && payload.offset == ids_offset;
  }
};

// Where a pick of a local expert lies among the grouped rows (-1: nowhere), and its weight.
struct alignas(8) Pick {
  int32_t slot;
  float weight;
};

struct CombineArgs {
  Step step;
  const char* source;
  char* output;
  int64_t region_offset;
  int32_t row_width;
  bool stages;           // False if the source is the region already, in its wire format.
  bool stages_own_rows;  // Otherwise a rank sums its own tokens straight from the source.
  bool scaled_fp8;       // For the FP8 wire.
  bool prefetches;       // The rows of the next wave, when staging.
  Divisor chunks;        // Bulk copies in a row.
  int32_t chunk_bytes;
  int32_t wire_row_bytes;
  const Pick* picks;  // Given if the source is grouped by expert.
  Divisor picks_per_row;
  const float* weights;    // Of this rank's tokens, if they are to be sent now.
  int64_t weights_offset;  // Of their inbox. Zero if the picks hold the weights already.
  int64_t weights_stride;
  Quantizer quantizer;
  uint8_t* output_scales;

  __device__ __forceinline__ int row_bytes() const {
    return fixed_or(MOE_A2A_COMBINE_ROW_BYTES, row_width);
  }
};

enum class WeightType : int32_t { kFloat32, kBfloat16, kFloat16 };

struct GroupArgs {
  const int32_t* ids;
  const char* weights;
  const char* source;
  const char* source_scales;
  char* output;
  char* output_scales;
  Pick* picks;
  int32_t* offsets;
  int32_t* counts;
  int32_t rows;
  int32_t top_k;
  int32_t first_expert;
  int32_t experts;
  int32_t alignment;
  WeightType weight_type;
  int32_t row_bytes;
  int32_t unit;
  int32_t capacity;
  int32_t rows_per_expert;  // Zero if each group begins where the one before ends.
  Divisor pieces;
  ScaleMatrix scales;
  Divisor scale_rows;  // In one such matrix; they follow one another.
  int64_t scale_bytes;
};

struct SanitizeArgs {
  Step step;
  int32_t* ids;
  int32_t invalid_id;
};

}  // namespace moe_a2a
