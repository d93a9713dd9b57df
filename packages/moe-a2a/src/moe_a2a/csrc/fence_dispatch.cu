// Dispatch, fence protocol. Three link crossings: rows, the release's acknowledgement, a flag.
//
//   1. Workers store pieces of rows straight into the peers' receive regions.
//   2. Each block releases its own flag to every peer, and acquires the matching block's.
//   3. Meanwhile the workers exchange presence words and mark the empty rows.
//
// The grid is the same on every rank, so when it ends all rows have arrived. A peer's experts are
// done with the previous rows, because this rank's last combine acquired that peer's flag.
#include "payloads.cuh"
#include "registry.cuh"
#include "routing.cuh"
#include "stage.cuh"

namespace moe_a2a {
namespace {

constexpr int kUnitsInFlight = 4;

template <class Unit>
__device__ __forceinline__ void copy_piece(const DispatchArgs& args, const Router& router,
                                           const Payload& payload, int row_bytes, int token,
                                           int piece) {
  const Step& step = args.step;
  const int start = piece * payload.piece_bytes;
  const int units =
      static_cast<uint32_t>(min(payload.piece_bytes, row_bytes - start)) / sizeof(Unit);
  const int pick = router.pick(token);
  const auto* source =
      reinterpret_cast<const Unit*>(payload.source + int64_t{token} * row_bytes + start) + lane();
  Unit data[kUnitsInFlight] = {};
#pragma unroll
  for (int i = 0; i < kUnitsInFlight; ++i) {
    if (i * kWarpSize + lane() < units)
      data[i] = ptx::ld_hinted(source + i * kWarpSize, step.hints[0]);
  }
  const int64_t offset =
      payload.offset + step.row(step.rank, token) * row_bytes + start + lane() * sizeof(Unit);
  router.for_each_destination(pick, [&](int rank) {
    Unit* target = step.peers.at<Unit>(rank, offset);
#pragma unroll
    for (int i = 0; i < kUnitsInFlight; ++i) {
      if (i * kWarpSize + lane() < units)
        ptx::st_hinted(target + i * kWarpSize, data[i], step.hints[1]);
    }
  });
}

// The three ways to send a piece of the widest payload.

struct ThroughRegisters {
  // Few enough that the next kernel can move in beside a small step.
  static constexpr int kRegisters = 56;

  __device__ explicit ThroughRegisters(const Step&) {}
  __device__ void send(const DispatchArgs& args, const Router& router, int token, int piece) {
    const Payload& payload = args.payloads[0];
    const int row_bytes = fixed_or(MOE_A2A_DISPATCH_ROW_BYTES, payload.row_bytes);
    copy_piece<uint4>(args, router, payload, row_bytes, token, piece);
  }
  __device__ void finish() {}
};

// One thread keeps a whole piece in flight to every destination, so few SMs fill the link.
struct ThroughCopyEngine {
  static constexpr int kRegisters = 64;
  Stage stage;

  __device__ explicit ThroughCopyEngine(const Step& step) : stage(step) {}
  __device__ void send(const DispatchArgs& args, const Router& router, int token, int piece) {
    const Step& step = args.step;
    const Payload& payload = args.payloads[0];
    const int row_bytes = fixed_or(MOE_A2A_DISPATCH_ROW_BYTES, payload.row_bytes);
    const int start = piece * payload.piece_bytes;
    const int bytes = min(payload.piece_bytes, row_bytes - start);
    const int pick = router.pick(token);
    stage.fill(payload.source + int64_t{token} * row_bytes + start, bytes);
    const int64_t offset = payload.offset + step.row(step.rank, token) * row_bytes + start;
    router.for_each_destination(
        pick, [&](int rank) { stage.copy_to(step.peers.at(rank, offset), bytes); });
  }
  __device__ void finish() { stage.await_written(); }
};

// A lane takes as many values as fill one 16-byte store: 16 for FP8 and 32 for FP4.
template <class T>
struct Quantizing {
  static constexpr int kRegisters = 64;
  static constexpr int kRun = 16;

  __device__ explicit Quantizing(const Step&) {}

