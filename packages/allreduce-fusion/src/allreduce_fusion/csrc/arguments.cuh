// What a launch is given. abi.py mirrors these structs.
#pragma once

#include <mnnvl/formats.cuh>
#include <mnnvl/peers.cuh>
#include <mnnvl/watchdog.cuh>

namespace allreduce {

using namespace mnnvl;

enum class Dtype : int32_t { kHalf, kBfloat16, kFloat };
enum class Transport : int32_t {
  kOneShot,
  kTwoShot,
  kInSwitch,
  kAllGather,
  kScatterRows,
  kGatherRows
};
enum class Quantizer : int32_t { kNone, kStaticFp8, kRowFp8, kGroupFp8, kNvfp4, kMxfp8 };

constexpr uint32_t kVectorBytes = sizeof(uint4);
constexpr int kBlockWarps = 14;  // At most, in a pipelined round. Two such blocks share an SM.
constexpr int kMaxSpreadThreads = 640;
constexpr int kHalfTable = 28;  // A row's warps leave up to twice this many sums in a table.
constexpr int kTableWords = 64;
constexpr int kMaxStashBytes = 96 * 1024;
constexpr int kMaxKeptBytes = 32 * 1024;
constexpr int kMaxNormedExperts = 64;

// A workspace's memory. Offsets are bytes from the start of a rank's part.
struct WorkspaceView {
  char* base;
  int64_t stride;
  char* own;
  char* multicast;  // Null without multicast.
  Watchdog watchdog;
  int64_t states;
  int64_t headers;
  int64_t flags;
  int64_t tables;
  int64_t table_bytes;
  int64_t buffers;
  int64_t buffer_bytes;
  int32_t rank;
  int32_t ranks;
  int32_t max_blocks;
};

// The shape of a round. Lengths count 16-byte vectors.
struct Plan {
  int64_t pitch;  // Bytes from one row to the next in a buffer.
  Dtype dtype;
  Transport transport;
  int32_t rows;
  int32_t vectors;  // In a whole row.
  int32_t slice;    // The columns that one rank sums, or brings to an all-gather.
  int32_t blocks;
  int32_t blocks_per_row;   // Of a spread round, and 0 for a pipelined one.
  int32_t row_threads;      // In a block.
  int32_t reducer_threads;  // Likewise, in a spread round.
  int32_t tables;           // Sums over a row that its blocks may exchange.
  int32_t group;            // How many of its rows a pipelined block reduces at once.
  int32_t lookahead;        // How many it sends before it finishes the first.
  int32_t kept_rows;        // In its ring of own slices (see transports/): a power of two, or 0.
  int32_t streams;          // Whether it gives cache hints (see streaming.cuh).
  uint32_t signature;       // Never zero, and equal on ranks that agree on the round.
  uint32_t inverse_slice;   // Floor((2^32 - 1) / slice).
  float inverse_hidden;
  int32_t tokens;  // In all ranks' shares together (see shares.cuh).
};

struct SourceOperands {
  const uint4* rows;
  const int32_t* indices;  // [tokens, experts]. Null if rows and weights are expert-major.
  const void* weights;
  const uint4* shared;
  const uint4* gamma;
  int64_t num_rows;
  int64_t row_pitch;
  int32_t experts;
  int32_t weights_are_float;
  int32_t gamma_before_norm;
  float routed_factor;
  float eps;
  float gain_center;
};

struct StoreOperands {
  uint4* output;
};

// Any tensor may be null but gamma and the result: quant_out, or without a quantiser norm_out.
struct NormOperands {
  const uint4* residual;
  const uint4* gamma;
  uint4* sum_out;
  uint4* residual_out;
  uint4* norm_out;
  char* quant_out;
  uint8_t* scale_out;
  const float* scale_tensor;
  float scale;  // Used without scale_tensor.
  float eps;
  float gain_center;
  int32_t gamma_is_float;
  Quantizer quantizer;
  formats::ScaleLayout layout;
  int32_t group_size;
};

struct DualNormOperands {
  const uint4* residual;
  const uint4* alpha;
  const uint4* beta;
  const uint4* post_weight;  // May be null.
  const uint4* next_weight;
  uint4* residual_out;
  uint4* norm_out;
  float post_eps;
  float post_gain_center;
  float next_eps;
  float next_gain_center;
};

// Rows of bytes, each of which may have scales. Strides count bytes.
struct ScaledRows {
  uint4* values;
  uint8_t* scales;
  int64_t row_stride;  // Of the scales, in the linear layout.
  int64_t column_stride;
  int32_t vectors;      // Of values in a row.
  int32_t scale_bytes;  // In a row.
  int32_t scale_shift;  // A scale has 1 << scale_shift bytes.
  formats::ScaleLayout layout;
};

struct Args {
  WorkspaceView workspace;
  Plan plan;
  union {
    SourceOperands source;
    ScaledRows share;
  };
  union {
    StoreOperands store;
    NormOperands norm;
    DualNormOperands dual_norm;
    ScaledRows gathered;
  };
  bool stash_is_shared;  // Otherwise a row waits in residual_out between an epilogue's passes.
  bool trigger_at_end;
};

}  // namespace allreduce
