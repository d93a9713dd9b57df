"""Received rows grouped by local expert: one row for each pick, ready for a grouped GEMM.

`Groups.fill` and `sum_picks` use torch on any device, with no host synchronisation. An `Exchange`
on CUDA has kernels that give the same bits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from mnnvl_memory import formats
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import round_up

from .quantization import ScaleMatrix, SfLayout
from .tensors import as_bytes

__all__ = [
    "MAX_LOCAL_EXPERTS",
    "GroupLayout",
    "GroupedRows",
    "Groups",
    "check_grouping",
    "grouped_capacity",
    "scale_matrix",
    "sum_picks",
]

MAX_LOCAL_EXPERTS = 8192
_MAX_ALIGNMENT = 1024
_MAX_ROWS = 1 << 30
_PLAIN = {int, type(None)}


class GroupedRows(NamedTuple):
    """`picks` is int32 `[received rows, top_k, 2]`: a pick's row or -1, and its FP32 weight.

    A pick for which there was no room has row 0 and the weight NaN.
    """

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


class GroupLayout(NamedTuple):
    """Each expert has `rows_per_expert` rows; or groups follow one another, in up to `max_rows`."""

    experts: range
    alignment: int = 1
    sf_layout: int = SfLayout.layout_linear
    rows_per_expert: int | None = None
    max_rows: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether its counts are plain ints, so that equal layouts are equally valid."""
        return {type(self.alignment), type(self.rows_per_expert), type(self.max_rows)} <= _PLAIN

    def checked(self) -> GroupLayout:
        """With plain numbers. It raises if they do not fit each other."""
        experts, alignment, sf_layout, each, most = self
        check_grouping(experts, alignment)
        if each is not None and most is not None:
            raise ValueError("pass either rows_per_expert or max_rows, not both")
        if each is not None:
            each = whole_number("rows_per_expert", each, 1, _MAX_ROWS // max(len(experts), 1))
        if most is not None:
            most = whole_number("max_rows", most, 1, _MAX_ROWS)
        if (rows := each or most or 0) % alignment:
            name = "rows_per_expert" if each else "max_rows"
            raise ValueError(f"{name} must be a multiple of the alignment {alignment}, not {rows}")
        return GroupLayout(experts, int(alignment), SfLayout(sf_layout), each, most)

    def shape(self, picks: int) -> tuple[int, ...]:
        """Of the grouped rows, less their last dimension."""
        if self.rows_per_expert is not None:
            return len(self.experts), self.rows_per_expert
        return (self.max_rows or grouped_capacity(picks, len(self.experts), self.alignment),)


class Groups:
    """Room for the grouped rows of a dispatch. Its rows need not have arrived before `fill`.

    Without `weights`, each pick's is 1.
    """

    def __init__(
        self,
        layout: GroupLayout,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
    ) -> None:
        self.layout = layout
        self.rows, self.scales, self.ids, self.weights = rows, scales, ids, weights
        shape, count = layout.shape(ids.numel()), len(layout.experts)
        #: The grouped scales are one such matrix, or one for each expert.
        self.matrix: ScaleMatrix | None = None
        grouped_scales = None
        if scales is not None:
            self.matrix = scale_matrix(scales, shape[-1], layout.sf_layout)
            # A GEMM reads the other layouts in whole tiles, unless it is told each group's size.
            is_read_whole = layout.sf_layout != SfLayout.layout_linear and len(shape) == 1
            allocate = rows.new_zeros if is_read_whole else rows.new_empty
            self._scale_bytes = allocate(*shape[:-1], self.matrix.size, dtype=torch.uint8)
            grouped_scales = self.matrix.view(self._scale_bytes)
        try:
            grouped = rows.new_empty(*shape, rows.shape[1])
        except torch.OutOfMemoryError as error:
            error.add_note(f"These are {list(shape)} grouped rows. A lower max_rows takes less.")
            raise
        self.result = GroupedRows(
            grouped,
            grouped_scales,
            ids.new_empty(count, dtype=torch.int32),
            ids.new_empty(count, dtype=torch.int32),
            ids.new_empty(*ids.shape, 2, dtype=torch.int32),
        )

    @property
    def capacity(self) -> int:
        return self.result.rows.shape[:-1].numel()

    @torch.inference_mode()
    def fill(self) -> None:
        """Sort the picks by expert, keeping their order, and copy each one's row."""
        result, capacity = self.result, self.capacity
        slots, has_no_room = self._place_picks()
        # Slot -1 lands in a spare element at the end.
        origins = slots.new_full((capacity + 1,), -1)
        origins[slots] = torch.arange(len(slots), device=slots.device) // self.ids.shape[1]
        origins = origins[:capacity]

        def gathered(source: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
            picked = torch.index_select(as_bytes(source), 0, origins.clamp(min=0), out=out)
            return picked.mul_((origins >= 0)[:, None])

        gathered(self.rows, as_bytes(result.rows.flatten(0, -2)))
        if self.scales is not None and capacity:
            self._write_scales(gathered(self.scales))
        weights = torch.ones_like(self.ids) if self.weights is None else self.weights
        weights = weights.float().flatten().masked_fill(has_no_room, torch.nan)
        picks = (slots.masked_fill(has_no_room, 0).int(), weights.view(torch.int32))
        result.picks.copy_(torch.stack(picks, dim=-1).view_as(result.picks))

    def _place_picks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pick's row or -1, and whether it lacks room. It stores the offsets and counts."""
        experts, each = self.layout.experts, self.layout.rows_per_expert
        local, count = self.ids.flatten().long() - experts.start, len(experts)
        group = torch.where((local >= 0) & (local < count), local, count)
        sizes = group.new_zeros(count + 1).scatter_add_(0, group, torch.ones_like(group))
        padded = sizes + -sizes % self.layout.alignment
        if each is None:
            starts = (padded.cumsum(0) - padded).clamp(max=self.capacity)
            room = self.capacity - starts
        else:
            starts = torch.arange(count + 1, device=group.device) * each
            room = torch.full_like(starts, each)
        self.result.offsets.copy_((starts + padded.minimum(room))[:count])
        self.result.counts.copy_(sizes.minimum(room)[:count])
        position = torch.argsort(torch.argsort(group, stable=True))
        within = position - (sizes.cumsum(0) - sizes)[group]
        is_local, fits = group < count, within < room[group]
        return torch.where(is_local & fits, starts[group] + within, -1), is_local & ~fits

    def _write_scales(self, linear: torch.Tensor) -> None:
        matrix = self.matrix
        assert matrix is not None
        buffers = self._scale_bytes.view(-1, matrix.size)
        linear = linear.view(len(buffers), matrix.rows, matrix.row_bytes)
        if matrix.layout == SfLayout.layout_column_major:
            matrix.view(buffers).copy_(linear.view(matrix.dtype))
        else:
            shape = matrix.rows, matrix.row_bytes
            buffers[:, formats.scale_offsets(*shape, matrix.layout, device=linear.device)] = linear


def sum_picks(
    grouped: torch.Tensor, picks: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """For each received row, its picks' weighted sum: in FP32, in pick order, rounded once.

    `weights`, `[received rows, top_k]`, multiply those in `picks`.
    """
    total = grouped.new_zeros(len(picks), grouped.shape[1], dtype=torch.float32)
    factors = picks[..., 1].view(torch.float32)
    if weights is not None:
        factors = factors * weights
    for k in range(picks.shape[1] if len(grouped) else 0):
        slots = picks[:, k, :1]
        rows = grouped.index_select(0, slots.flatten().clamp(min=0))
        total += torch.where(slots >= 0, rows.float() * factors[:, k, None], 0)
    return total.to(grouped.dtype)
