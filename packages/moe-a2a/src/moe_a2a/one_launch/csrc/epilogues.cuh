// What becomes of a tile's sums: the first GEMM's are one block of each row's activation, and the
// second's go to the ranks whose tokens they are. They pass through shared memory, so that every
// store is 128 bytes or more of one row.
#pragma once

#include "gemm.cuh"
#include "quantize.cuh"

namespace moe_a2a::one_launch {

__device__ __forceinline__ uint32_t to_bfloat16_pair(float low, float high) {
  return formats::bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Gate and up round to BF16, as between separate GEMMs.
__device__ __forceinline__ float activate(const Args& args, const Sums& sums, int i) {
  const uint32_t pair = to_bfloat16_pair(sums[0][i], sums[1][i]);
  return args.activation.apply<ActivationKind::kSwiGlu>(__uint_as_float(pair << 16),
                                                        __uint_as_float(pair & 0xffff0000u));
}

__device__ __forceinline__ uint32_t rounded_pair(const Sums& sums, int half, int i) {
  return to_bfloat16_pair(sums[half][i], sums[half][i + 1]);
}

// Where a tile's rows go.
class Targets {
 public:
  __device__ Targets(const Args& args, const Tile& tile)
      : args_(args), tile_(tile), rows_(tile.rows), unit_(tile.unit), column_(tile.column) {}

  __device__ __forceinline__ int rows() const { return rows_; }

  template <class Codes>
  __device__ __forceinline__ void store_codes(int row, int index, Codes codes) const {
    if (row < rows_) reinterpret_cast<Codes*>(inner(row) + column_ * kBlock)[index] = codes;
  }

  __device__ __forceinline__ void store_scale(int row, float scale) const {
    if (row >= rows_) return;
    reinterpret_cast<float*>(inner(row) + args_.shape.intermediate)[column_] = scale;
  }

  // One of the 32 vectors that the tile has of a row.
  __device__ __forceinline__ void send_result(int row, int index, uint4 vector) const {
    const uint32_t home = tile_.homes[row], row_vectors = args_.shape.hidden / 8;
    const uint32_t column = column_ * kWarpSize + index;
    uint4* results = args_.peers.at<uint4>(home >> kOwnerShift, args_.regions.results);
    if (row >= rows_ || column >= row_vectors) return;
    results[uint64_t{home % (1 << kOwnerShift)} * row_vectors + column] = vector;
  }

 private:
  __device__ __forceinline__ char* inner(int row) const {
    return args_.local(int64_t{inner_line(args_, unit_, row)} * kLineBytes);
  }

  const Args& args_;
  const Tile& tile_;
  const int rows_, unit_, column_;
};

// A narrow tile's rows are spread over all math warps. This calls stage(eight, staged_row) for each
// eight rows, and then store(row, vector) with this lane's part of a row.
template <class Stage, class Store>
__device__ __forceinline__ void transpose(int rows, Stage stage, Store store) {
  sync_math_warps();
#pragma unroll
  for (int first = 0; first < kNarrowRows; first += kStagedRows) {
    if (first >= rows) break;
#pragma unroll
    for (int row = 0; row < kStagedRows; row += 8) {
      if (first + row < rows) stage((first + row) / 8, row);
    }
    sync_math_warps();
    uint4 vectors[kStagedRows / kMathWarps];
#pragma unroll
    for (int i = 0; i < kStagedRows / kMathWarps; ++i) {
      vectors[i] = shared().staged[i * kMathWarps + warp()][lane()];
    }
    sync_math_warps();
#pragma unroll
    for (int i = 0; i < kStagedRows / kMathWarps; ++i) {
      if (first + i * kMathWarps < rows) store(first + i * kMathWarps + warp(), vectors[i]);
    }
  }
}

__device__ __forceinline__ void activate_narrow(const Args& args, const Targets& targets,
                                                const Sums& sums, float gain) {
  const auto stage = [&](int eight, int staged_row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* row = reinterpret_cast<float*>(shared().staged[staged_row + lane() % 4 * 2 + i % 2]);
      row[warp() * 16 + i / 2 * 8 + lane() / 4] = activate(args, sums, 4 * eight + i);
    }
  };
  transpose(uniform(targets.rows()), stage, [&](int row, uint4 vector) {
    float values[4];
    formats::unpack<float>(vector, values);
    const uint32_t largest = __float_as_uint(formats::shared_amax(values, 1));
    const auto [scale, inverse] =
        BlockScale::roughly(__uint_as_float(__reduce_max_sync(kWholeWarp, largest)));
    targets.store_codes(row, lane(), formats::to_scaled_e4m3(values, inverse));
    if (lane() == 0) targets.store_scale(row, gain * scale);
  });
}

__device__ __forceinline__ void send_narrow(const Targets& targets, const Sums& sums) {
  const int vector = warpgroup() * 16 + lane() / 16 * 8 + warp() % 4 * 2 + lane() / 8 % 2;
  const auto stage = [&](int eight, int staged_row) {
    ptx::store_transposed(&shared().staged[staged_row + lane() % 8][vector],
                          {rounded_pair(sums, 0, 4 * eight), rounded_pair(sums, 0, 4 * eight + 2),
                           rounded_pair(sums, 1, 4 * eight), rounded_pair(sums, 1, 4 * eight + 2)});
  };
  transpose(uniform(targets.rows()), stage,
            [&](int row, uint4 staged) { targets.send_result(row, lane(), staged); });
}

// In a wide tile a warp has whole rows, so it needs no other warp. It stages eight rows at a time,
// with their vectors swizzled against bank conflicts.
template <int kRowVectors>
__device__ __forceinline__ uint4* staged_by_warp(int row, int vector) {
  return shared().staged[warp() * (kStagedRows / kMathWarps)] + row * kRowVectors + (vector ^ row);
}

// Calls store(row, index, vector) for what the warp has just staged.
template <int kRowVectors, class Store>
__device__ __forceinline__ void unstage(int which, Store store) {
  constexpr int kAtOnce = kWarpSize / kRowVectors;
  const int row = lane() / kRowVectors, index = lane() % kRowVectors;
  uint4 vectors[8 / kAtOnce];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8 / kAtOnce; ++i) {
    vectors[i] = *staged_by_warp<kRowVectors>(i * kAtOnce + row, index);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8 / kAtOnce; ++i) {
    store(warp() * 16 + which * 8 + i * kAtOnce + row, index, vectors[i]);
  }
}

