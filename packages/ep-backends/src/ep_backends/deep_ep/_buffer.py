"""DeepEP's `Buffer`: its signatures, and what they mean for the two modes."""

from __future__ import annotations

from typing import Any

import torch

from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.settings import flag, whole_number
from mnnvl_memory.sizes import round_up
from mnnvl_memory.votes import require_equal
from moe_a2a import ExpertPlacement, SfLayout
from moe_a2a.tensors import SUMMABLE_DTYPES, check_device, check_output, check_rows

from .._backends.one_sided.backend import get_workspace_size_per_rank
from .._backends.one_sided.low_latency import ShrinkingBackend
from .._checks import check_weights
from . import _low_latency, _normal
from ._events import CommStream, EventHandle, EventOverlap, event_if
from ._low_latency import Hook, LowLatency, Shape, as_tiles
from ._normal import Config, Normal
from ._ranks import Bias, Ranks, Rows, biases, localized, refuse, split_rows

Tensor = torch.Tensor
#: What each size hint was for. A buffer is told only the size, and can then allocate at creation.
_hinted_shapes: dict[tuple[int, int], Shape] = {}


class Buffer:
    """Dispatch and combine among the ranks of `group`, which share one NVLink domain. Collective.

    Args:
        group: A process group or one of our communicators. Otherwise `comm` is mpi4py's.
        num_nvl_bytes: About how much memory the normal mode takes, from its first call on.
        num_rdma_bytes: The result of `get_low_latency_rdma_size_hint`. With any other size, the
            low-latency mode allocates in its first call.
        enable_shrink: A rank that is late by half of `MNNVL_TIMEOUT_SEC` is masked, and the
            others go on.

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
        hinted = _hinted_shapes.get((num_rdma_bytes, ranks.size)) if self.low_latency_mode else None
        shared = ("num_nvl_bytes", "num_rdma_bytes", "low_latency_mode", "enable_shrink")
        arguments = {name: getattr(self, name) for name in shared}
        require_equal(ranks.comm, "the buffer's arguments", {**arguments, "size hint": hinted})
        self._is_destroyed = False
        self._stream = CommStream(ranks.device)
        self._normal = Normal(ranks, whole_number("num_nvl_bytes", num_nvl_bytes, 0, 1 << 62))
        self._low_latency = LowLatency(ranks, self.enable_shrink)
        if hinted is not None:
            self._low_latency.slots_for(hinted)

    def destroy(self) -> None:
        """Free the workspaces. Repeatable, and never waits for another rank."""
        self._is_destroyed = True
        for backend in (*self._normal, *self._low_latency):
            backend.destroy()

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
        """The stream of the normal mode. CPU ranks have none."""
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
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Tokens for each rank, None, tokens for each expert, `is_token_in_rank` and an event."""
        (per_rank, per_expert, goes_to), event = self._stream.run(
            lambda: _normal.dispatch_layout(topk_idx, num_experts, self._ranks),
            (topk_idx,),
            previous_event,
            async_finish,
        )
        return per_rank, None, per_expert, goes_to, event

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
        With a `handle`, only the rows and the event.
        """
        refuse(num_worst_tokens=num_worst_tokens)
        sms, device = self._normal_sms(config), self._ranks.device
        alignment = whole_number("expert_alignment", expert_alignment, 1, 1 << 30)
        rows, scales = split_rows(x)
        named = {"x": rows, "scales": scales, "topk_idx": topk_idx, "topk_weights": topk_weights}
        payloads = {name: tensor for name, tensor in named.items() if tensor is not None}
        for name, tensor in payloads.items():
            check_rows(name, tensor, len(rows), device)
        if handle is not None and (topk_idx is not None or topk_weights is not None):
            raise ValueError("with a handle, pass neither topk_idx nor topk_weights")
        if topk_weights is not None:
            if topk_idx is None:
                raise ValueError("topk_weights needs topk_idx")
            check_weights(topk_weights, len(rows), topk_idx.shape[1], device)

        def send() -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Any]:
            sent, counts, made = list(payloads.values()), None, None
            if handle is not None:
                tensors = self._normal.dispatch_again(sent, handle, sms)
            elif is_token_in_rank is None or num_tokens_per_expert is None:
                raise ValueError("pass a handle, or what get_dispatch_layout has returned")
            else:
                check_device("num_tokens_per_expert", num_tokens_per_expert, device)
                layout = is_token_in_rank, num_tokens_per_expert
                tensors, totals, made = self._normal.dispatch(sent, *layout, sms)
                experts = ExpertPlacement(len(totals), self.group_size).experts_of(self.rank)
                counts = [round_up(totals[expert], alignment) for expert in experts]
            got = dict(zip(payloads, tensors, strict=True))
            ids, weights = got.get("topk_idx"), got.get("topk_weights")
            if ids is not None:
                ids = localized(ids, experts)
                weights = None if weights is None else weights.masked_fill_(ids < 0, 0)
            received = got["x"] if scales is None else (got["x"], got["scales"])
            return received, ids, weights, counts, made

        inputs = (*payloads.values(), is_token_in_rank, num_tokens_per_expert)
        results, event = self._stream.run(send, inputs, previous_event, async_finish)
        return (*results, event)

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
        sms = self._normal_sms(config)
        if not isinstance(handle, _normal.Handle):
            raise TypeError(f"handle must come from dispatch, not be a {type(handle).__name__}")
        for name, tensor in {"x": x, "topk_weights": topk_weights}.items():
            if tensor is not None:
                check_rows(name, tensor, handle.received, self._ranks.device)
                room = handle.params.combine_bytes_per_token
                if tensor.dtype not in SUMMABLE_DTYPES or tensor.shape[1] * tensor.itemsize > room:
                    raise ValueError(
                        f"{name} must be BF16, FP16 or FP32, in up to {room} bytes a row"
                    )
        addends = biases(bias, (len(handle.routes), x.shape[1]))

        def send() -> tuple[Tensor, Tensor | None]:
            combined = self._normal.combine(x, handle, sms)
            if addends:
                combined = sum(addends, combined.float()).to(x.dtype)
            if topk_weights is None:
                return combined, None
            return combined, self._normal.combine(topk_weights, handle, sms)

        inputs = (x, topk_weights, *addends)
        results, event = self._stream.run(send, inputs, previous_event, async_finish)
        return (*results, event)

    # The low-latency mode.

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The bytes that the low-latency mode takes on each rank, for `num_rdma_bytes`."""
        shape = Shape(num_max_dispatch_tokens_per_rank, hidden, num_experts)
        size = 2 * get_workspace_size_per_rank(num_ranks, shape.params())
        _hinted_shapes[size, num_ranks] = shape
        return size

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing: the two modes share no memory."""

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
        """
        refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        check_rows("x", x, None, self._ranks.device)
        received, handle, _, hook = self._in_low_latency_mode().dispatch(
            Shape(num_max_dispatch_tokens_per_rank, x.shape[1], num_experts),
            x,
            topk_idx,
            cumulative_local_expert_recv_stats,
            return_recv_hook,
            **_low_latency.format_options(
                use_fp8, round_scale, use_ue8m0, use_nvfp4, x_global_scale
            ),
        )
        rows, scales = received.hidden_states, received.hidden_states_scale
        if use_nvfp4 and scales is not None:
            rows, scales = rows.permute(1, 2, 0), as_tiles(scales, rows.shape[1])
        packed = rows if scales is None else (rows, scales)
        return packed, received.expert_counts, handle, event_if(async_finish), hook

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
        device = self._ranks.device
        check_rows("x", x, None, device)
        check_rows("topk_idx", topk_idx, len(x), device)
        as_weights = None
        if per_token_scale is not None:
            check_output("per_token_scale", per_token_scale, (len(x),), torch.float32, device)
            as_weights = per_token_scale[:, None].expand(topk_idx.shape)
        received, handle, slot, hook = self._in_low_latency_mode().dispatch(
            Shape(num_max_dispatch_tokens_per_rank, 2 * x.shape[1], num_experts),
            x,
            topk_idx,
            None,
            return_recv_hook,
            topk_weights=as_weights,
            hidden_states_scale=x_scales,
            sf_layout=SfLayout.layout_128x4 if swizzle_scales else SfLayout.layout_linear,
        )
        rows, scales = received.hidden_states, received.hidden_states_scale
        assert scales is not None
        packed = [rows, as_tiles(scales, rows.shape[1]) if swizzle_scales else scales]
        if per_token_scale is not None:
            packed.append(slot.take_row_weights(handle.rows))
        return tuple(packed), received.expert_counts, handle, event_if(async_finish), hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """BF16 memory for the expert output, which `low_latency_combine(zero_copy=True)` reads."""
        if handle.combine_buffer is None:
            like: dict[str, Any] = {"dtype": torch.bfloat16, "device": self._ranks.device}
            handle.combine_buffer = torch.empty(*handle.rows, handle.shape.hidden, **like)
        return handle.combine_buffer  # type: ignore[no-any-return]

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

        With `return_recv_hook`, leave `x` alone until `hook()`, after which the sum is valid.
        `overlap` is refused, and the arguments after it matter only with it.
        """
        refuse(use_logfmt=use_logfmt, overlap=overlap)
        refuse(combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        if not isinstance(handle, _low_latency.Handle):
            raise TypeError("handle must come from low_latency_dispatch")
        if zero_copy:
            if handle.combine_buffer is None:
                raise ValueError(
                    "zero_copy needs get_next_low_latency_combine_buffer(handle) first"
                )
            x = handle.combine_buffer
        combined, hook = self._in_low_latency_mode().combine(
            handle, x, topk_idx, topk_weights, out, return_recv_hook
        )
        return combined, event_if(async_finish), hook

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Write 1 for each masked rank, without synchronising. After a fault, all are masked."""
        slots = self._shrinking_slots()
        check_output("mask_status", mask_status, (self.group_size,), torch.int32, slots[0].device)
        mask_status.zero_()
        for slot in slots:
            mask_status |= slot.left_out()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Mask or unmask a rank, in captured graphs too."""
        for slot in self._shrinking_slots():
            slot.leave_out(rank_to_mask, flag("mask", mask))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask all ranks, and forget all rounds and faults. Graphs stay valid.

        It waits for no other rank, but every rank that is to go on must call it equally often.
        """
        for slot in self._shrinking_slots():
            slot.restart()

    def _normal_sms(self, config: Config | None) -> int:
        self._require_alive()
        return self.num_sms if config is None else config.num_sms

    def _in_low_latency_mode(self) -> LowLatency:
        self._require_alive()
        if not self.low_latency_mode:
            raise RuntimeError("this call needs a Buffer with low_latency_mode=True")
        return self._low_latency

    def _shrinking_slots(self) -> list[ShrinkingBackend]:
        slots = [it for it in self._in_low_latency_mode() if isinstance(it, ShrinkingBackend)]
        if not slots:
            raise RuntimeError(
                "the mask needs a Buffer with enable_shrink=True, whose num_rdma_bytes is the size "
                "hint or which has dispatched"
            )
        return slots

    def _require_alive(self) -> None:
        if self._is_destroyed:
            raise RuntimeError("the buffer is destroyed")
