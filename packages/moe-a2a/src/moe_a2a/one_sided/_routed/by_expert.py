"""Dispatch into a fixed number of rows for each expert, without ever waiting for the host.

A step is a dispatch or a combine. Any number of routes may be live, and each can be combined any
number of times, in an order that all ranks share. Sending waits for no peer. `csrc/turns.cuh` has
the protocol.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.formats import ROW_FORMATS
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import round_up

from ...quantization import Format, ScaleMatrix, SfLayout
from ...tensors import MAX_TOP_K, SUMMABLE_DTYPES, check_device, check_output, check_rows
from .. import _abi
from .._layout import ALIGNMENT
from .._rank import BOTH, SEND, WAIT
from . import abi
from . import by_expert_shapes as shapes
from .by_expert_cuda import CudaByExpert
from .by_expert_host import HostByExpert
from .by_expert_shapes import (
    Answered,
    Capacity,
    CombineShape,
    DispatchShape,
    ExpertRoutes,
    ExpertRows,
    Run,
    Sent,
)
from .memory import FLAGS_OFFSET, ROUTE_STEP, STEPS, RoutedMemory

#: Finishes a step that has only been sent, unless that has happened.
Hook: TypeAlias = Callable[[], None]
#: For a rank that also sends other ranks' tokens. Once a step's arguments have passed every check,
#: it gets the ids and the other matrices of the own tokens, and returns those of `max_tokens`.
Relay: TypeAlias = Callable[[list[torch.Tensor]], list[torch.Tensor]]


@dataclass(eq=False, slots=True)
class _Unfinished:
    run: Run
    stream: torch.cuda.Stream | None
    #: Those that it makes, if it is a dispatch.
    routes: ExpertRoutes | None


class _DispatchPlan(NamedTuple):
    start: Callable[[Sent, ExpertRows], Run]
    row_shape: tuple[int, int, int]
    dtype: torch.dtype
    scales: ScaleMatrix | None


class ByExpertExchange:
    """Steps over `workspace`: uint8 `[ranks, bytes]`, row r being rank r's memory.

    `sms` and `drops_late_ranks` are equal on all ranks. With the latter, each send first waits for
    the peers, and leaves out one that is late by half the timeout. Every rank calls `reset`, and
    all meet at a barrier, before the first step.
    """

    def __init__(
        self,
        workspace: torch.Tensor,
        rank: int,
        sms: int,
        *,
        drops_late_ranks: bool = False,
        timeout_sec: float | None = None,
    ) -> None:
        monitor = FaultMonitor(
            workspace.device,
            timeout_sec,
            shapes.PHASES,
            must_match="the kind of call, its handle, the token maximum, top-k, dtypes and widths",
            misuse="a combine's topk_idx names an expert that its dispatch did not, or a graph was "
            "replayed before a hook had been called",
            rank=rank,
            name="exchange by expert",
            steps=STEPS[:ROUTE_STEP],
        )
        self._memory = memory = RoutedMemory(workspace, rank, shapes.INBOX_OFFSET, monitor)
        self._bank_bytes = memory.inbox_bytes // abi.BANKS // ALIGNMENT * ALIGNMENT
        kind = CudaByExpert if workspace.is_cuda else HostByExpert
        with torch.inference_mode(False):
            self._end = kind(memory, self._bank_bytes, sms, drops_late_ranks)
        self._most_unfinished = 0 if drops_late_ranks else 1  # When a step is sent.
        self._unfinished: deque[_Unfinished] = deque()
        self._dispatches: dict[DispatchShape, _DispatchPlan] = {}
        self._combines: dict[CombineShape, Callable[[Answered], Run]] = {}
        self._restarts = 0
        self.active_ranks: Sequence[int] = range(memory.ranks)
        #: Raises the first fault, if there is one. It does not wait for the stream.
        self.check = monitor.check
        if drops_late_ranks:
            self.left_out()  # This loads torch's kernels while no rank is waiting.
            self._active_byte(rank).bitwise_and_(0).bitwise_or_(0)

    @staticmethod
    def size_for(ranks: int, max_tokens: int, hidden: int, num_experts: int, top_k: int = 0) -> int:
        """The bytes per rank for BF16 rows of `hidden`, or narrower ones. By default, any top-k."""
        top_k = min(top_k or num_experts, MAX_TOP_K)
        capacity = _checked_capacity(ranks, max_tokens, num_experts, top_k)
        row_bytes = 2 * whole_number("hidden", hidden, 1, 1 << 24)
        # Scales of very short rows can take more than quantising saves.
        sent = capacity.dispatch_offsets([row_bytes, 4, 4])[-1]
        return _size_with_banks_of(max(sent, capacity.combine_offsets(row_bytes)[-1]))

    def reset(self, active_ranks: Sequence[int] = ()) -> None:
        """Forget all steps, faults and masks. No rank may be running a step."""
        self._restarts = 0
        self._start_afresh(0)

    def restart(self) -> None:
        """`reset` on this rank alone, where late ranks are dropped. It needs no barrier.

        Two ranks take part in each other's steps only if they have restarted equally often.
        """
        self._restarts += 1
        self._start_afresh(FLAGS_OFFSET)  # A peer may have called the roll already.

    def require_idle(self, action: str) -> None:
        if self._unfinished:
            raise RuntimeError(f"{action} is out of order: a hook has not been called")

    def left_out(self) -> torch.Tensor:
        """For each rank, on the device: int32 1 if it takes no part. After a fault, none does.

        It runs on the current stream, and so can be read beside a step that is stuck on another.
        """
        memory = self._memory
        words = memory.control(_abi.Control.active, torch.int32)
        bits = words[:, None] >> torch.arange(32, dtype=torch.int32, device=memory.device)
        return ~bits.flatten()[: memory.ranks] & 1 | memory.monitor.tripped

    def leave_out(self, rank: int, left_out: bool) -> None:
        """Where late ranks are dropped, do the same to `rank` from the next step on, or undo it."""
        rank = whole_number("rank", rank, 0, self._memory.ranks - 1)
        if left_out and rank == self._memory.rank:
            raise ValueError(f"rank {rank} cannot mask itself")
        self._finish_all_but(0)
        self._end.follow()
        byte, bit = self._active_byte(rank), 1 << rank % 8
        byte.bitwise_and_(0xFF ^ bit) if left_out else byte.bitwise_or_(bit)

    def call_roll(self) -> None:
        """Where late ranks are dropped, meet the peers as a step would."""
        self._finish_all_but(0)
        self._end.begin(None)

    def dispatch(
        self,
        rows: torch.Tensor,
        ids: torch.Tensor,
        max_tokens: int,
        num_experts: int,
        *,
        quantize: Format | None = None,
        global_scales: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        token_scales: torch.Tensor | None = None,
        sf_layout: SfLayout = SfLayout.layout_linear,
        cumulative_counts: torch.Tensor | None = None,
        waited_ns: torch.Tensor | None = None,
        wait: bool = True,
        relay: Relay | None = None,
    ) -> tuple[ExpertRows, Hook | None]:
        """Give each expert its tokens, in order of source and token. An invalid id names none.

        Rows are either quantised on the way, or bring their `scales` and FP32 `token_scales`.
        NVFP4 is made under `global_scales`, which are the receiver's. Without `wait`, the inputs
        are free when this returns, and the results are valid after the hook. The time that the step
        waits for each rank is added to `waited_ns`.
        """
        memory, device = self._memory, self._memory.device
        check_rows("x", rows, None, device)
        tokens, columns = rows.shape
        ids = memory.check_ids(ids, tokens)
        if quantize not in (None, "nvfp4") and (columns % 32 or rows.dtype != torch.bfloat16):
            (rows, scales), quantize = ROW_FORMATS[quantize].quantize(rows.detach(), 1.0), None
        payloads = [rows]
        if scales is not None:
            check_rows("the scales", scales, tokens, device)
            payloads.append(scales)
        if token_scales is not None:
            check_output("per_token_scale", token_scales, (tokens,), torch.float32, device)
            payloads.append(token_scales[:, None])
        capacity = Capacity(memory.ranks, max_tokens, num_experts, ids.shape[1])
        shape = DispatchShape(
            capacity,
            tokens if relay is None else max_tokens,
            columns,
            rows.dtype,
            quantize,
            0 if scales is None else scales.shape[1],
            None if scales is None else scales.dtype,
            sf_layout,
            token_scales is not None,
        )
        plan = self._dispatches.get(shape) or self._plan_dispatch(shape)
        if cumulative_counts is not None:
            like = (capacity.local_experts,), torch.int32, device
            check_output("cumulative_local_expert_recv_stats", cumulative_counts, *like)
        if quantize == "nvfp4":
            global_scales = self._own_global_scales(global_scales, capacity)
            global_scales = global_scales if wait else global_scales.clone()  # The hook reads them.
        self._check_waits("dispatch", waited_ns)
        received = self._allocate(shape, plan)
        if relay is not None:
            ids, *payloads = relay([ids, *payloads])
        run = plan.start(Sent(ids, payloads, global_scales, cumulative_counts, waited_ns), received)
        return received, self._step(run, wait, waited_ns, received.routes)

    def combine(
        self,
        routes: ExpertRoutes,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        output: torch.Tensor | None = None,
        wait: bool = True,
        waited_ns: torch.Tensor | None = None,
        relay: Relay | None = None,
    ) -> tuple[torch.Tensor, Hook | None]:
        """For each token, the weighted sum of the rows of those of its experts that `ids` names.

        Each rank's picks are summed in FP32 and rounded, and then the ranks' sums. Without `wait`,
        the inputs are free when this returns, and the sums are valid after the hook.
        """
        memory, device = self._memory, self._memory.device
        if routes.maker is not self:
            raise ValueError("the handle comes from another buffer")
        check_device("x", rows, device)
        if rows.shape[:-1] != routes.origins.shape or not rows.shape[2]:
            raise ValueError(
                f"x must be {[*routes.origins.shape, 'hidden']}, not {list(rows.shape)}"
            )
        ids = memory.check_ids(ids, None)
        picks = routes.tokens if relay is None else len(ids), routes.capacity.top_k
        if ids.shape != picks:
            raise ValueError(f"topk_idx must be {list(picks)}, as in the dispatch")
        weights = memory.check_weights(weights, picks)
        shape = CombineShape(routes.capacity, routes.tokens, rows.shape[2], rows.dtype)
        start = self._combines.get(shape) or self._plan_combine(shape)
        if output is None:
            output = torch.empty(shape.tokens, shape.hidden, dtype=shape.dtype, device=device)
        else:
            check_output("output", output, (shape.tokens, shape.hidden), shape.dtype, device)
        self._check_waits("combine", waited_ns)
        if relay is not None:
            ids, weights = relay([ids, weights])
        if self._unfinished and self._unfinished[-1].routes is routes:  # `_step` ends older ones.
            self._finish(self._unfinished[-1])
        run = start(Answered(routes, rows, ids, weights, output, waited_ns))
        return output, self._step(run, wait, waited_ns)

    def _check_waits(self, step: str, waited_ns: torch.Tensor | None) -> None:
        if waited_ns is not None:
            like = (self._memory.ranks,), torch.int64, self._memory.device
            check_output(f"{step}_wait_recv_cost_stats", waited_ns, *like)

    def _step(
        self,
        run: Run,
        wait: bool,
        waited_ns: torch.Tensor | None,
        routes: ExpertRoutes | None = None,
    ) -> Hook | None:
        self.check()
        self._finish_all_but(self._most_unfinished)
        stream = self._end.begin(waited_ns)
        if wait and not self._unfinished:
            run(BOTH, 0)
            return None
        run(SEND, 0)
        self._unfinished.append(sent := _Unfinished(run, stream, routes))
        if wait:
            self._finish_all_but(0)
        return None if wait else functools.partial(self._finish, sent)

    def _finish(self, sent: _Unfinished) -> None:
        """Earlier steps come first. That costs no time, since a peer has sent them first too."""
        if sent in self._unfinished:
            self.check()
            self._finish_all_but(len(self._unfinished) - 1 - self._unfinished.index(sent))

    def _finish_all_but(self, count: int) -> None:
        while len(self._unfinished) > count:
            oldest = self._unfinished.popleft()
            wait = functools.partial(oldest.run, WAIT, len(self._unfinished))
            self._end.run_on(oldest.stream, wait)

    def _active_byte(self, rank: int) -> torch.Tensor:
        return self._memory.control(_abi.Control.active, torch.uint8)[rank // 8]

    def _start_afresh(self, first_byte: int) -> None:
        memory = self._memory
        self._unfinished.clear()
        memory.clear(first_byte)
        with torch.inference_mode(False):
            everyone = bytearray(((1 << memory.ranks) - 1).to_bytes(_abi.MAX_RANKS // 8, "little"))
            active = memory.control(_abi.Control.active, torch.uint8)
            active.copy_(torch.frombuffer(everyone, dtype=torch.uint8))
            roll_calls = memory.control(_abi.Control.roll_calls, torch.int64)
            roll_calls.fill_(self._restarts * _abi.EPOCH_ROUNDS)
        self._end.reset()

    def _plan_dispatch(self, shape: DispatchShape) -> _DispatchPlan:
        capacity = _checked_capacity(*shape.capacity)
        if shape.tokens > capacity.max_tokens:
            raise ValueError(f"{shape.tokens} tokens exceed the maximum of {capacity.max_tokens}")
        if shape.format == "nvfp4" and shape.dtype != torch.bfloat16:
            raise TypeError(f"NVFP4 is made from BF16 rows, not from {shape.dtype}")
        self._require_room(capacity.dispatch_offsets(shape.wire_bytes)[-1])
        columns, dtype = shape.values
        row_shape = capacity.local_experts, capacity.rows_per_expert, columns
        plan = _DispatchPlan(self._end.plan_dispatch(shape), row_shape, dtype, shape.scales)
        self._dispatches[shape] = plan
        return plan

    def _plan_combine(self, shape: CombineShape) -> Callable[[Answered], Run]:
        if shape.dtype not in SUMMABLE_DTYPES:
            raise TypeError(f"combine takes BF16, FP16 or FP32, not {shape.dtype}")
        rows = shape.capacity.local_experts * shape.capacity.rows_per_expert
        if rows * round_up(shape.hidden * shape.dtype.itemsize, _abi.VECTOR_BYTES) >= 1 << 36:
            raise ValueError("x must take less than 64 GiB")
        self._require_room(shape.offsets[-1])
        self._combines[shape] = start = self._end.plan_combine(shape)
        return start

    def _require_room(self, bank_bytes: int) -> None:
        if bank_bytes > self._bank_bytes:
            raise ValueError(
                f"this call needs a buffer of {_size_with_banks_of(bank_bytes)} bytes, but it has "
                f"{self._memory.workspace.shape[1]}: ask the size hint for the largest shape"
            )

    def _own_global_scales(self, given: torch.Tensor | None, capacity: Capacity) -> torch.Tensor:
        each, device = capacity.local_experts, self._memory.device
        if given is None or given.numel() not in (1, each, capacity.experts):
            raise ValueError(
                f"NVFP4 needs x_global_scale: one value, or one per local expert ({each})"
            )
        check_device("x_global_scale", given, device)
        scales, first = given.detach().flatten().float(), self._memory.rank * each
        return (scales[first : first + each] if len(scales) > each else scales).contiguous()

    def _allocate(self, shape: DispatchShape, plan: _DispatchPlan) -> ExpertRows:
        capacity, device, by_row = shape.capacity, self._memory.device, plan.row_shape[:2]
        empty = functools.partial(torch.empty, dtype=torch.int32, device=device)
        scales = token_scales = None
        if (matrix := plan.scales) is not None:
            # A GEMM reads swizzled scales four columns at a time.
            allocate = torch.zeros if matrix.row_bytes % 4 else torch.empty
            scales = matrix.view(allocate(by_row[0], matrix.size, dtype=torch.uint8, device=device))
        if shape.has_token_scales:
            token_scales = empty(by_row, dtype=torch.float32)
        kept = shapes.KEPT_HEAD + (2 * shape.tokens + by_row[1]) * capacity.top_k
        ranges = empty(by_row[0], capacity.ranks, dtype=torch.int64)
        routes = ExpertRoutes(self, capacity, shape.tokens, empty(by_row), ranges, empty(kept))
        rows = empty(plan.row_shape, dtype=plan.dtype)
        return ExpertRows(rows, scales, token_scales, empty(by_row[0]), routes)


def _size_with_banks_of(bank_bytes: int) -> int:
    return shapes.INBOX_OFFSET + abi.BANKS * round_up(bank_bytes, ALIGNMENT)


def _checked_capacity(ranks: int, max_tokens: int, experts: int, top_k: int) -> Capacity:
    capacity = Capacity(
        whole_number("num_ranks", ranks, 1, _abi.MAX_RANKS),
        whole_number("num_max_dispatch_tokens_per_rank", max_tokens, 1, shapes.MAX_TOKENS),
        whole_number("num_experts", experts, 1, shapes.MAX_SCRATCH_WORDS // 2),
        top_k,
    )
    if experts % ranks:
        raise ValueError(f"{experts} experts do not divide among {ranks} ranks")
    if capacity.scratch_words > shapes.MAX_SCRATCH_WORDS:
        raise ValueError(
            f"local experts × the token maximum must be at most {32 * shapes.MAX_SCRATCH_WORDS}, "
            f"not {capacity.local_experts} × {round_up(max_tokens, 32)}"
        )
    return capacity
