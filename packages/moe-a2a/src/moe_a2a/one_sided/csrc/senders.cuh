// How a warp sends a piece of a token to each of the token's ranks, into row s·R + t there.
// A protocol that rotates among several inboxes adds the offset of the present one, its `bank`.
#pragma once

#include "payloads.cuh"
#include "routing.cuh"
#include "stage.cuh"

namespace moe_a2a::senders {

constexpr int kUnitsInFlight = 4;
constexpr int kNarrowedIds = 0;  // In place of a unit.

// A warp's part of one payload of one token.
struct Piece {
  int token;
  int index;  // Among the pieces of all the token's payloads.
  int bytes;
  int unit;
  const char* source;
  int64_t offset;

  __device__ Piece(const DispatchArgs& args, int task) {
    const Divided place = args.step.pieces.divide(task);
    token = place.quotient, index = place.remainder;
    if (is_of_widest_payload(args)) {
      const Payload& payload = args.payloads[0];
      locate(args, payload, fixed_or(MOE_A2A_DISPATCH_ROW_BYTES, payload.row_bytes));
    } else {
      const Payload& payload = payload_holding(args, index, 1, args.payload_count);
      locate(args, payload, payload.row_bytes);
    }
  }

  // The slot after the last payload begins where the row ends, so payloads[1] always exists.
  __device__ bool is_of_widest_payload(const DispatchArgs& args) const {
    return index < args.payloads[1].first;
  }

  __device__ __forceinline__ void locate(const DispatchArgs& args, const Payload& payload,
                                         int row_bytes) {
    const Step& step = args.step;
    const int start = (index - payload.first) * payload.piece_bytes;
    bytes = min(payload.piece_bytes, row_bytes - start);
    unit = args.narrows(payload) ? kNarrowedIds : payload.unit;
    source = payload.source + int64_t{token} * row_bytes + start;
    offset = payload.offset + step.row(step.rank, token) * row_bytes + start;
  }
};

template <class Unit>
__device__ __forceinline__ void copy_units(const DispatchArgs& args, const Piece& piece,
                                           int64_t bank) {
  const int units_from_lane = static_cast<uint32_t>(piece.bytes) / sizeof(Unit) - lane();
  const Route route(args, piece.token);
  const Unit* source = reinterpret_cast<const Unit*>(piece.source) + lane();
  Unit data[kUnitsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kUnitsInFlight; ++i) {
    if (i * kWarpSize < units_from_lane) data[i] = source[i * kWarpSize];
  }
  const int64_t offset = bank + piece.offset + lane() * sizeof(Unit);
  route.for_each_destination([&](int rank) {
    Unit* target = args.step.peers.at<Unit>(rank, offset);
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      if (i * kWarpSize < units_from_lane) target[i * kWarpSize] = data[i];
    }
  });
}

// A token's ids are always one piece, and its route has read them already.
__device__ __forceinline__ void copy_narrowed_ids(const DispatchArgs& args, const Piece& piece) {
  const Route route(args, piece.token);
  route.for_each_destination([&](int rank) {
    int32_t* ids = args.step.peers.at<int32_t>(rank, piece.offset);
    if (lane() < args.step.top_k()) ids[lane()] = route.pick();
  });
}

__device__ __forceinline__ void copy(const DispatchArgs& args, const Piece& piece,
                                     int64_t bank = 0) {
  if (piece.unit == kVectorBytes) return copy_units<uint4>(args, piece, bank);
  if (piece.unit == kNarrowedIds) return copy_narrowed_ids(args, piece);
  piece.unit == 4 ? copy_units<uint32_t>(args, piece, bank)
                  : copy_units<uint8_t>(args, piece, bank);
}

// The three ways to send. They differ in what they do with the widest payload.

struct ThroughRegisters {
  // Few enough that the next kernel can move in beside a small step.
  static constexpr int kRegisters = 48;
  static constexpr bool kQuantizes = false;

  __device__ void send(const DispatchArgs& args, const Piece& piece, int64_t bank = 0) {
    copy(args, piece, bank);
  }
  __device__ void finish() {}
};

// One thread keeps a whole piece in flight to every destination, so few SMs fill the link.
struct ThroughCopyEngine {
  static constexpr int kRegisters = 64;
  static constexpr bool kQuantizes = false;
  Stage stage;

