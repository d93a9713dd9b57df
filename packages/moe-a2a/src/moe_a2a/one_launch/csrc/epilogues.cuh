// What becomes of a tile's sums. They lie transposed in the registers, so they pass through shared
// memory, 32 rows at a time, and each warp then stores whole rows.
#pragma once

#include <cfloat>

#include "gemm.cuh"

namespace moe_a2a::one_launch {

// Calls stage(eight, staged_row) for each eight rows, and then store(row, vector) with this lane's
// part of a row.
template <class Stage, class Store>
__device__ __forceinline__ void transpose(int rows, Stage stage, Store store) {
#pragma unroll
  for (int first = 0; first < kTileRows; first += kStagedRows) {
    if (first >= rows) break;
    sync_math_warps();
#pragma unroll
    for (int row = 0; row < kStagedRows; row += 8) stage((first + row) / 8, row);
    sync_math_warps();
    uint4 vectors[kStagedRows / kMathWarps];
#pragma unroll
    for (int i = 0; i < kStagedRows / kMathWarps; ++i) {
      vectors[i] = shared().staged[i * kMathWarps + warp()][lane()];
    }
#pragma unroll
    for (int i = 0; i < kStagedRows / kMathWarps; ++i) {
      store(first + i * kMathWarps + warp(), vectors[i]);
    }
  }
}

__device__ __forceinline__ uint32_t to_bfloat16_pair(float low, float high) {
  return formats::bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Gate and up round to BF16, as between separate GEMMs. The tile is one block of the activation.
__device__ __forceinline__ void activate_and_quantize(const Args& args, const Tile& tile,
                                                      const Sums& sums, float gain) {
  const auto stage = [&](int eight, int staged_row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = to_bfloat16_pair(sums[0][4 * eight + i], sums[1][4 * eight + i]);
      float* row = reinterpret_cast<float*>(shared().staged[staged_row + lane() % 4 * 2 + i % 2]);
      row[warp() * 16 + i / 2 * 8 + lane() / 4] =
          args.activation(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
    }
  };
  const int rows = tile.rows, unit = tile.unit, column = tile.column;
  transpose(rows, stage, [&](int row, uint4 vector) {
    float values[4];
    formats::unpack<float>(vector, values);
    const uint32_t largest = __float_as_uint(formats::shared_amax(values, 1));
    const float scale =
        __uint_as_float(__reduce_max_sync(kWholeWarp, largest)) * (1 / formats::kE4m3Max);
    const uint32_t codes =
        formats::to_scaled_e4m3(values, scale >= FLT_MIN ? __fdividef(1.0f, scale) : 0.0f);
    char* target = args.local(int64_t{inner_line(args, unit, row)} * kLineBytes);
    if (row >= rows) return;
    reinterpret_cast<uint32_t*>(target + column * kBlock)[lane()] = codes;
    if (lane() == 0)
      reinterpret_cast<float*>(target + args.shape.intermediate)[column] = gain * scale;
  });
}

// Each row goes to the rank whose token it is, in 512 bytes a warp.
__device__ __forceinline__ void send_results(const Args& args, const Tile& tile, const Sums& sums) {
  const int staged_vector = warpgroup() * 16 + lane() / 16 * 8 + warp() % 4 * 2 + lane() / 8 % 2;
  const auto stage = [&](int eight, int staged_row) {
    const auto pair = [&](int half, int i) {
      return to_bfloat16_pair(sums[half][4 * eight + i], sums[half][4 * eight + i + 1]);
    };
    ptx::store_transposed(&shared().staged[staged_row + lane() % 8][staged_vector],
                          {pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)});
  };
  const int rows = tile.rows, row_vectors = args.shape.hidden / 8;
  const int column = tile.column * kWarpSize + lane();
  transpose(rows, stage, [&](int row, uint4 vector) {
    const uint32_t home = tile.homes[row];
    uint4* results = args.peers.at<uint4>(home >> kOwnerShift, args.regions.results);
    if (row >= rows || column >= row_vectors) return;
    results[int64_t{home % (1 << kOwnerShift)} * row_vectors + column] = vector;
  });
}

}  // namespace moe_a2a::one_launch
