"""Grouped GEMMs: each group of rows times the transpose of its own matrix, rounded to BF16.

Group g ends at row `offsets[g]`. Rows after the last group are neither read nor written.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mnnvl_memory import formats

#: From rows, their block-FP8 scales or None, and the offsets.
Gemm = Callable[[Tensor, Tensor | None, Tensor], Tensor]

# On other GPUs, torch reads the offsets on the host.
_TORCH_GENERATIONS = (9, 10)
_TORCH_MOST_GROUPS = 1023


def gemm_for(weights: Tensor, scales: Tensor | None) -> Gemm:
    """The GEMM for `[groups, columns, depth]` weights. It reads them anew in every call."""
    if not weights.is_cuda:
        return partial(_on_host, weights, scales)
    if scales is None and _suits_torch(weights):
        matrices = weights.mT
        return lambda rows, _, offsets: functional.grouped_mm(rows, matrices, offs=offsets)
    from ._triton_gemm import TritonGemm  # Only torch's CUDA builds bring Triton.

    return TritonGemm(weights, scales)


def _suits_torch(weights: Tensor) -> bool:
    groups, columns, depth = weights.shape
    return (
        torch.cuda.get_device_capability(weights.device)[0] in _TORCH_GENERATIONS
        and groups <= _TORCH_MOST_GROUPS
        and not (columns % 8 or depth % 8 or weights.data_ptr() % 16)
    )


def _on_host(
    weights: Tensor, scales: Tensor | None, rows: Tensor, row_scales: Tensor | None, offsets: Tensor
) -> Tensor:
    output = rows.new_empty(len(rows), weights.shape[1], dtype=torch.bfloat16)
    ends = offsets.tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start == end:
            continue
        if scales is None or row_scales is None:
            left, right = rows[start:end].float(), weights[group].float()
        else:
            left = formats.dequantize_block_fp8(rows[start:end], row_scales[start:end])
            by_row = scales[group].repeat_interleave(formats.BLOCK_FP8_SIZE, dim=0)
            right = formats.dequantize_block_fp8(weights[group], by_row)
        output[start:end] = left @ right.T
    return output
