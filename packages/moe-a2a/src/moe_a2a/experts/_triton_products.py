"""One tile's FP32 sums over the whole depth, `[rows, columns]`, for each way to store weights.

`row` and `matrix_row` index the tile's rows and its columns' weights, over all groups.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"
from __future__ import annotations

import triton
import triton.language as tl

from mnnvl_memory.formats import BLOCK_FP8_SIZE

# In values, the depth that shares an FP8 row's scale.
_BLOCK = tl.constexpr(BLOCK_FP8_SIZE)


@triton.jit
def direct_product(
    rows, row_scales, row, has_row, weights, scales, block_row, matrix_row, has_column,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Both operands are BF16, or both FP8. A tile's columns share one row of `scales`."""
    STEP: tl.constexpr = _BLOCK * 8 // rows.dtype.element_ty.primitive_bitwidth
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    depth = tl.arange(0, STEP)
    lefts = rows + row[:, None] * DEPTH + depth[None, :]
    rights = weights + matrix_row[None, :] * DEPTH + depth[:, None]
    total = tl.zeros((row.shape[0], matrix_row.shape[0]), tl.float32)
    for step in range(STEPS):
        has_depth = depth < DEPTH - step * STEP
        left = tl.load(lefts, mask=has_row[:, None] & has_depth[None, :], other=0.0)
        right = tl.load(rights, mask=has_depth[:, None] & has_column[None, :], other=0.0)
        if row_scales is None:
            total = tl.dot(left, right, total)
        else:
            scale = tl.load(row_scales + row * STEPS + step, mask=has_row, other=0.0)
            if scales is not None:
                scale *= tl.load(scales + block_row * STEPS + step)
            total += tl.dot(left, right) * scale[:, None]
        lefts += STEP
        rights += STEP
    return total


@triton.jit
def widened_product(
    rows, row_scales, row, has_row, weights, scales, matrix_row, has_column,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Weights become BF16 in registers, where tensor cores take only the left operand from."""
    STEPS: tl.constexpr = (DEPTH + _BLOCK - 1) // _BLOCK
    total = tl.zeros((matrix_row.shape[0], row.shape[0]), tl.float32)
    for step in range(STEPS):
        if scales is None:
            left = _load_step(weights, matrix_row, has_column, step, DEPTH, 1).to(tl.bfloat16)
        else:
            packed = _load_step(weights, matrix_row, has_column, step, DEPTH, 2)
            by_group = _load_step(scales, matrix_row, has_column, step, DEPTH, GROUP)
            left = _unpack(packed, by_group, FORMAT, GROUP)
        right = _load_step(rows, row, has_row, step, DEPTH, 1).to(tl.bfloat16).T
        if row_scales is None:
            total = tl.dot(left, right, total)
        else:
            scale = tl.load(row_scales + row * STEPS + step, mask=has_row, other=0.0)
            total += tl.dot(left, right) * scale[None, :]
    return total.T


@triton.jit
def _load_step(matrix, row, has_row, step, DEPTH: tl.constexpr, VALUES_PER_ELEMENT: tl.constexpr):
    """The elements for one step's values of each row, with zeros outside the matrix."""
    PITCH: tl.constexpr = DEPTH // VALUES_PER_ELEMENT
    COUNT: tl.constexpr = _BLOCK // VALUES_PER_ELEMENT
    place = step * COUNT + tl.arange(0, COUNT)
    mask = has_row[:, None]
    if PITCH % COUNT != 0:
        mask &= place[None, :] < PITCH
    return tl.load(matrix + row[:, None] * PITCH + place[None, :], mask=mask, other=0.0)


@triton.jit
def _unpack(packed, by_group, FORMAT: tl.constexpr, GROUP: tl.constexpr):
    """4-bit values times their groups' scales. BF16 holds the FP4 ones exactly, and rounds INT4."""
    pairs = packed.to(tl.uint16)
    nibbles = tl.interleave(pairs & 15, pairs >> 4)
    if FORMAT == "int4":
        values = _as_bfloat16(nibbles | 0x4300) - 136.0  # Those are the bits of 128 + nibble.
    else:
        # The sign goes to bit 15 and the rest to bits 6 to 8, where it reads as 2^-126 of itself.
        values = _as_bfloat16(nibbles * (1 << 6 | 1 << 12) & 0x81C0) * 2.0**126
    if FORMAT == "mxfp4":
        bits = tl.maximum(by_group.to(tl.uint16) << 7, 0x40)  # 2^-127 is subnormal.
        by_group = _as_bfloat16(tl.where(by_group == 255, 0x7FC0, bits))
    groups = tl.reshape(values, (packed.shape[0], _BLOCK // GROUP, GROUP))
    return tl.reshape(groups * by_group.to(tl.bfloat16)[:, :, None], (packed.shape[0], _BLOCK))


@triton.jit
def _as_bfloat16(bits):
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
