"""The low-latency mode: grouped rounds with a fixed layout, whose weights come at combine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mnnvl_memory.sizes import ceil_div
from moe_a2a import SfLayout
from moe_a2a.tensors import MAX_TOP_K, check_output, check_rows

from .._backends.one_sided.low_latency import LowLatencyBackend, ShrinkingBackend
from .._checks import check_grouped_output, check_weights
from .._params import MoEEpCommParams, MoEEpGroupedResult, QuantFormat
from ._ranks import Ranks
from ._slots import Slots

Hook = Callable[[], None] | None


class Shape(NamedTuple):
    max_tokens: int
    hidden: int
    num_experts: int

    def params(self) -> MoEEpCommParams:
        top_k = min(self.num_experts, MAX_TOP_K)
        return MoEEpCommParams(self.num_experts, top_k, self.max_tokens, self.hidden)


@dataclass(eq=False)
class Handle:
    shape: Shape
    slots: Slots
    #: Of the ids, and of the received rows less their last dimension.
    picks: torch.Size
    rows: torch.Size
    combine_buffer: torch.Tensor | None = None


class Dispatched(NamedTuple):
    received: MoEEpGroupedResult
    handle: Handle
    slot: LowLatencyBackend
    hook: Hook


def format_options(
    use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool, global_scale: Any
) -> dict[str, Any]:
    """What DeepEP's flags mean to `dispatch_grouped`."""
    if use_nvfp4:
        if global_scale is None:
            raise ValueError("use_nvfp4 needs x_global_scale")
        options = {"quantize": QuantFormat.NVFP4, "sf_layout": SfLayout.layout_128x4}
        return {**options, "global_scale": _one_scale(global_scale)}
    if not use_fp8:
        return {}
    if use_ue8m0 and not round_scale:
        raise ValueError("use_ue8m0 needs round_scale")
    rounded = QuantFormat.DeepSeekFp8Ue8m0 if use_ue8m0 else QuantFormat.DeepSeekFp8Pow2
    wanted = rounded if round_scale else QuantFormat.DeepSeekFp8
    return {"quantize": wanted, "sf_layout": SfLayout.layout_column_major}


def _one_scale(given: Any) -> Any:
    """A token is quantised once for all its experts, so scales that differ give NaN."""
    if not isinstance(given, torch.Tensor) or given.numel() <= 1:
        return given
    first = given.flatten()[:1]
    return torch.where((given == first).all(), first, torch.nan)


def as_tiles(scales: torch.Tensor, rows: int) -> torch.Tensor:
    """Swizzled scales `[experts, bytes]` as `[32, 4, row tiles, 4, column tiles, experts]`."""
    row_tiles = ceil_div(rows, 128)
    tiles = scales.view(len(scales), row_tiles, scales.shape[1] // (512 * row_tiles), 32, 4, 4)
    return tiles.permute(3, 4, 1, 5, 2, 0)


class LowLatency:
    def __init__(self, ranks: Ranks, shrinks: bool) -> None:
        self._ranks = ranks
        self._kind = ShrinkingBackend if shrinks else LowLatencyBackend
        self._by_shape: dict[Shape, Slots] = {}

    def __iter__(self) -> Iterator[LowLatencyBackend]:
        return (slot for slots in dict.fromkeys(self._by_shape.values()) for slot in slots)

    def slots_for(self, shape: Shape) -> Slots:
        """Collective if no workspace fits yet. None is given up, since a graph may hold it."""
        if shape not in self._by_shape:
            shape.params()  # Raises if it is no shape.
            fitting = (
                slots
                for slots in self._by_shape.values()
                if slots.params.num_experts == shape.num_experts
                and slots.params.max_tokens_per_rank >= shape.max_tokens
                and slots.params.hidden_size >= shape.hidden
            )
            slots = next(fitting, None) or Slots(self._ranks, shape.params(), self._kind)
            self._by_shape[shape] = slots
        return self._by_shape[shape]

    def dispatch(
        self,
        shape: Shape,
        x: torch.Tensor,
        ids: torch.Tensor,
        cumulative_counts: torch.Tensor | None,
        returns_hook: bool,
        **options: Any,
    ) -> Dispatched:
        slots = self.slots_for(shape)
        slot = slots.for_dispatch()
        if cumulative_counts is not None:
            like = (slot.num_local_experts,), torch.int32, slot.device
            check_output("cumulative_local_expert_recv_stats", cumulative_counts, *like)
        received = self._open(slot, shape, x, ids, wait=not returns_hook, **options)
        handle = Handle(shape, slots, ids.shape, received.hidden_states.shape[:-1])
        slots.hold(slot, handle)
        if cumulative_counts is not None:
            slot.once_received(lambda: cumulative_counts.add_(received.expert_counts))
        return Dispatched(received, handle, slot, slot.hook() if returns_hook else None)

    def combine(
        self,
        handle: Handle,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor | None,
        returns_hook: bool,
    ) -> tuple[torch.Tensor, Hook]:
        if ids.shape != handle.picks:
            raise ValueError(f"topk_idx must be that of the dispatch, {list(handle.picks)}")
        slot = handle.slots.holding(handle) or self._reopen(handle, x, ids, weights)
        combined = slot.combine_grouped(x, output=out, topk_weights=weights, wait=not returns_hook)
        return combined, slot.hook() if returns_hook else None

    def _open(
        self,
        slot: LowLatencyBackend,
        shape: Shape,
        x: torch.Tensor,
        ids: torch.Tensor,
        **options: Any,
    ) -> MoEEpGroupedResult:
        return slot.dispatch_grouped(
            x,
            ids,
            runtime_max_tokens_per_rank=shape.max_tokens,
            rows_per_expert=self._ranks.size * shape.max_tokens,
            **options,
        )

    def _reopen(
        self, handle: Handle, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> LowLatencyBackend:
        """For a handle that has been combined or has lost its slot: equal ids give equal rows."""
        device = self._ranks.device
        check_rows("topk_idx", ids, None, device)
        check_weights(weights, len(ids), ids.shape[1], device)
        check_grouped_output(handle.slots.params, device, x, handle.rows)
        slot = handle.slots.for_dispatch()
        self._open(slot, handle.shape, ids.new_empty(len(ids), 1, dtype=torch.uint8), ids)
        handle.slots.hold(slot, handle)
        return slot
