// Quantises the normalised row and stores values and scales.
#pragma once

#include "row_team.cuh"

namespace allreduce {

// Unlike fmaxf, this keeps a NaN.
__device__ __forceinline__ float at_least(float value, float floor) {
  return value < floor ? floor : value;
}

__device__ __forceinline__ float row_fp8_scale(float amax) {
  return at_least(amax / formats::kE4m3Max, 1.0f / (512.0f * formats::kE4m3Max));
}

template <int N>
struct QuantizedRow {
  const NormOperands& out;
  const Plan& plan;
  int row;
  float scale;  // The row's own for kRowFp8, else the caller's.

  // Whole warps call this. Lanes past the end of the row bring zeros.
  __device__ __forceinline__ void store(int column, float (&values)[N]) const {
    switch (out.quantizer) {
      case Quantizer::kStaticFp8:
        return store_values(column, formats::quantize_fp8(values, 1.0f / scale));
      case Quantizer::kRowFp8:
#pragma unroll
        for (float& value : values) value /= scale;
        if (column == 0) reinterpret_cast<float*>(out.scale_out)[row] = scale;
        return store_values(column, formats::to_e4m3(values));
      case Quantizer::kGroupFp8:
        return store_group(column, values);
      case Quantizer::kNvfp4:
        return store_block<formats::kNvfp4BlockSize>(column,
                                                     formats::quantize_nvfp4(values, scale));
      case Quantizer::kMxfp8:
        return store_block<formats::kMxBlockSize>(column, formats::quantize_mxfp8(values));
      default:
        return;
    }
  }

  template <class Codes>
  __device__ __forceinline__ void store_values(int column, Codes codes) const {
    if (column >= plan.vectors) return;
    reinterpret_cast<Codes*>(out.quant_out)[int64_t{row} * plan.vectors + column] = codes;
  }

  template <int kBlockSize, class Quantized>
  __device__ __forceinline__ void store_block(int column, Quantized block) const {
    constexpr int kLanes = kBlockSize / N;
    store_values(column, block.values);
    if (column >= plan.vectors || column % kLanes != 0) return;
    out.scale_out[formats::scale_offset(out.layout, row, column / kLanes, plan.vectors / kLanes)] =
        block.scale;
  }

  // Four groups' exponents share a word, and words are column-major with rows padded to four.
  __device__ __forceinline__ void store_group(int column, const float (&values)[N]) const {
    const int lanes = out.group_size / N;
    const uint8_t exponent =
        formats::to_e8m0(at_least(formats::shared_amax(values, lanes) / formats::kE4m3Max, 1e-10f));
    store_values(column, formats::to_scaled_e4m3(values, formats::inverse_of_e8m0(exponent)));
    if (column >= plan.vectors || (column & (lanes - 1)) != 0) return;
    const int shift = __ffs(lanes) - 1;
    const int group = column >> shift, groups = plan.vectors >> shift;
    const int padded_rows = ceil_div(plan.rows, 4) * 4;
    uint8_t* word = out.scale_out + (int64_t{group / 4} * padded_rows + row) * 4;
    word[group % 4] = exponent;
    if (group == groups - 1) {
#pragma unroll 1
      for (int byte = group % 4 + 1; byte < 4; ++byte) word[byte] = 0;
    }
    // The last column's padding would lie beyond the tensor.
    if (row == plan.rows - 1 && group / 4 < (groups - 1) / 4) {
#pragma unroll 1
      for (int below = 1; row + below < padded_rows; ++below) word[below * 4 + group % 4] = 0;
    }
  }
};

}  // namespace allreduce
