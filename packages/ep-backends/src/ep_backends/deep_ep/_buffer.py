"""DeepEP's `Buffer`: its signatures, and what they mean for the two modes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.settings import flag, whole_number
from mnnvl_memory.sizes import round_up
from mnnvl_memory.votes import require_equal
from mnnvl_memory.workspace import Workspace
from moe_a2a import SfLayout
from moe_a2a.one_sided import ByExpertExchange, CompactRoutes, CompactRows, PickCounts, Room
from moe_a2a.tensors import check_output, check_rows

from . import _low_latency, _normal
from ._events import CommStream, EventHandle, EventOverlap, event_if
from ._low_latency import HeldByExpert, Hook, as_tiles
from ._low_latency_tiers import TieredByExpert
from ._normal import Config, HeldCompact
from ._ranks import Bias, Ranks, Rows, biases, joined, refuse, split_rows

Tensor = torch.Tensor
#: The most tokens per rank with `num_worst_tokens`, where no host learns how many there are.
_MOST_UNCOUNTED_TOKENS = 1 << 16


class Buffer:
    """Dispatch and combine among the ranks of `group`, in one NVLink domain or several. Collective.

    Args:
        group: A process group or one of our communicators. Otherwise `comm` is mpi4py's.
        num_nvl_bytes: The most memory that the normal mode takes, for any number of tokens.
        num_rdma_bytes: The memory of the low-latency mode: `get_low_latency_rdma_size_hint` of
            the largest shape. With zero, the first call allocates for its own shape.
        enable_shrink: A rank that is late by half of `MNNVL_TIMEOUT_SEC` is masked, and the
            others go on. It needs ranks in one domain.

    The remaining arguments tune DeepEP's transports, and have no effect.
    """

    #: The SMs of the normal mode, unless a call has a `config`.
    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: DeviceLike = None,
    ) -> None:
        self._ranks = ranks = Ranks(group, comm, device)
        self.group, self.rank, self.group_size = group or comm, ranks.rank, ranks.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = flag("low_latency_mode", low_latency_mode)
        self.enable_shrink = flag("enable_shrink", enable_shrink)
        self.explicitly_destroy = explicitly_destroy
        shared = ("num_nvl_bytes", "num_rdma_bytes", "low_latency_mode", "enable_shrink")
        require_equal(
            ranks.comm, "the buffer's arguments", {it: getattr(self, it) for it in shared}
        )
        for name in shared[:2]:
            whole_number(name, getattr(self, name), 0, 1 << 62)
        if self.enable_shrink and ranks.spans_domains:
            raise NotImplementedError(
                f"enable_shrink needs ranks in one NVLink domain, not {ranks.domains}: NCCL cannot "
                "go on without a rank"
            )
        self._stream = CommStream(ranks.device)
        self._channel_starts = torch.zeros(ranks.size, 1, dtype=torch.int32, device=ranks.device)
        self._normal = HeldCompact(ranks, num_nvl_bytes)
        size = num_rdma_bytes * self.low_latency_mode
        self._low_latency = (
            TieredByExpert(ranks, size)
            if ranks.spans_domains
            else HeldByExpert(ranks, size, self.enable_shrink)
        )

    def destroy(self) -> None:
        """Free the workspaces. Repeatable, and never waits for another rank."""
        self._normal.destroy()
        self._low_latency.destroy()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """True: the kernels need SM90 or later."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Set `num_sms`, to the same value on every rank."""
        Buffer.num_sms = Config(new_num_sms).num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """An event on the current stream, for `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """A config with `num_sms`, for any number of ranks."""
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        """The same as for dispatch."""
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of the calls with `async_finish` in the normal mode. CPU ranks have none."""
        return self._stream.stream

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """An empty tensor. Callers zero DeepEP's memory after a fault; ours needs no such help."""
        refuse(size=size, offset=offset)
        return torch.empty(0, dtype=dtype, device=self._ranks.device)

    # The normal mode.

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Tokens for each rank, for each domain (None if there is one) and for each expert,
        `is_token_in_rank` and an event."""
        exchange, tiers = self._normal.exchange(), self._normal.tiers

        def count() -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
            per_rank, per_expert, goes_to = exchange.count(topk_idx, num_experts)
            per_domain = None if tiers is None else tiers.tokens_per_domain(goes_to)
            return per_rank, per_domain, per_expert, goes_to

        layout, event = self._stream.run(count, (topk_idx,), previous_event, async_finish)
        return (*layout, event)

    def dispatch(
        self,
        x: Rows,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        """Send each token once to each of its ranks, as the layout or an earlier `handle` says.

        Returns the received rows in order of source and token, their ids (local, or -1) and
        weights, each local expert's picks rounded up to `expert_alignment`, a handle and an event.
        With a `handle`, only the rows and the event. With `num_worst_tokens` there are that many
        rows, the spare ones have the ids -1, and the list is empty. Otherwise the host waits once.
        """
        exchange, sms = self._normal.exchange(), self._sms(config)
        given = CompactRows(*split_rows(x), topk_idx, topk_weights)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("with a handle, pass neither topk_idx nor topk_weights")
            cached = _normal.routes_of(handle)
            again = functools.partial(exchange.dispatch, cached, given, sms)
            got, event = self._stream.run(again, (given, cached), previous_event, async_finish)
            return joined(got.rows, got.scales), None, None, None, None, event
        if num_tokens_per_rank is None or is_token_in_rank is None or num_tokens_per_expert is None:
            raise ValueError("pass a handle, or what get_dispatch_layout has returned")
        counts = PickCounts(num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank)
        room = Room(_MOST_UNCOUNTED_TOKENS, num_worst_tokens) if num_worst_tokens else None

        def send() -> tuple[CompactRoutes, CompactRows]:
            sent = exchange.checked(given, len(counts.goes_to), SfLayout.layout_linear)
            routes = exchange.route(counts, sms, alignment=expert_alignment, room=room)
            return routes, exchange.dispatch(routes, sent, sms)

        (routes, got), event = self._stream.run(send, (given, counts), previous_event, async_finish)
        per_expert = [round_up(count, routes.alignment) for count in routes.counts or ()]
        if self._ranks.spans_domains:
            made = _normal.Handle.across(routes, counts, num_tokens_per_rdma_rank)
        else:
            made = _normal.Handle.of(routes, counts, self._channel_starts)
        return joined(got.rows, got.scales), got.ids, got.weights, per_expert, made, event

    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """For each token the sum of its rows, unweighted, plus `bias`; that of its `topk_weights`;
        and an event."""
        exchange, routes, addends = self._normal.exchange(), _normal.routes_of(handle), biases(bias)
        sums, event = self._stream.run(
            lambda: exchange.combine(routes, x, self._sms(config), topk_weights, addends),
            (routes, x, topk_weights, addends),
            previous_event,
            async_finish,
        )
        return (*sums, event)

    # The low-latency mode.

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes that the low-latency mode takes on each rank, for `num_rdma_bytes`."""
        return ByExpertExchange.size_for(
            num_ranks, num_max_dispatch_tokens_per_rank, hidden, num_experts
        )

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """With `enable_shrink`, mask any rank that does not come. No memory needs cleaning."""
        if self.enable_shrink:
            shape = num_max_dispatch_tokens_per_rank, hidden, num_experts
            self._by_expert().exchange(shape).call_roll()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        topk_weights: Tensor | None = None,
    ) -> tuple[Rows, Tensor, Any, EventOverlap, Hook]:
        """Send tokens to their experts, without synchronising the host.

        Returns rows `[local experts, ranks × max tokens, hidden]` (with their scales, if
        quantised), each expert's count, a handle, an event and a hook. With `return_recv_hook`,
        they are valid only after `hook()`. `topk_weights` has no effect: combine takes them.
        `dispatch_wait_recv_cost_stats`, int64 `[ranks]`, gains the nanoseconds waited for each.
        """
        check_rows("x", x, None, self._ranks.device)
        options = _low_latency.format_options(
            use_fp8, round_scale, use_ue8m0, use_nvfp4, x_global_scale
        )
        (rows, scales, _, counts, _), handle, hook = self._by_expert().dispatch(
            x,
            topk_idx,
            (num_max_dispatch_tokens_per_rank, x.shape[1], num_experts),
            not return_recv_hook,
            cumulative_counts=cumulative_local_expert_recv_stats,
            waited_ns=dispatch_wait_recv_cost_stats,
            **options,
        )
        if use_nvfp4 and scales is not None:
            rows, scales = rows.permute(1, 2, 0), as_tiles(scales, rows.shape[1])
        return joined(rows, scales), counts, handle, event_if(async_finish), hook

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor | None = None,
        swizzle_scales: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[tuple[Tensor, ...], Tensor, Any, EventOverlap, Hook]:
        """The same for rows that are NVFP4 already. It returns their `per_token_scale` too."""
        check_rows("x", x, None, self._ranks.device)
        got, handle, hook = self._by_expert().dispatch(
            x,
            topk_idx,
            (num_max_dispatch_tokens_per_rank, 2 * x.shape[1], num_experts),
            not return_recv_hook,
            scales=x_scales,
            token_scales=per_token_scale,
            sf_layout=SfLayout.layout_128x4 if swizzle_scales else SfLayout.layout_linear,
        )
        assert got.scales is not None
        scales = as_tiles(got.scales, got.rows.shape[1]) if swizzle_scales else got.scales
        packed = tuple(it for it in (got.rows, scales, got.token_scales) if it is not None)
        return packed, got.counts, handle, event_if(async_finish), hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """BF16 memory for the expert output, which `low_latency_combine(zero_copy=True)` reads."""
        held = _low_latency.checked(handle)
        origins, hidden = held.routes.origins, held.shape[1]
        if held.combine_buffer is None:
            held.combine_buffer = origins.new_empty(*origins.shape, hidden, dtype=torch.bfloat16)
        return held.combine_buffer

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """The weighted sum of each token's expert outputs, an event and a hook.

        The inputs are free when this returns. With `return_recv_hook`, the sum is valid after
        `hook()`. `overlap` is refused, and the arguments after it matter only with it.
        """
        refuse(use_logfmt=use_logfmt, overlap=overlap)
        held = _low_latency.checked(handle)
        if zero_copy:
            if held.combine_buffer is None:
                raise ValueError(
                    "zero_copy needs get_next_low_latency_combine_buffer(handle) first"
                )
            x = held.combine_buffer
        combined, hook = self._by_expert().combine(
            held, x, topk_idx, topk_weights, out, not return_recv_hook, combine_wait_recv_cost_stats
        )
        return combined, event_if(async_finish), hook

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Write 1 for each masked rank, without synchronising. After a fault, all are masked."""
        exchange, device = self._shrinking().rounds, self._ranks.device
        check_output("mask_status", mask_status, (self.group_size,), torch.int32, device)
        with torch.inference_mode():  # There any tensor can be written, as by a kernel.
            mask_status.copy_(exchange.left_out())

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Mask or unmask a rank, in captured graphs too."""
        self._shrinking().rounds.leave_out(rank_to_mask, flag("mask", mask))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask all ranks, and forget all rounds and faults. Graphs stay valid.

        It waits for no other rank, but every rank that is to go on must call it equally often.
        """
        workspace = self._shrinking()
        workspace.restart_alone(workspace.rounds.restart)

    def _sms(self, config: Config | None) -> int:
        return self.num_sms if config is None else config.num_sms

    def _by_expert(self) -> HeldByExpert:
        if not self.low_latency_mode:
            raise RuntimeError("this call needs a Buffer with low_latency_mode=True")
        return self._low_latency

    def _shrinking(self) -> Workspace[ByExpertExchange]:
        owner = self._low_latency.owner
        if owner is None or not self.enable_shrink:
            raise RuntimeError(
                "the mask needs a Buffer with low_latency_mode=True and enable_shrink=True, which "
                "was given num_rdma_bytes or has dispatched"
            )
        return owner.workspace
