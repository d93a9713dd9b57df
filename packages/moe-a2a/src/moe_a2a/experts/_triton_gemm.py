"""The grouped GEMM for what torch's does not take: block FP8, and BF16 of odd sizes.

A fixed grid walks the tiles of the rows in use, which only the device knows. There is one tile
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

_TILE_ROWS = 64
# A tile's columns and, in bytes, its depth: one block of FP8 weights, with one scale.
_TILE = BLOCK_FP8_SIZE
_BLOCKS_PER_SM = 2
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 4}
_one_launch_at_a_time = threading.Lock()  # Ranks may be threads, and a first launch compiles.


@triton.jit  # type: ignore[untyped-decorator]
def multiply(  # type: ignore[no-untyped-def]
    rows,
    row_scales,
    weights,
    weight_scales,
    offsets,
    output,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    COLUMN_TILES: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    STEPS: tl.constexpr = (DEPTH + TILE_DEPTH - 1) // TILE_DEPTH
    groups = tl.arange(0, GROUP_LANES)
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
        depth = tl.arange(0, TILE_DEPTH)
        has_row, has_column = row < end, column < COLUMNS
        lefts = rows + row[:, None] * DEPTH + depth[None, :]
        rights = weights + (group.to(tl.int64) * COLUMNS + column[None, :]) * DEPTH + depth[:, None]

        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for step in range(STEPS):
            has_depth = depth < DEPTH - step * TILE_DEPTH
            left = tl.load(lefts, mask=has_row[:, None] & has_depth[None, :], other=0.0)
            right = tl.load(rights, mask=has_depth[:, None] & has_column[None, :], other=0.0)
            if weight_scales is None:
                total = tl.dot(left, right, total)
            else:
                scale = tl.load(row_scales + row * STEPS + step, mask=has_row, other=0.0)
                scale *= tl.load(
                    weight_scales + (group * COLUMN_TILES + column_tile) * STEPS + step
                )
                total += tl.dot(left, right) * scale[:, None]
            lefts += TILE_DEPTH
            rights += TILE_DEPTH
        tl.store(
            output + row[:, None] * COLUMNS + column[None, :],
            total.to(output.dtype.element_ty),
            mask=has_row[:, None] & has_column[None, :],
        )


def constants_for(weights: Tensor) -> dict[str, int]:
    groups, columns, depth = weights.shape
    return {
        "GROUPS": groups,
        "GROUP_LANES": max(triton.next_power_of_2(groups), 32),
        "COLUMNS": columns,
        "DEPTH": depth,
        "TILE_ROWS": _TILE_ROWS,
        "TILE_COLUMNS": _TILE,
        "TILE_DEPTH": _TILE // weights.itemsize,
    }


class TritonGemm:
    """No argument is a number that varies, so only the first call compiles."""

    def __init__(self, weights: Tensor, scales: Tensor | None) -> None:
        self._weights, self._scales = weights, scales
        self._constants = constants_for(weights) | LAUNCH_OPTIONS
        self._most_blocks = _BLOCKS_PER_SM * available_sms(weights.device)

    def __call__(self, rows: Tensor, row_scales: Tensor | None, offsets: Tensor) -> Tensor:
        columns = self._weights.shape[1]
        output = rows.new_empty(len(rows), columns, dtype=torch.bfloat16)
        blocks = min(len(rows) * ceil_div(columns, _TILE), self._most_blocks)
        with _one_launch_at_a_time, torch.cuda.device(rows.device):
            multiply[(blocks,)](
                rows, row_scales, self._weights, self._scales, offsets, output, **self._constants
            )
        return output
