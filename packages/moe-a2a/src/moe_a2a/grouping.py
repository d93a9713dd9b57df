"""Received rows grouped by local expert: one row for each pick, ready for a grouped GEMM.

`group_rows` and `sum_picks` use torch on any device, with no host synchronisation. An `Exchange`
on CUDA has kernels that give the same bits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import round_up

from .quantization import ScaleMatrix, SfLayout
from .tensors import as_bytes

__all__ = [
    "MAX_LOCAL_EXPERTS",
    "GroupedRows",
    "check_grouping",
    "group_rows",
    "grouped_capacity",
    "scale_matrix",
    "sum_picks",
]

MAX_LOCAL_EXPERTS = 8192
_MAX_ALIGNMENT = 1024


class GroupedRows(NamedTuple):
    """`picks` is int32 `[received rows, top_k, 2]`: a pick's row or -1, and its FP32 weight."""

    rows: torch.Tensor
    scales: torch.Tensor | None
    offsets: torch.Tensor
    counts: torch.Tensor
    picks: torch.Tensor


def check_grouping(experts: range, alignment: int) -> None:
    whole_number("alignment", alignment, 1, _MAX_ALIGNMENT)
    if len(experts) > MAX_LOCAL_EXPERTS:
        raise ValueError(f"at most {MAX_LOCAL_EXPERTS} local experts can be grouped")


def grouped_capacity(picks: int, experts: int, alignment: int) -> int:
    """The rows that `picks` picks can take in the worst case, padding included."""
    return round_up(picks + min(experts, picks) * (alignment - 1), alignment)


def scale_matrix(scales: torch.Tensor, rows: int, layout: int) -> ScaleMatrix:
    """`rows` rows like those of the linear `scales`, in `layout`."""
    return ScaleMatrix(rows, scales.shape[1], scales.dtype, SfLayout(layout))


def group_rows(
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: range,
    alignment: int,
    sf_layout: int,
) -> GroupedRows:
    """Sort the picks of `experts` by expert, keeping their order, and copy each one's row."""
    device, top_k, count = ids.device, ids.shape[1], len(experts)
    capacity = grouped_capacity(ids.numel(), count, alignment)
    local = ids.flatten().long() - experts.start
    group = torch.where((local >= 0) & (local < count), local, count)
    sizes = group.new_zeros(count + 1).scatter_add_(0, group, torch.ones_like(group))
    padding = -sizes % alignment
    position = torch.argsort(torch.argsort(group, stable=True))
    slots = torch.where(group < count, position + (padding.cumsum(0) - padding)[group], -1)
    # Slot -1 lands in a spare element at the end.
    origins = group.new_full((capacity + 1,), -1)
    origins[slots] = torch.arange(len(slots), device=device) // top_k
    origins = origins[:capacity]

    def gathered(source: torch.Tensor) -> torch.Tensor:
        picked = as_bytes(source).index_select(0, origins.clamp(min=0))
        return picked.mul_((origins >= 0)[:, None]).view(source.dtype)

    grouped_scales = None
    if scales is not None:
        matrix = scale_matrix(scales, capacity, sf_layout)
        buffer = torch.zeros(matrix.size, dtype=torch.uint8, device=device)
        matrix.write(buffer, torch.arange(capacity, device=device), gathered(scales))
        grouped_scales = matrix.view(buffer)
    picks = torch.stack((slots.int().view_as(ids), weights.float().view(torch.int32)), dim=-1)
    offsets = (sizes + padding)[:count].cumsum(0).int()
    return GroupedRows(gathered(rows), grouped_scales, offsets, sizes[:count].int(), picks)


def sum_picks(grouped: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
    """For each received row, its picks' weighted sum: in FP32, in pick order, rounded once."""
    total = grouped.new_zeros(len(picks), grouped.shape[1], dtype=torch.float32)
    for pick in picks.unbind(1):
        slots, weights = pick[:, :1], pick[:, 1:].view(torch.float32)
        weighted = grouped.index_select(0, slots.flatten().clamp(min=0)).float() * weights
        total += torch.where(slots >= 0, weighted, 0)
    return total.to(grouped.dtype)