  __device__ void send(const DispatchArgs& args, const Piece& piece) {
    if (!piece.is_of_widest_payload(args)) return copy(args, piece);
    const Route route(args, piece.token);
    stage.fill(piece.source, piece.bytes);
    route.for_each_destination(
        [&](int rank) { stage.copy_to(args.step.peers.at(rank, piece.offset), piece.bytes); });
  }
  __device__ void finish() { stage.await_written(); }
};

// A lane takes as many values as fill one 16-byte store: 16 for FP8 and 32 for FP4.
template <class T>
struct Quantizing {
  static constexpr int kRegisters = 64;
  static constexpr bool kQuantizes = true;
  static constexpr int kRun = 16;

  __device__ void send(const DispatchArgs& args, const Piece& piece, int64_t bank = 0) {
    if (!piece.is_of_widest_payload(args)) return copy(args, piece, bank);
    const int token = piece.token;
    const Step& step = args.step;
    const Payload& payload = args.payloads[0];
    const Quantizer& quantizer = args.quantizer;
    const int vectors = payload.row_bytes / kVectorBytes, vector = piece.index * kWarpSize + lane();
    const bool live = vector < vectors;
    const int64_t index = int64_t{token} * vectors + (live ? vector : 0);
    const Route route(args, token);
    const int64_t row = step.row(step.rank, token);

    // `scale` speaks for `lanes` lanes, and the first of them stores it.
    const auto send_with = [&](uint4 values, auto scale, int lanes) {
      using Scale = decltype(scale);
      const int64_t values_offset = bank + payload.offset + (row * vectors + vector) * kVectorBytes;
      const int64_t scale_offset =
          bank + args.scales_offset + quantizer.scales.offset(row, vector / lanes * sizeof(Scale));
      route.for_each_destination([&](int rank) {
        if (live) *step.peers.at<uint4>(rank, values_offset) = values;
        if (live && lane() % lanes == 0) *step.peers.at<Scale>(rank, scale_offset) = scale;
      });
    };

    const auto* source = reinterpret_cast<const uint4*>(payload.source);
    float run[kRun];
    if (quantizer.format == Format::kNvfp4) {
      const uint4 raw[] = {source[4 * index], source[4 * index + 1], source[4 * index + 2],
                           source[4 * index + 3]};
      const float global_scale = quantizer.global_scale();
      unpack_run(raw[0], raw[1], run);
      const auto low = formats::quantize_nvfp4(run, global_scale);
      unpack_run(raw[2], raw[3], run);
      const auto high = formats::quantize_nvfp4(run, global_scale);
      send_with({low.values.x, low.values.y, high.values.x, high.values.y},
                static_cast<uint16_t>(low.scale | high.scale << 8), 1);
      return;
    }
    // A row may end within a block, whose scale the idle lanes must not change.
    unpack_run(live ? source[2 * index] : uint4{}, live ? source[2 * index + 1] : uint4{}, run);
    if (quantizer.format == Format::kMxfp8) {
      const auto block = formats::quantize_mxfp8(run);
      return send_with(block.values, block.scale, formats::kMxBlockSize / kRun);
    }
    constexpr int kBlockLanes = formats::kBlockFp8Size / kRun;
    if (quantizer.format == Format::kBlockFp8) {
      const auto block = formats::quantize_block_fp8(run);
      return send_with(block.values, block.scale, kBlockLanes);
    }
    const auto block = formats::quantize_mxfp8<kRun, formats::kBlockFp8Size>(run);
    const uint32_t exponent = block.scale;
    const bool packs = quantizer.format == Format::kUe8m0;  // A warp's four blocks share a word.
    const uint32_t word = packs ? __reduce_or_sync(kWholeWarp, exponent << lane() / kBlockLanes * 8)
                                : __float_as_uint(formats::from_e8m0(exponent));
    send_with(block.values, word, packs ? kWarpSize : kBlockLanes);
  }

  __device__ void finish() {}

  __device__ static void unpack_run(uint4 low, uint4 high, float (&run)[kRun]) {
    float halves[2][kRun / 2];
    formats::unpack<T>(low, halves[0]);
    formats::unpack<T>(high, halves[1]);
    memcpy(run, halves, sizeof(halves));
  }
};

}  // namespace moe_a2a::senders
