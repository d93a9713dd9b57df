"""The part of DeepEP's `ElasticBuffer` that the engines use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.sizes import round_up
from moe_a2a import SfLayout, grouping
from moe_a2a.tensors import as_bytes, check_rows

from .._backends.one_sided.backend import get_workspace_size_per_rank
from .._backends.one_sided.low_latency import LowLatencyBackend
from .._params import MoEEpCommParams, MoEEpDispatchResult
from ._events import EventOverlap, event_if, wait_for
from ._normal import count_picks
from ._ranks import Bias, Ranks, Rows, biases, localized, refuse, split_rows
from ._slots import Slots

Tensor = torch.Tensor


@dataclass(eq=False)
class EPHandle:
    """What a dispatch has received. The sums are inclusive, int32 and on the device."""

    #: Of the tokens from each rank.
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    #: Where each local expert's rows end. Each begins at a multiple of the alignment; only with
    #: `do_expand` may it end between two.
    psum_num_recv_tokens_per_expert: Tensor
    _slots: Slots
    _ids: Tensor
    #: The backend's row for each received row, unless they are expanded.
    _rows: Tensor | None


class ElasticBuffer:
    """Rounds of up to `num_max_tokens_per_rank` tokens, on the current stream. Collective.

    The arguments after `num_topk` tune DeepEP, and have no effect.
    """

    def __init__(
        self,
        group: Any,
        *,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        explicitly_destroy: bool = False,
        device: DeviceLike = None,
    ) -> None:
        self._ranks = Ranks(group, None, device)
        self.group, self.num_max_tokens_per_rank = group, num_max_tokens_per_rank
        self._capacities = num_topk, num_max_tokens_per_rank, hidden
        params = MoEEpCommParams(num_topk, *self._capacities)
        #: What its first dispatch allocates.
        self.num_bytes = 2 * get_workspace_size_per_rank(self._ranks.size, params)
        self._by_experts: dict[int, Slots] | None = {}

    def destroy(self) -> None:
        """Free the workspaces. Repeatable, and never waits for another rank."""
        by_experts, self._by_experts = self._by_experts or {}, None
        for slots in by_experts.values():
            for slot in slots:
                slot.destroy()

    @staticmethod
    def capture() -> EventOverlap:
        """An event on the current stream, for `previous_event`."""
        return event_if(True)

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int) -> int:
        """Zero: no kernel runs beside the caller's, so none of its SMs need be set aside."""
        return 0

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        num_experts: int,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int = 1,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_cpu_sync: bool = True,
        do_expand: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """The received rows, their ids (local, or -1) and weights, a handle and an event.

        With `do_expand` there is a row and a weight for each pick, grouped by expert, and no ids.
        Without `do_cpu_sync`, the results have room for the worst case.
        """
        refuse(handle=handle)
        rows, scales = split_rows(x)
        slots = self._slots_for(num_experts)
        slot = slots.for_dispatch()
        by_columns = scales is not None and use_tma_aligned_col_major_sf
        sf_layout = SfLayout.layout_column_major if by_columns else SfLayout.layout_linear
        layout = grouping.GroupLayout(slot.local_experts, expert_alignment, sf_layout).checked()
        if scales is not None:
            grouping.scale_matrix(scales, 0, sf_layout)  # Raises if the layout does not suit.
        wait_for(previous_event)
        received = slot.dispatch(
            rows,
            topk_idx,
            topk_weights,
            hidden_states_scale=scales,
            runtime_max_tokens_per_rank=num_max_tokens_per_rank,
        )
        local_ids = localized(received.topk_ids, slot.local_experts)
        holds_token = (local_ids >= 0).any(1)
        by_rank = holds_token.view(self._ranks.size, -1).sum(1).cumsum(0, dtype=torch.int32)
        counts = count_picks(local_ids, slot.num_local_experts)
        padded = counts + -counts % layout.alignment
        ends = padded.cumsum(0, dtype=torch.int32)
        order = ids = None
        if do_expand:
            if do_cpu_sync:
                layout = layout._replace(
                    max_rows=round_up(max(int(padded.sum()), 1), layout.alignment)
                )
            grouped = slot.group(received, layout, topk_idx)
            rows, scales, ends = grouped.rows, grouped.scales, ends - padded + counts
            weights = None if topk_weights is None else slot.take_row_weights((len(rows),))
        else:
            order = (~holds_token).argsort(stable=True)[: int(by_rank[-1]) if do_cpu_sync else None]
            ids = local_ids[order]
            rows, scales, weights = _gather(received, order, ids, sf_layout)
        made = EPHandle(by_rank, ends, slots, topk_idx, order)
        slots.hold(slot, made)
        packed = rows if scales is None else (rows, scales)
        return packed, ids, weights, made, event_if(async_with_compute_stream)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        *,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, EventOverlap]:
        """For each token the unweighted sum of its rows plus `bias`, None, and an event.

        `topk_weights` has no effect: their sums, which only training needs, are not returned.
        """
        slot = handle._slots.holding(handle)
        if slot is None:
            raise RuntimeError("a handle can be combined once, and only two can be live at once")
        check_rows("x", x, None if handle._rows is None else len(handle._rows), slot.device)
        addends = biases(bias, (len(handle._ids), x.shape[1]))
        wait_for(previous_event)
        combined = (
            slot.combine_grouped(x) if handle._rows is None else _scatter(slot, x, handle._rows)
        )
        if addends:
            combined = sum(addends, combined.float()).to(x.dtype)
        return combined, None, event_if(async_with_compute_stream)

    def _slots_for(self, num_experts: int) -> Slots:
        if self._by_experts is None:
            raise RuntimeError("the buffer is destroyed")
        if num_experts not in self._by_experts:
            params = MoEEpCommParams(num_experts, *self._capacities)
            self._by_experts[num_experts] = Slots(self._ranks, params)
        return self._by_experts[num_experts]


def _gather(
    received: MoEEpDispatchResult, order: Tensor, ids: Tensor, sf_layout: SfLayout
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows, scales, weights = received.hidden_states, received.hidden_states_scale, None
    if received.topk_weights is not None:
        weights = received.topk_weights[order].masked_fill_(ids < 0, 0)
    if scales is not None:
        matrix = grouping.scale_matrix(scales, len(order), sf_layout)
        buffer = order.new_zeros(matrix.size, dtype=torch.uint8)
        scales = matrix.view(buffer).copy_(as_bytes(scales)[order].view(scales.dtype))
    return as_bytes(rows)[order].view(rows.dtype), scales, weights


def _scatter(slot: LowLatencyBackend, x: Tensor, rows: Tensor) -> Tensor:
    partials = slot.get_combine_input_buffer(x.dtype, hidden_size=x.shape[1])
    return slot.combine(partials.index_copy_(0, rows, x.detach()))
