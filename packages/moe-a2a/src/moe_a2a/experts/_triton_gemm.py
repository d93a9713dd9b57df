"""The grouped GEMM for what torch's does not take: quantised weights, a bias, and odd sizes.

A fixed grid walks the tiles of the rows in use, which only the device knows. A GEMM has one tile
shape, so a row has the same bits in any batch, and a shape of weights is compiled once.
"""

from __future__ import annotations

import threading

import torch
import triton
import triton.language as tl
from torch import Tensor

from mnnvl_memory.devices import available_sms
from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.sizes import ceil_div

from ._formats import Matrices
from ._triton_products import direct_product, widened_product

_BLOCKS_PER_SM = 2
# Their tensor cores take 128 rows on the left, and stand half idle with 64.
_TALL_GENERATIONS = (10,)
_one_launch_at_a_time = threading.Lock()  # Ranks may be threads, and a first launch compiles.


@triton.jit  # type: ignore[untyped-decorator]
def multiply(  # type: ignore[no-untyped-def]
    rows,
    row_scales,
    offsets,
    output,
    weights,
    scales,  # Those that vary along the depth.
    factors,  # The others: one for each column if RUN is 0, else one for each projection.
    bias,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_GROUP: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    TILE_COLUMNS: tl.constexpr = 128  # One block of FP8 weights, with one scale.
    COLUMN_TILES: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    groups = tl.arange(0, triton.next_power_of_2(GROUPS if GROUPS > 32 else 32))
    ends = tl.load(offsets + groups, mask=groups < GROUPS, other=0)
    starts = tl.load(offsets + groups - 1, mask=(groups > 0) & (groups < GROUPS), other=0)
    tiles = (ends - starts + TILE_ROWS - 1) // TILE_ROWS * COLUMN_TILES
    tile_ends = tl.cumsum(tiles, 0)

    for tile in range(tl.program_id(0), tl.sum(tiles, 0), tl.num_programs(0)):
        is_earlier = tile_ends <= tile
        group = tl.sum(is_earlier.to(tl.int32), 0)
        within = tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)
        start = tl.load(offsets + group - 1, mask=group > 0, other=0)
        end = tl.load(offsets + group)
        # Rows vary fastest, so blocks that run together read the same weights.
        row_tiles = (end - start + TILE_ROWS - 1) // TILE_ROWS
        column_tile = within // row_tiles
        row = (start + within % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
        column = column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        matrix_row = group.to(tl.int64) * COLUMNS + column
        has_row, has_column = row < end, column < COLUMNS

        if rows.dtype == weights.dtype:
            block_row = group * COLUMN_TILES + column_tile
            total = direct_product(
                rows, row_scales, row, has_row, weights, scales, block_row, matrix_row, has_column,
                DEPTH,
            )  # fmt: skip
        else:
            total = widened_product(
                rows, row_scales, row, has_row, weights, scales, matrix_row, has_column,
                DEPTH, FORMAT, SCALE_GROUP,
            )  # fmt: skip
        if factors is not None:
            if RUN == 0:
                place = matrix_row
            else:
                place = group * (1 if RUN == COLUMNS else 2) + column // RUN % 2
            total *= tl.load(factors + place, mask=has_column, other=0.0)[None, :]
        if bias is not None:
            total += tl.load(bias + matrix_row, mask=has_column, other=0.0).to(tl.float32)[None, :]
        tl.store(
            output + row[:, None] * COLUMNS + column[None, :],
            total.to(output.dtype.element_ty),
            mask=has_row[:, None] & has_column[None, :],
        )


def fixed_arguments(matrices: Matrices) -> tuple[object, ...]:
    """Those of `multiply` from `weights` on."""
    format, values, scales, factors, bias, run = matrices
    groups, columns, elements = values.shape
    if format.group == 1:
        scales, factors = None, scales
    sizes = groups, columns, elements * format.values_per_element
    run = 0 if factors is None or format.name == "channel_fp8" else run
    return values, scales, factors, bias, *sizes, format.name, format.group, run


def launch_options(matrices: Matrices, rows: torch.dtype, generation: int) -> dict[str, int]:
    """As many steps are in flight as the smallest shared memory holds, which is SM120's."""
    if rows != matrices.values.dtype:
        # The weights are on the left. FP8 rows need a second set of sums, and so more warps.
        return {"TILE_ROWS": 64, "num_warps": 4 if rows == torch.bfloat16 else 8, "num_stages": 3}
    if generation in _TALL_GENERATIONS:
        return {"TILE_ROWS": 128, "num_warps": 8, "num_stages": 4}
    return {"TILE_ROWS": 64, "num_warps": 4, "num_stages": 4}


class TritonGemm:
    """No argument is a number that varies, so only the first call compiles."""

    def __init__(self, matrices: Matrices, rows: torch.dtype) -> None:
        self._columns, self._fixed = matrices.values.shape[1], fixed_arguments(matrices)
        device = matrices.values.device
        self._options = launch_options(matrices, rows, torch.cuda.get_device_capability(device)[0])
        self._most_blocks = _BLOCKS_PER_SM * available_sms(device)

    def __call__(self, rows: Tensor, row_scales: Tensor | None, offsets: Tensor) -> Tensor:
        output = rows.new_empty(len(rows), self._columns, dtype=torch.bfloat16)
        blocks = min(len(rows) * ceil_div(self._columns, BLOCK_FP8_SIZE), self._most_blocks)
        with _one_launch_at_a_time, torch.cuda.device(rows.device):
            multiply[(blocks,)](rows, row_scales, offsets, output, *self._fixed, **self._options)
        return output
