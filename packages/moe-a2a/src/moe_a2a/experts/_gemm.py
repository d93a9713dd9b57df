"""Grouped GEMMs: each group of rows times the transpose of its own matrix, rounded to BF16.

Group g ends at row `offsets[g]`. Rows after the last group are neither read nor written.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ._formats import Bf16, Matrices
from ._host_gemm import multiply_on_host

#: From rows, their block-FP8 scales or None, and the offsets.
Gemm = Callable[[Tensor, Tensor | None, Tensor], Tensor]

# On other GPUs, torch reads the offsets on the host.
_TORCH_GENERATIONS = (9, 10)
_TORCH_MOST_GROUPS = 1023


def gemm_for(matrices: Matrices, rows: torch.dtype) -> Gemm:
    """The GEMM for rows of that dtype. It reads `matrices` anew in every call."""
    if not matrices.values.is_cuda:
        return partial(multiply_on_host, matrices)
    if isinstance(matrices.format, Bf16) and matrices.bias is None and suits_torch(matrices.values):
        return partial(_by_torch, matrices.values.mT)
    from ._triton_gemm import TritonGemm  # Only torch's CUDA builds bring Triton.

    return TritonGemm(matrices, rows)


def suits_torch(weights: Tensor) -> bool:
    """Whether torch's grouped GEMM takes these BF16 weights without waiting for the device."""
    groups, columns, depth = weights.shape
    return (
        weights.is_cuda
        and torch.cuda.get_device_capability(weights.device)[0] in _TORCH_GENERATIONS
        and groups <= _TORCH_MOST_GROUPS
        and not (columns % 8 or depth % 8 or weights.data_ptr() % 16)
    )


def _by_torch(weights: Tensor, rows: Tensor, _: Tensor | None, offsets: Tensor) -> Tensor:
    if not torch.is_autocast_enabled("cuda"):  # A context costs a call several microseconds.
        return functional.grouped_mm(rows, weights, offs=offsets)
    with torch.autocast("cuda", enabled=False):
        return functional.grouped_mm(rows, weights, offs=offsets)
