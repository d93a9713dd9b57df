// What becomes of a tile's sums: the first GEMM's are blocks of each row's activation, and the
// second's go to the ranks whose tokens they are.
#pragma once

#include "staging.cuh"

namespace moe_a2a::one_launch {

// One block of the activations of a tile's rows.
template <class P>
class InnerBlock {
 public:
  __device__ InnerBlock(const Args& args, const Tile& tile, int block)
      : args_(args), bank_(tile.bank(args)), rows_(tile.rows), room_(tile.room), block_(block) {}

  __device__ __forceinline__ int rows() const { return rows_; }
  __device__ __forceinline__ int values_left() const {
    return bank_.intermediate - block_ * kBlock;
  }

  __device__ __forceinline__ char* of_row(int row) const {
    return start_of(row) + block_ * P::Rows::kLines * kLineBytes;
  }

  template <class Piece>
  __device__ __forceinline__ void store(int row, int index, Piece piece) const {
    if (row < rows_) reinterpret_cast<Piece*>(of_row(row))[index] = piece;
  }

  __device__ __forceinline__ void store_scale(int row, float scale) const {
    if (row < rows_) reinterpret_cast<float*>(start_of(row) + bank_.intermediate)[block_] = scale;
  }

 private:
  __device__ __forceinline__ char* start_of(int row) const {
    return args_.local(int64_t{inner_line(bank_, room_, row)} * kLineBytes);
  }

  const Args& args_;
  const Bank& bank_;
  const int rows_, room_, block_;
};

// In these, value(i) is the activation at index i of a half of Sums.

template <class P, class Value>
__device__ __forceinline__ void store_narrow_fp8(const InnerBlock<P>& block, Value value,
                                                 float gain) {
  const auto stage = [&](int eight, int staged_row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* row = reinterpret_cast<float*>(shared().staged[staged_row + lane() % 4 * 2 + i % 2]);
      row[warp() * 16 + i / 2 * 8 + lane() / 4] = value(4 * eight + i);
    }
  };
  transpose_to_warps<P::kNarrowRows>(uniform(block.rows()), stage, [&](int row, uint4 vector) {
    float values[4];
    formats::unpack<float>(vector, values);
    const uint32_t largest = __float_as_uint(formats::shared_amax(values, 1));
    const auto [scale, inverse] =
        BlockScale::roughly(__uint_as_float(__reduce_max_sync(kWholeWarp, largest)));
    block.store(row, P::Rows::place_of(lane()), formats::to_scaled_e4m3(values, inverse));
    if (lane() == 0) block.store_scale(row, gain * scale);
  });
}

template <class P, class Value>
__device__ __forceinline__ void store_wide_fp8(const InnerBlock<P>& block, Value value,
                                               float gain) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    float values[kBlock / 4];
#pragma unroll
    for (int i = 0; i < kBlock / 4; ++i) values[i] = value(i / 2 * 4 + which * 2 + i % 2);
    const auto [scale, inverse] = BlockScale::roughly(formats::shared_amax(values, 4));
#pragma unroll
    for (int eight = 0; eight < kBlock / 8; ++eight) {
      uint4* vector = staged_by_warp<kLineVectors>(lane() / 4, eight / 2);
      reinterpret_cast<uint16_t*>(vector)[eight % 2 * 4 + lane() % 4] =
          formats::to_e4m3_pair(values[2 * eight] * inverse, values[2 * eight + 1] * inverse);
    }
    if (lane() % 4 == 0) block.store_scale(wide_row(which), gain * scale);
    unstage<kLineVectors>(which,
                          [&](int row, int index, uint4 codes) { block.store(row, index, codes); });
  }
}

