// The last step of combine: adds up the rows that came back for each token. They lie in rank
// order; the sum is FP32, starts from +0.0 and is rounded once. A failed workspace gives NaN.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "workspace.cuh"

namespace two_sided {

constexpr int kSumThreads = 256;

struct SumArgs {
  Watchdog watchdog;
  const void* returned;    // [tokens, returns_per_token, hidden]
  const int32_t* fan_out;  // [tokens]: how many of those rows hold a result.
  void* output;            // [tokens, hidden]
  int32_t tokens;
  int32_t returns_per_token;
  int32_t hidden;
};

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Values {
  T at[kWidth];
};

// A block takes a token, and a thread kWidth of its columns.
template <class T, int kWidth>
__global__ void __launch_bounds__(kSumThreads) sum_returns(const __grid_constant__ SumArgs args) {
  constexpr int kLoadsInFlight = 4;
  using Piece = Values<T, kWidth>;
  ptx::wait_for_prior_grids();
  ptx::launch_dependent_grids();
  const int64_t token = blockIdx.x, row_pieces = args.hidden / kWidth;
  const Piece* rows =
      static_cast<const Piece*>(args.returned) + token * args.returns_per_token * row_pieces;
  const int count = args.fan_out[token];
  const float start = args.watchdog.has_tripped() ? nanf("") : 0.0f;
  for (int column = threadIdx.x; column < row_pieces; column += kSumThreads) {
    float sums[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = start;
    for (int first = 0; first < count; first += kLoadsInFlight) {
      Piece pieces[kLoadsInFlight];
#pragma unroll
      for (int row = 0; row < kLoadsInFlight; ++row) {
        if (first + row < count) pieces[row] = rows[(first + row) * row_pieces + column];
      }
#pragma unroll
      for (int row = 0; row < kLoadsInFlight; ++row) {
        if (first + row >= count) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] += static_cast<float>(pieces[row].at[i]);
      }
    }
    Piece result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.at[i] = static_cast<T>(sums[i]);
    static_cast<Piece*>(args.output)[token * row_pieces + column] = result;
  }
}

}  // namespace two_sided
