"""The kernels' sums in torch: the same order, so the same bits, whatever the batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mnnvl_memory.sizes import round_up

from .abi import HALF_TABLE, VECTOR_BYTES, WARP_SIZE


def sum_in_order(parts: Sequence[Tensor]) -> Tensor:
    """The FP32 sum from +0.0 onwards, so never -0.0."""
    total = torch.zeros_like(parts[0], dtype=torch.float32)
    for part in parts:
        total += part
    return total


def _sum_by_halves(x: Tensor) -> Tensor:
    while x.shape[-1] > 1:
        low, high = x.chunk(2, dim=-1)
        x = low + high
    return x[..., 0]


def inverse_rms(x: Tensor, dtype: torch.dtype, eps: float) -> Tensor:
    """`1 / sqrt(mean(x²) + eps)` as `[rows, 1]`, for FP32 `x` that a team holds as `dtype`."""
    rows, hidden = x.shape
    width = VECTOR_BYTES // dtype.itemsize
    vectors = hidden // width
    threads = 2 * HALF_TABLE * WARP_SIZE
    of_vectors = _sum_by_halves((x * x).view(rows, vectors, width))
    passes = pad(of_vectors, (0, round_up(vectors, threads) - vectors)).split(threads, dim=1)
    of_warps = _sum_by_halves(sum_in_order(passes).view(rows, 2, HALF_TABLE, WARP_SIZE))
    squares = _sum_by_halves(pad(of_warps, (0, WARP_SIZE - HALF_TABLE)).flatten(1))
    # Some of torch's FP32 square roots are not correctly rounded.
    return (squares * (1 / hidden) + eps).double().sqrt().float().reciprocal()[:, None]
