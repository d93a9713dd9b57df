// A token's output: its picks' rows under the router's weights, in FP32 and in the order of picks.
// The shared expert's row comes last.
#pragma once

#include "routes.cuh"

namespace moe_a2a::one_launch {

// Each math warp takes a run of pieces of rows. Its first token's picks load while it is created.
class Summer {
 public:
  __device__ explicit Summer(const Args& args)
      : args_(args), row_vectors_(args.shape.hidden / 8), pieces_(ceil_div(row_vectors_, kPiece)) {
    const uint32_t tasks = args.picks.tokens * pieces_, warps = gridDim.x * kMathWarps;
    const uint32_t each = tasks / warps, more = tasks % warps,
                   own = warp() * gridDim.x + blockIdx.x;
    const uint32_t first = own * each + min(own, more);
    left_ = each + (own < more), token_ = first / pieces_, piece_ = first % pieces_;
    if (left_ > 0) load_picks();
  }

  // A round that has failed gives NaN.
  __device__ __forceinline__ void run(bool is_sound) {
#pragma unroll 1
    for (; left_ > 0; --left_, ++piece_) {
      if (piece_ == pieces_) piece_ = 0, ++token_, load_picks();
      float sums[kParts][8] = {};
      const WeightedRow of_shared = load_shared();
#pragma unroll 1
      for (int first = 0; first < args_.picks.top_k && is_sound; first += kAtOnce) add(sums, first);
      if (kHasSharedExpert) add_row(sums, of_shared.vectors, of_shared.weight);
      uint4* output = reinterpret_cast<uint4*>(args_.output) + int64_t{token_} * row_vectors_;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (column(part) >= row_vectors_) break;
        output[column(part)] =
            is_sound ? formats::pack<__nv_bfloat16>(sums[part]) : uint4{~0u, ~0u, ~0u, ~0u};
      }
    }
  }

 private:
  static constexpr int kParts = 2, kPiece = kParts * kWarpSize, kAtOnce = 8;

  struct WeightedRow {
    uint4 vectors[kParts];
    float weight;
  };

  __device__ __forceinline__ int column(int part) const {
    return piece_ * kPiece + part * kWarpSize + lane();
  }

  __device__ __forceinline__ void load_picks() {
    const int top_k = args_.picks.top_k;
    const float weight = args_.router_weights[token_ * top_k + min(lane(), top_k - 1)];
    const bool is_served = routes_of(args_, token_).rank >= 0;
    served_ = __ballot_sync(kWholeWarp, is_served);
    weight_ = is_served ? weight : 0.0f;
  }

  __device__ __forceinline__ void add(float (&sums)[kParts][8], int first) const {
    const uint4* rows = args_.local<uint4>(args_.regions.results) +
                        int64_t{token_ * args_.shape.most_picks + first} * row_vectors_;
    uint4 vectors[kAtOnce][kParts] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (served_ >> first >> i & 1 && column(part) < row_vectors_) {
          vectors[i][part] = ptx::ld_evict_first(rows + i * row_vectors_ + column(part));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      add_row(sums, vectors[i], __shfl_sync(kWholeWarp, weight_, first + i));
    }
  }

  __device__ __forceinline__ WeightedRow load_shared() const {
    WeightedRow row = {};
    if constexpr (kHasSharedExpert) {
      const uint4* vectors = args_.local<uint4>(args_.regions.results) +
                             int64_t{shared_result(args_.shape, token_)} * row_vectors_;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        row.vectors[part] = ptx::ld_evict_first(vectors + min(column(part), row_vectors_ - 1));
      }
      row.weight = args_.shared_weights == nullptr ? 1.0f : args_.shared_weights[token_];
    }
    return row;
  }

  __device__ __forceinline__ static void add_row(float (&sums)[kParts][8],
                                                 const uint4 (&vectors)[kParts], float weight) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float values[8];
      formats::unpack<__nv_bfloat16>(vectors[part], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[part][j] = fmaf(weight, values[j], sums[part][j]);
    }
  }

  const Args& args_;
  const int row_vectors_, pieces_;
  int left_, token_, piece_;
  uint32_t served_ = 0;
  float weight_ = 0;  // Lane k has that of pick k.
};

}  // namespace moe_a2a::one_launch
