"""The exchange by expert between CPU ranks: torch operations over shared memory.

A send writes into each peer's bank and posts once, and a wait takes one post from each peer. The
banks are safe for the reasons in `csrc/turns.cuh`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from mnnvl_memory import formats
from mnnvl_memory.faults import Fault
from mnnvl_memory.host_signals import HostSignals

from ...tensors import as_bytes
from .. import _abi
from .._rank import Halves
from . import abi
from . import by_expert_shapes as shapes
from .by_expert_shapes import (
    COMBINE,
    DISPATCH,
    ROLL_CALL,
    Answered,
    CombineShape,
    DispatchShape,
    ExpertRoutes,
    ExpertRows,
    Run,
    Sent,
)
from .host_roll_call import call_roll
from .memory import COMBINE_STEP, DISPATCH_STEP, FLAGS_OFFSET, RoutedMemory


class HostByExpert:
    def __init__(self, memory: RoutedMemory, bank_bytes: int, sms: int, calls_roll: bool) -> None:
        self._memory, self._bank_bytes, self._calls_roll = memory, bank_bytes, calls_roll
        workspace = memory.workspace
        self._control = _abi.Control.from_address(workspace[memory.rank].data_ptr())
        table = workspace[:, shapes.SIGNALS_OFFSET : shapes.INBOX_OFFSET]
        self._signals = HostSignals(table, memory.rank, memory.monitor)
        words = workspace[:, FLAGS_OFFSET : FLAGS_OFFSET + abi.Mailbox.flags.size].view(torch.int64)
        #: [receiver, bank, source]: a signature and a token count.
        self._headers = words.unflatten(1, (abi.BANKS, -1, 2))
        self._sent = 0

    def reset(self) -> None:
        self._signals.reset()
        self._sent = 0

    def follow(self) -> None:
        """CPU ranks have no streams."""

    def begin(self, waited_ns: torch.Tensor | None) -> None:
        def forget_old_posts(peer: int) -> None:
            while self._signals.poll(peer):
                pass

        if self._calls_roll:
            with self._step(ROLL_CALL, self._sent + 1, waited_ns):
                call_roll(self._memory, self._peers(), ROLL_CALL, self._sent + 1, forget_old_posts)

    def run_on(self, stream: object, launch: Callable[[], None]) -> None:
        launch()

    def plan_dispatch(self, shape: DispatchShape) -> Callable[[Sent, ExpertRows], Run]:
        return lambda sent, received: functools.partial(self._dispatch, shape, sent, received)

    def plan_combine(self, shape: CombineShape) -> Callable[[Answered], Run]:
        def start(given: Answered) -> Run:
            kept = given._replace(ids=given.ids.clone(), weights=given.weights.clone())
            return functools.partial(self._combine, shape, kept)

        return start

    @contextmanager
    def _step(self, phase: int, number: int, waited_ns: torch.Tensor | None) -> Iterator[None]:
        read = self._memory.monitor.tally.read
        before = {} if waited_ns is None else read().waited_sec
        with self._memory.host_step(phase, number):
            yield
            if waited_ns is not None:
                for peer, seconds in read().waited_sec.items():
                    waited_ns[peer] += round((seconds - before.get(peer, 0)) * 1e9)

    def _peers(self) -> list[int]:
        active = int.from_bytes(self._control.active, "little")
        return [peer for peer in range(self._memory.ranks) if active >> peer & 1]

    def _bank(self, number: int) -> int:
        return 0 if self._calls_roll else number % abi.BANKS

    def _matrix(self, rank: int, number: int, offset: int, rows: int, width: int) -> torch.Tensor:
        start = self._memory.inbox_offset + self._bank(number) * self._bank_bytes + offset
        return self._memory.workspace[rank, start : start + rows * width].view(rows, width)

    def _post(self, peer: int, signature: int, tokens: int = 0) -> None:
        header = self._headers[peer, self._bank(self._sent), self._memory.rank]
        header.copy_(torch.tensor([signature, tokens]))
        self._signals.post([peer])

    def _await(self, peer: int, phase: int, number: int, signature: int) -> int:
        """Returns the peer's token count."""
        self._signals.wait([peer], phase, number)
        theirs, tokens = self._headers[self._memory.rank, self._bank(number), peer].tolist()
        if theirs != signature:
            self._memory.monitor.fail(Fault.MISMATCH, peer, phase, number)
        return int(tokens)

    def _dispatch(
        self, shape: DispatchShape, sent: Sent, received: ExpertRows, halves: Halves, later: int
    ) -> None:
        self._sent += halves[0]
        number, capacity = self._sent - later, shape.capacity
        widths = 4 * capacity.top_k, *shape.wire_bytes
        places = list(zip(capacity.dispatch_offsets(shape.wire_bytes)[2:], widths, strict=False))

        def inbox(rank: int) -> list[torch.Tensor]:
            rows = capacity.rows_per_expert
            return [self._matrix(rank, number, offset, rows, width) for offset, width in places]

        with self._step(DISPATCH, number, sent.waited_ns):
            if halves[0]:
                self._send_tokens(shape, sent, received.routes, inbox)
            if halves[1]:
                matrices = inbox(self._memory.rank)
                self._receive_tokens(shape, sent, received, matrices, number)

    def _send_tokens(
        self,
        shape: DispatchShape,
        sent: Sent,
        routes: ExpertRoutes,
        inbox: Callable[[int], list[torch.Tensor]],
    ) -> None:
        capacity, peers, payloads = shape.capacity, self._peers(), sent.payloads
        ids = _valid(sent.ids, capacity.experts)
        owners = ids // capacity.local_experts
        owners = torch.where(torch.isin(owners, torch.tensor(peers)), owners, -1)
        _own_picks(routes).copy_(torch.stack((ids, owners), dim=-1))
        if (quantization := shape.quantization) is not None and shape.format != "nvfp4":
            payloads = list(quantization.apply(payloads[0], 1.0))
        first = self._memory.rank * capacity.max_tokens
        self._memory.monitor.tally.count_step(DISPATCH_STEP, shape.tokens)
        for peer in peers:
            entries, *matrices = inbox(peer)
            entries[first : first + shape.tokens] = as_bytes(ids)
            tokens = (owners == peer).any(1).nonzero().flatten()
            for matrix, payload in zip(matrices, payloads, strict=True):
                matrix[first + tokens] = as_bytes(payload)[tokens]
            self._post(peer, shape.signature, shape.tokens)
            self._memory.count_sent(DISPATCH_STEP, peer, len(tokens), sum(shape.wire_bytes))

    def _receive_tokens(
        self,
        shape: DispatchShape,
        sent: Sent,
        received: ExpertRows,
        inbox: list[torch.Tensor],
        number: int,
    ) -> None:
        capacity, routes, own = shape.capacity, received.routes, self._memory.rank
        ids = torch.full((capacity.ranks, capacity.max_tokens, capacity.top_k), -1)
        routes.labels.zero_()
        for peer in self._peers():
            tokens = self._await(peer, DISPATCH, number, shape.signature)
            ids[peer, :tokens] = inbox[0].view(torch.int32).view_as(ids)[peer, :tokens]
            with_roll = self._calls_roll and peer != own
            routes.labels[peer] = (self._control.roll_calls[peer] if with_roll else number) % 2**31
        slots, first_expert = _slots(routes).fill_(-1), own * capacity.local_experts
        for expert in range(capacity.local_experts):
            is_pick = ids == first_expert + expert
            chosen = is_pick.any(2)
            rows, counts = chosen.flatten().nonzero().flatten(), chosen.sum(1)
            slot = chosen.flatten().cumsum(0).view_as(chosen) - 1 + expert * chosen.numel()
            slots.copy_(torch.where(is_pick, slot[..., None], slots))
            received.counts[expert] = len(rows)
            routes.ranges[expert] = (counts.cumsum(0) - counts) << 32 | counts
            routes.origins[expert, : len(rows)] = rows % capacity.max_tokens
            if len(rows):
                _deliver(shape, sent, received, expert, [it[rows] for it in inbox[1:]])
        if sent.cumulative_counts is not None:
            sent.cumulative_counts.add_(received.counts)

    def _combine(self, shape: CombineShape, given: Answered, halves: Halves, later: int) -> None:
        self._sent += halves[0]
        number, own, routes = self._sent - later, self._memory.rank, given.routes
        picks, width = _slots(routes)[0].numel(), shape.hidden * shape.dtype.itemsize
        signatures = [shape.signature + (label << 32) for label in routes.labels.tolist()]
        with self._step(COMBINE, number, given.waited_ns):
            if halves[0]:
                self._memory.monitor.tally.count_step(COMBINE_STEP, 0)
            for peer in self._peers() * halves[0]:
                slots = _slots(routes)[peer].flatten()
                used = (slots >= 0).nonzero().flatten()
                rows = as_bytes(given.rows.flatten(0, 1)[slots[used]])
                self._matrix(peer, number, 0, picks, width)[used] = rows
                self._post(peer, signatures[peer])
                self._memory.count_sent(COMBINE_STEP, peer, len(used), width)
            if not halves[1]:
                return
            for peer in (peers := self._peers()):
                self._await(peer, COMBINE, number, signatures[peer])
            inbox = self._matrix(own, number, 0, picks, width).view(shape.dtype)
            rows = inbox.view(-1, shape.capacity.top_k, shape.hidden)[: shape.tokens]
            given.output.copy_(self._sum(shape, given, rows, peers, number))

    def _sum(
        self,
        shape: CombineShape,
        given: Answered,
        rows: torch.Tensor,
        peers: list[int],
        number: int,
    ) -> torch.Tensor:
        ids = _valid(given.ids, shape.capacity.experts)
        dispatched, owners = _own_picks(given.routes).unbind(-1)
        is_same = ids[:, :, None] == dispatched[:, None, :]
        if ((ids >= 0) & ~is_same.any(2)).any():
            self._memory.monitor.fail(Fault.MISUSE, self._memory.rank, COMBINE, number)
        picks = is_same.int().argmax(2)
        owners = torch.where(ids >= 0, owners.gather(1, picks), -1)
        terms = rows.take_along_dim(picks[..., None], 1).float() * given.weights[..., None]
        total = torch.zeros(shape.tokens, shape.hidden, dtype=torch.float32)
        for peer in peers:
            of_rank = torch.zeros_like(total)
            for pick in range(shape.capacity.top_k):
                of_rank += torch.where(owners[:, pick, None] == peer, terms[:, pick], 0)
            total += of_rank.to(shape.dtype)
        return total


