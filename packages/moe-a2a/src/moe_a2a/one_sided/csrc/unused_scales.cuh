// A GEMM reads scales in whole tiles, so the receiver zeroes each byte that no source writes.
#pragma once

#include "warps.cuh"

namespace moe_a2a {

// Zeroes a row of the received scales from byte `first` to its padded end, with a whole warp.
__device__ __forceinline__ void clear_scales(const DispatchArgs& args, int row, int first) {
  const ScaleMatrix& matrix = args.quantizer.scales;
  const auto at = [&](int byte) {
    return args.step.local(args.scales_offset + matrix.offset(row, byte));
  };
  const int first_word = ceil_div(first, 4);
  if (first + lane() < 4 * first_word) *at(first + lane()) = 0;
#pragma unroll 1
  for (int word = first_word + lane(); 4 * word < matrix.row_bytes; word += kWarpSize) {
    *reinterpret_cast<uint32_t*>(at(4 * word)) = 0;
  }
}

// Follows receive_routes, in the same warps and with the same share.
__device__ __forceinline__ void clear_unused_scales(const DispatchArgs& args, Share share) {
  const Step& step = args.step;
  const ScaleMatrix& matrix = args.quantizer.scales;
  if (matrix.layout == static_cast<int32_t>(formats::ScaleLayout::kLinear)) return;
  __syncwarp();
  const int words = ceil_div(step.rows.value, kGroupTokens) * step.ranks();
  for (int word = share.first; word < words; word += share.stride) {
    const int source = word % step.ranks(), first = word / step.ranks() * kGroupTokens;
    const uint32_t present = *step.present(source, first / kGroupTokens);
#pragma unroll 1
    for (int token = first; token < min(first + kGroupTokens, step.rows.value); ++token) {
      const bool arrives = present >> (token - first) & 1;
      clear_scales(args, step.row(source, token), arrives ? matrix.row_bytes : 0);
    }
  }
  const int rows = step.ranks() * step.rows.value;
  for (int row = rows + reversed(share).first; row < matrix.padded_rows; row += share.stride) {
    clear_scales(args, row, 0);
  }
}

}  // namespace moe_a2a