__device__ __forceinline__ void activate_wide(const Args& args, const Targets& targets,
                                              const Sums& sums, float gain) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    float values[kBlock / 4];
#pragma unroll
    for (int i = 0; i < kBlock / 4; ++i)
      values[i] = activate(args, sums, i / 2 * 4 + which * 2 + i % 2);
    const auto [scale, inverse] = BlockScale::roughly(formats::shared_amax(values, 4));
#pragma unroll
    for (int eight = 0; eight < kBlock / 8; ++eight) {
      uint4* vector = staged_by_warp<kLineVectors>(lane() / 4, eight / 2);
      reinterpret_cast<uint16_t*>(vector)[eight % 2 * 4 + lane() % 4] =
          formats::to_e4m3_pair(values[2 * eight] * inverse, values[2 * eight + 1] * inverse);
    }
    if (lane() % 4 == 0) targets.store_scale(wide_row(which), gain * scale);
    unstage<kLineVectors>(
        which, [&](int row, int index, uint4 codes) { targets.store_codes(row, index, codes); });
  }
}

__device__ __forceinline__ void send_wide(const Targets& targets, const Sums& sums) {
  constexpr int kRowVectors = kBlock / 8;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const int which = part / 2, half = part % 2;
#pragma unroll
    for (int first = 0; first < kRowVectors; first += 4) {
      const auto pair = [&](int i) {
        return rounded_pair(sums, half, 4 * (first + i) + 2 * which);
      };
      ptx::store_matrices(staged_by_warp<kRowVectors>(lane() % 8, first + lane() / 8),
                          {pair(0), pair(1), pair(2), pair(3)});
    }
    unstage<kRowVectors>(which, [&](int row, int index, uint4 vector) {
      targets.send_result(row, half * kRowVectors + index, vector);
    });
  }
}

}  // namespace moe_a2a::one_launch