template <class P, class Value>
__device__ __forceinline__ void store_narrow_bf16(const InnerBlock<P>& block, Value value) {
  using Rows = typename P::Rows;
  const int own_row = threadIdx.x / kBlockLanes;
  const auto stage = [&](int eight, int staged_row) {
    uint4* row = shared().staged[staged_row + lane() / 16 * 8 + lane() % 8];
    const auto pair = [&](int i) { return pair_at(value, 4 * eight + 2 * i); };
    ptx::store_transposed(row + 2 * warp() + lane() / 8 % 2, {pair(0), pair(1), pair(2), pair(3)});
  };
  const auto fetch = [&] {
    uint4 octets[Rows::kOctets];
#pragma unroll
    for (int i = 0; i < Rows::kOctets; ++i) octets[i] = shared().staged[own_row][Rows::octet(i)];
    return Rows::encode(octets, block.values_left());
  };
  const auto store = [&](int first, const Encoded<Rows::kLines>& encoded) {
    if (first + own_row < block.rows()) store_block(block.of_row(first + own_row), encoded);
  };
  transpose<P::kNarrowRows, 16>(uniform(block.rows()), stage, fetch, store);
}

template <class P, class Value>
__device__ __forceinline__ void store_wide_bf16(const InnerBlock<P>& block, Value value) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    pass_wide_bf16(which, value,
                   [&](int row, int index, uint4 vector) { block.store(row, index, vector); });
  }
}

// Gate and up round to BF16, as between separate GEMMs. With no gate, each box makes a block.
template <class P, bool kIsWide>
__device__ __forceinline__ void activate(const Args& args, const Tile& tile, const Sums& sums,
                                         float gain) {
  constexpr int kBlocks = kIsGated ? 1 : 2;
#pragma unroll
  for (int box = 0; box < kBlocks; ++box) {
    const InnerBlock<P> block(args, tile, tile.column * kBlocks + box);
    if (box > 0 && uniform(block.values_left()) <= 0) break;
    const auto value = [&](int i) {
      const uint32_t pair = to_bfloat16_pair(sums[0][i], sums[kIsGated ? 1 : box][i]);
      const float result = args.activation.apply<kActivation>(__uint_as_float(pair << 16),
                                                              __uint_as_float(pair & 0xffff0000u));
      return P::kIsFp8 ? result : gain * result;
    };
    if constexpr (P::kIsFp8) {
      kIsWide ? store_wide_fp8(block, value, gain) : store_narrow_fp8(block, value, gain);
    } else {
      kIsWide ? store_wide_bf16(block, value) : store_narrow_bf16(block, value);
    }
  }
}

// Where the results of a tile's rows go.
class Homes {
 public:
  __device__ Homes(const Args& args, const Tile& tile)
      : args_(args), tile_(tile), rows_(tile.rows), column_(tile.column) {}

  __device__ __forceinline__ int rows() const { return rows_; }

  // One of the 32 vectors that the tile has of a row.
  __device__ __forceinline__ void send(int row, int index, uint4 vector) const {
    const uint32_t home = tile_.homes[row], row_vectors = args_.shape.hidden / 8;
    const uint32_t column = column_ * kWarpSize + index;
    uint4* results = args_.peers.at<uint4>(home >> kOwnerShift, args_.regions.results);
    if (row >= rows_ || column >= row_vectors) return;
    results[uint64_t{home % (1 << kOwnerShift)} * row_vectors + column] = vector;
  }

 private:
  const Args& args_;
  const Tile& tile_;
  const int rows_, column_;
};

template <class P>
__device__ __forceinline__ void send_narrow(const Homes& homes, const Sums& sums) {
  const int vector = warpgroup() * 16 + lane() / 16 * 8 + warp() % 4 * 2 + lane() / 8 % 2;
  const auto stage = [&](int eight, int staged_row) {
    const auto pair = [&](int half, int i) {
      return to_bfloat16_pair(sums[half][4 * eight + i], sums[half][4 * eight + i + 1]);
    };
    ptx::store_transposed(&shared().staged[staged_row + lane() % 8][vector],
                          {pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)});
  };
  transpose_to_warps<P::kNarrowRows>(uniform(homes.rows()), stage, [&](int row, uint4 staged) {
    homes.send(row, lane(), staged);
  });
}

__device__ __forceinline__ void send_wide(const Homes& homes, const Sums& sums) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const int which = part / 2, half = part % 2;
    pass_wide_bf16(
        which, [&](int i) { return sums[half][i]; },
        [&](int row, int index, uint4 vector) {
          homes.send(row, half * kBlock / 8 + index, vector);
        });
  }
}

}  // namespace moe_a2a::one_launch