  __device__ void send(const DispatchArgs& args, const Router& router, int token, int piece) {
    const Step& step = args.step;
    const Payload& payload = args.payloads[0];
    const Quantizer& quantizer = args.quantizer;
    const int vectors = payload.row_bytes / kVectorBytes, vector = piece * kWarpSize + lane();
    const bool live = vector < vectors;
    const int64_t index = int64_t{token} * vectors + (live ? vector : 0);
    const int pick = router.pick(token);
    const int64_t row = step.row(step.rank, token);

    // `scale` speaks for kLanes lanes, and the first of them stores it.
    const auto send_with = [&](uint4 values, auto scale, int lanes) {
      using Scale = decltype(scale);
      const int64_t values_offset = payload.offset + (row * vectors + vector) * kVectorBytes;
      const int64_t scale_offset =
          args.scales_offset + quantizer.scales.offset(row, vector / lanes * sizeof(Scale));
      router.for_each_destination(pick, [&](int rank) {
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
    unpack_run(source[2 * index], source[2 * index + 1], run);
    if (quantizer.format == Format::kMxfp8) {
      const auto block = formats::quantize_mxfp8(run);
      send_with(block.values, block.scale, formats::kMxBlockSize / kRun);
    } else {
      const auto block = formats::quantize_block_fp8(run);
      send_with(block.values, block.scale, formats::kBlockFp8Size / kRun);
    }
  }

  __device__ void finish() {}

  __device__ static void unpack_run(uint4 low, uint4 high, float (&run)[kRun]) {
    float halves[2][kRun / 2];
    formats::unpack<T>(low, halves[0]);
    formats::unpack<T>(high, halves[1]);
    memcpy(run, halves, sizeof(halves));
  }
};

template <class Sender>
__device__ __forceinline__ void send_rows(const DispatchArgs& args) {
  const Step& step = args.step;
  const Router router(args);
  Sender sender(step);
  const Share share = packed_share();
  for (int task = share.first; task < step.tokens * step.pieces.value; task += share.stride) {
    const auto [token, piece] = step.pieces.divide(task);
    // The slot after the last payload begins where the row ends, so payloads[1] always exists.
    if (piece < args.payloads[1].first && args.payloads[0].unit == kVectorBytes) {
      sender.send(args, router, token, piece);
      continue;
    }
    const Payload& payload = payload_holding(args, piece, 0, args.payload_count);
    const int part = piece - payload.first;
    if (payload.unit == kVectorBytes) {
      copy_piece<uint4>(args, router, payload, payload.row_bytes, token, part);
    } else if (payload.unit == 4) {
      copy_piece<uint32_t>(args, router, payload, payload.row_bytes, token, part);
    } else {
      copy_piece<uint8_t>(args, router, payload, payload.row_bytes, token, part);
    }
  }
  sender.finish();
}

template <class Sender>
__global__ void __maxnreg__(Sender::kRegisters)
    fence_dispatch(const __grid_constant__ DispatchArgs args) {
  enter_grid(args);
  const Step& step = args.step;
  const DispatchHandshake handshake(args);
  if (step.sends) {
    if (is_control_warp()) {
      if (is_first_block()) handshake.open(kFence);
      if (is_last_block()) send_statistics(args, handshake);
    } else {
      send_rows<Sender>(args);
    }
    __syncthreads();  // The release below then covers the workers' stores.
    if (is_control_warp()) {
      handshake.release(blockIdx.x);
    } else {
      announce_routes(args, handshake, spread_share(workers() - 1 - worker()));
    }
  }
  if (step.waits) {
    if (!is_control_warp()) {
      receive_routes(args, spread_share());
    } else if (!is_first_block() || handshake.await_headers()) {
      handshake.acquire(blockIdx.x);
    }
  }
}

const Registered registered[] = {
    {"fence_dispatch", fence_dispatch<ThroughRegisters>},
    {"fence_dispatch_bulk", fence_dispatch<ThroughCopyEngine>},
    {"fence_dispatch_quantizing_bfloat16", fence_dispatch<Quantizing<__nv_bfloat16>>},
    {"fence_dispatch_quantizing_float16", fence_dispatch<Quantizing<__half>>},
};

}  // namespace
}  // namespace moe_a2a
