"""DeepEP's `ElasticBuffer`, as far as it serves expert parallelism."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from mnnvl_memory.comm import as_comm
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import round_up
from mnnvl_memory.votes import require_equal
from moe_a2a import ExpertPlacement, SfLayout
from moe_a2a.one_sided import CompactExchange, CompactRoutes, CompactRows, Room

from ._events import CommStream, EventHandle, EventOverlap, event_if, wait_for
from ._normal import HeldCompact
from ._ranks import Bias, Ranks, Rows, biases, joined, refuse, split_rows

Tensor = torch.Tensor
Event = EventOverlap | EventHandle | None
_SMS_BESIDE_COMPUTE, _SMS_ALONE = 32, 64
_SIZE_ALIGNMENT = 2 << 20


class EPHandle:
    """The routes of a dispatch. The sums are inclusive, int32 and on the device."""

    def __init__(
        self, routes: CompactRoutes, topk_idx: Tensor, num_max_tokens_per_rank: int, num_sms: int
    ) -> None:
        self._routes = routes
        self.topk_idx, self.num_sms = topk_idx, num_sms
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_experts, self.expert_alignment = routes.num_experts, routes.alignment
        self.do_expand, self.num_recv_tokens = routes.slots is not None, routes.room.rows
        #: Of the tokens from each rank or, in the hybrid mode, from each place in a domain.
        self.psum_num_recv_tokens_per_scaleup_rank = routes.source_ends
        #: Where each local expert's rows end. Each begins at a multiple of the alignment; only
        #: with `do_expand` may it end between two.
        self.psum_num_recv_tokens_per_expert = routes.expert_ends
        #: Rounded up to the alignment. Without `do_cpu_sync` it is empty.
        self.num_recv_tokens_per_expert_list = [
            round_up(count, routes.alignment) for count in routes.counts or ()
        ]
        #: For each received token: source × token maximum + token, its source, and with
        #: `do_expand` the row of each of its picks or -1.
        self.recv_src_metadata = routes.origins

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """For a token's first pick on each rank, its place among our tokens there; else -1."""
        positions = self._routes.positions
        owners = ExpertPlacement(self.num_experts, positions.shape[1]).owners(self.topk_idx)
        is_repeated = (owners[:, :, None] == owners[:, None, :]).tril(-1).any(2)
        return positions.gather(1, owners.clamp(min=0)).masked_fill(is_repeated | (owners < 0), -1)


