"""The grouped GEMM of CPU ranks, in which a row has the same bits in any batch.

A BLAS orders its sums by the shape and the thread count. The result here is defined without it:
the FP64 sum of the exact products from first to last, rounded to BF16. An FP64 BLAS comes within a
known margin of that sum, so nearly always both round alike. The few outputs that lie within the
margin of a rounding boundary are summed again, in order. Neither autocast nor the caller's matmul
precision applies to FP64.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vector_norm

from mnnvl_memory import formats
from mnnvl_memory.sizes import ceil_div, round_up

from ._formats import Matrices

# So many weights are widened at a time, which keeps them in the cache.
_TILE_VALUES = 1 << 17
# A sum of n terms is off by at most n · 2^-53 of their absolute sum, in any order. This allows for
# two such sums, twice over.
_MARGIN_PER_TERM = 2.0**-51


def multiply_on_host(
    matrices: Matrices, rows: Tensor, row_scales: Tensor | None, offsets: Tensor
) -> Tensor:
    columns, depth = matrices.values.shape[1], rows.shape[1]
    output = rows.new_empty(len(rows), columns, dtype=torch.bfloat16)
    width = round_up(ceil_div(_TILE_VALUES, depth), formats.BLOCK_FP8_SIZE)
    widened = rows.new_empty(min(width, columns), depth, dtype=torch.float64)
    ends = offsets.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end:
            continue
        left = rows[start:end]
        if row_scales is not None:
            left = formats.dequantize_block_fp8(left, row_scales[start:end])
        left = left.double()
        reach = vector_norm(left, dim=1) * (depth * _MARGIN_PER_TERM)
        for first in range(0, columns, width):
            tile = slice(first, first + width)
            bias = None if matrices.bias is None else matrices.bias[expert, tile, None]
            right = widened[: columns - first].copy_(matrices.dequantize(expert, tile))
            output[start:end, tile] = _rounded_product(left, reach, right, bias).T
    return output


def _rounded_product(left: Tensor, reach: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`[columns, rows]`, which is the faster way round for a few rows."""

    def rounded(sums: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        return (sums if bias is None else sums + bias[columns]).bfloat16()

    sums = right @ left.T
    # The product of two norms bounds the absolute sum. No order changes an infinity or a NaN.
    margin = (vector_norm(right, dim=1, keepdim=True) * reach).nan_to_num_(0, 0)
    result = rounded(sums + margin)
    if (in_doubt := rounded(sums - margin) < result).any():
        for places in in_doubt.nonzero().split(ceil_div(_TILE_VALUES, left.shape[1])):
            column, row = places.unbind(1)
            in_order = (left[row] * right[column]).cumsum(1)[:, -1:]
            result[column, row] = rounded(in_order, column)[:, 0]
    return result