def _deliver(
    shape: DispatchShape, sent: Sent, received: ExpertRows, expert: int, parts: list[torch.Tensor]
) -> None:
    """`parts` are an expert's rows of each matrix of the inbox."""
    if shape.format == "nvfp4":
        assert sent.global_scales is not None
        scale = sent.global_scales[expert % len(sent.global_scales)]
        parts = [as_bytes(it) for it in formats.quantize_nvfp4(parts[0].view(shape.dtype), scale)]
    count = len(parts[0])
    received.rows[expert, :count].view(torch.uint8).copy_(parts[0])
    if (matrix := shape.scales) is not None and received.scales is not None:
        memory = torch.empty(0, dtype=torch.uint8).set_(received.scales.untyped_storage())
        matrix.write(memory.view(-1, matrix.size)[expert], torch.arange(count), parts[1])
    if received.token_scales is not None:
        received.token_scales[expert, :count] = parts[-1].view(torch.float32).flatten()


def _valid(ids: torch.Tensor, experts: int) -> torch.Tensor:
    return torch.where((ids >= 0) & (ids < experts), ids, -1).int()


def _own_picks(routes: ExpertRoutes) -> torch.Tensor:
    """[token, pick]: its id, and the rank that it went to or -1."""
    top_k = routes.capacity.top_k
    return routes.kept[shapes.KEPT_HEAD :][: 2 * routes.tokens * top_k].view(-1, top_k, 2)


def _slots(routes: ExpertRoutes) -> torch.Tensor:
    """[source, token, pick]: its row among this rank's, or -1."""
    ranks, max_tokens, _, top_k = routes.capacity
    return routes.kept[-ranks * max_tokens * top_k :].view(ranks, max_tokens, top_k)