class ElasticBuffer:
    """Dispatch and combine among the ranks of `group`, in one NVLink domain or several. Collective.

    Args:
        num_bytes: The most memory that it takes, for any number of tokens. By default,
            `get_buffer_size_hint` of the next arguments.
        num_max_tokens_per_rank: The default of `dispatch`.
        allow_hybrid_mode: Across domains, whether tokens come in order of their sources' places in
            their domains, which saves a copy. Otherwise they come in order of source.
        prefer_overlap_with_compute: Whether calls use 32 SMs by default, or 64.
        num_gpu_timeout_secs: It bounds every wait. By default, `MNNVL_TIMEOUT_SEC`.

    Results are always deterministic. The other arguments tune DeepEP, and have no effect.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float | None = None,
        num_gpu_timeout_secs: float | None = None,
        explicitly_destroy: bool = False,
        *,
        device: DeviceLike = None,
    ) -> None:
        self._ranks = ranks = Ranks(group, None, device)
        sizes = {"num_bytes": num_bytes, "num_cpu_bytes": num_cpu_bytes, "hidden": hidden}
        sizes["num_max_tokens_per_rank"] = num_max_tokens_per_rank
        require_equal(ranks.comm, "the buffer's arguments", sizes)
        refuse(num_cpu_bytes=num_cpu_bytes)
        if num_bytes is None:
            num_bytes = _size_hint(ranks.size, num_max_tokens_per_rank, hidden)
        self.group, self.rank_idx, self.num_ranks = group, ranks.rank, ranks.size
        self.num_bytes = whole_number("num_bytes", num_bytes, 1, 1 << 62)
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps, self.explicitly_destroy = num_allocated_qps, explicitly_destroy
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()
        place = (ranks.domains.index, ranks.domains.local) if allow_hybrid_mode else (0, ranks.rank)
        self.scaleout_rank_idx, self.scaleup_rank_idx = place
        self._stream = CommStream(ranks.device)
        self._held = HeldCompact(
            ranks, self.num_bytes, num_gpu_timeout_secs, sorts=not allow_hybrid_mode
        )

    def destroy(self) -> None:
        """Free the workspace. Repeatable, and never waits for another rank."""
        self._held.destroy()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The `num_bytes` that suit these rounds. Local. It stops growing with the batch."""
        return _size_hint(as_comm(group).Get_size(), num_max_tokens_per_rank, hidden)

    @staticmethod
    def capture() -> EventOverlap:
        """An event on the current stream, for `previous_event`."""
        return event_if(True)

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of the calls with `async_with_compute_stream`. CPU ranks have none."""
        return self._stream.stream

    def get_logical_domain_size(self) -> tuple[int, int]:
        """The physical sizes. Without `allow_hybrid_mode`, all ranks count as one domain."""
        return self.get_physical_domain_size() if self.allow_hybrid_mode else (1, self.num_ranks)

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of NVLink domains, and of the ranks in each."""
        return self._ranks.domains.count, self._ranks.domains.size

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *args: float, **bandwidths: float
    ) -> int:
        """The SMs of a call that names none."""
        wanted = _SMS_BESIDE_COMPUTE if self.prefer_overlap_with_compute else _SMS_ALONE
        return min(wanted, self._ranks.sms)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Zero: any queue pairs are NCCL's."""
        return 0

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False) -> None:
        """Later work on the current stream waits until every rank's has come this far."""
        exchange, device = self._held.exchange(), self._ranks.device
        nothing = torch.empty(0, 1, dtype=torch.int64, device=device)
        room = None if with_cpu_sync else Room(1, 1)
        exchange.route(exchange.count(nothing, self.num_ranks), 1, room=room, origin_stride=1)

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """The received rows, their ids (local, or -1) and weights, a handle and an event.

        With `do_expand` there is a row and a weight for each pick, grouped by expert, and no ids;
        the padding between experts is always zero. Without `do_cpu_sync`, the results have room
        for the worst case. A `handle` takes the place of `topk_idx`, and then no host waits.
        """
        exchange, sms = self._held.exchange(), num_sms or self.get_theoretical_num_sms(0, 0)
        rows, scales = split_rows(x)
        by_columns = scales is not None and use_tma_aligned_col_major_sf
        sf_layout = SfLayout.layout_column_major if by_columns else SfLayout.layout_linear
        counted, cached = cumulative_local_expert_recv_stats, None
        if handle is not None:
            if topk_idx is not None or do_cpu_sync:
                raise ValueError("with a handle, pass neither topk_idx nor do_cpu_sync")
            cached = _routes_again(
                handle,
                do_expand,
                num_experts=num_experts,
                expert_alignment=expert_alignment,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
            )
            topk_idx = handle.topk_idx
        elif topk_idx is None or num_experts is None:
            raise ValueError("pass a handle, or topk_idx and num_experts")
        most = num_max_tokens_per_rank or (handle or self).num_max_tokens_per_rank
        if len(rows) > whole_number(
            "num_max_tokens_per_rank", most, 1, (1 << 31) // self.num_ranks
        ):
            raise ValueError(f"{len(rows)} tokens exceed the maximum of {most}")
        given = CompactRows(rows, scales, topk_idx, topk_weights)

        def send() -> tuple[CompactRoutes, CompactRows, Tensor]:
            wait_for(previous_event_before_epilogue)
            sent = exchange.checked(given, None, sf_layout)
            if cached is not None:
                return cached, exchange.dispatch(cached, sent, sms, sf_layout, counted), topk_idx
            assert sent.ids is not None
            assert num_experts is not None
            kept = topk_idx.clone() if do_handle_copy else topk_idx
            routes = exchange.route(
                exchange.count(sent.ids, num_experts),
                sms,
                alignment=expert_alignment or 1,
                room=None if do_cpu_sync in (None, True) else Room(most, self.num_ranks * most),
                origin_columns=2 + sent.ids.shape[1],
                origin_stride=most,
                expands=sent.ids if do_expand else None,
                cumulative_counts=counted,
            )
            return routes, exchange.dispatch(routes, sent, sms, sf_layout), kept

        (routes, got, kept), event = self._stream.run(
            send, (given, cached, counted), previous_event, async_with_compute_stream
        )
        handle = handle or EPHandle(routes, kept, most, sms)
        return joined(got.rows, got.scales), got.ids, got.weights, handle, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """For each token the sum of its rows, unweighted, plus `bias`; that of its `topk_weights`;
        and an event. The SMs are by default those of the dispatch."""
        exchange, routes, addends = self._held.exchange(), _routes_of(handle), biases(bias)

        def send() -> tuple[Tensor, Tensor | None]:
            wait_for(previous_event_before_epilogue)
            return exchange.combine(routes, x, num_sms or handle.num_sms, topk_weights, addends)

        inputs = routes, x, topk_weights, addends
        sums, event = self._stream.run(send, inputs, previous_event, async_with_compute_stream)
        return (*sums, event)


def _size_hint(ranks: int, max_tokens: int, hidden: int) -> int:
    max_tokens = whole_number("num_max_tokens_per_rank", max_tokens, 1, 1 << 31)
    batch_bytes = ranks * max_tokens * 2 * whole_number("hidden", hidden, 1, 1 << 31)
    return round_up(CompactExchange.size_for(ranks, _SMS_ALONE, batch_bytes), _SIZE_ALIGNMENT)


def _routes_of(handle: object) -> CompactRoutes:
    if not isinstance(handle, EPHandle):
        raise TypeError(f"handle must come from dispatch, not be a {type(handle).__name__}")
    return handle._routes


def _routes_again(handle: EPHandle, expands: bool, **repeated: int | None) -> CompactRoutes:
    routes = _routes_of(handle)
    for name, value in repeated.items():
        if value not in (None, getattr(handle, name)):
            raise ValueError(f"{name} must be the handle's, {getattr(handle, name)}, not {value}")
    if expands and not handle.do_expand:
        raise ValueError("do_expand needs a handle from a dispatch with do_expand")
    return routes if expands else dataclasses.replace(routes, expanded_rows=None)
