"""The compact exchange between CPU ranks: torch operations around one swap of bytes.

A swap goes through each peer's part of the inbox in as many turns as the longest parcel needs. A
turn has two posts, "written" and "read", so one buffer is safe.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mnnvl_memory.faults import Fault
from mnnvl_memory.host_signals import HostSignals

from ..._placement import ExpertPlacement
from ...tensors import as_bytes
from .compact_routes import PHASE, CompactRoutes, CompactRows, PickCounts, signature_of
from .memory import COMBINE_STEP, DISPATCH_STEP, FLAGS_OFFSET, ROUTE_STEP, RoutedMemory

_HEADER_BYTES = 32


class HostCompact:
    def __init__(self, memory: RoutedMemory) -> None:
        self._memory = memory
        table = memory.workspace[:, FLAGS_OFFSET : memory.inbox_offset]
        self._signals = HostSignals(table, memory.rank, memory.monitor)
        part = memory.inbox_bytes // memory.ranks // _HEADER_BYTES * _HEADER_BYTES
        inbox = memory.workspace[:, memory.inbox_offset :][:, : memory.ranks * part]
        #: [receiver, source, byte]
        self._inbox = inbox.unflatten(1, (memory.ranks, part))
        self._rounds = 0
        #: The tokens that each source has announced.
        self._announced: list[torch.Tensor] = []

    def reset(self) -> None:
        self._signals.reset()
        self._rounds = 0

    @torch.inference_mode()
    def count(self, ids: torch.Tensor, counts: PickCounts, blocks: int) -> None:
        experts = len(counts.per_expert)
        counts.goes_to.copy_(ExpertPlacement(experts, len(counts.per_rank)).destinations(ids))
        counts.per_rank.copy_(counts.goes_to.sum(0))
        counts.per_expert.copy_(ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts))

    def announce(
        self,
        routes: CompactRoutes,
        counts: PickCounts,
        cumulative_counts: torch.Tensor | None,
        sms: int,
        expands: bool,
        waits: bool,
    ) -> list[int] | None:
        memory, goes_to, experts = self._memory, counts.goes_to, routes.local_experts
        with memory.host_step(PHASE, self._rounds + 1):
            routes.positions.copy_(torch.where(goes_to, goes_to.cumsum(0) - 1, -1))
            head = torch.cat((torch.tensor([len(goes_to)]), goes_to.sum(0), counts.per_expert))
            parcels = [torch.cat((head, it.nonzero().flatten())) for it in goes_to.unbind(1)]
            label = signature_of(f"route {routes.num_experts} {expands}", sms)
            told = [it.view(torch.int64) for it in self._swap(parcels, label)]
            memory.monitor.tally.count_step(ROUTE_STEP, 0)
            self._announced = [it[len(head) :] for it in told]
            heads = torch.stack([it[: len(head)] for it in told])
            tokens, per_rank, per_expert = heads.split((1, memory.ranks, routes.num_experts), 1)
            routes.prefix_matrix.copy_(per_rank.cumsum(0))
            routes.source_ends.copy_(routes.prefix_matrix[:, memory.rank])
            picks = routes.expert_counts.copy_(per_expert.sum(0)[experts.start : experts.stop])
            padding = -picks % routes.alignment
            routes.expert_ends.copy_((picks + padding).cumsum(0) - padding * expands)
            if cumulative_counts is not None:
                cumulative_counts.add_(picks)
            most, rows = int(tokens.max()), int(routes.source_ends[-1])
            if most > routes.room.tokens or rows > routes.room.rows:
                memory.monitor.fail(Fault.MISUSE, memory.rank, PHASE, self._rounds)
            routes.summary.copy_(torch.tensor([self._rounds % 2**31, most, rows]))
            return [most, rows, *picks.tolist()] if waits else None

    @torch.inference_mode()
    def list_rows(self, routes: CompactRoutes, origin_stride: int, sms: int) -> None:
        origins, start = routes.origins.fill_(-1), 0
        for source, tokens in enumerate(self._announced):
            rows, start = origins[start : start + len(tokens)], start + len(tokens)
            rows[:, 0], rows[:, 1:2] = source * origin_stride + tokens, source

    @torch.inference_mode()
    def place_picks(self, routes: CompactRoutes, ids: torch.Tensor, sms: int) -> None:
        groups = zip(routes.expert_ends.tolist(), routes.expert_counts.tolist(), strict=True)
        for expert, (end, count) in enumerate(groups):
            slots = torch.arange(end - count, end, dtype=torch.int32, device=ids.device)
            routes.origins[:, 2:][ids == expert] = slots

    def dispatch(
        self,
        routes: CompactRoutes,
        sent: CompactRows,
        received: CompactRows,
        cumulative_counts: torch.Tensor | None,
        sms: int,
    ) -> None:
        with self._memory.host_step(PHASE, self._rounds + 1):
            sent = sent._replace(ids=None if sent.ids is None else sent.ids.long())
            goes_to = (routes.positions >= 0).unbind(1)
            step = f"dispatch {routes.expanded_rows is None}"
            got = self._swap_rows(routes, step, sms, sent, goes_to)
            if sent.rows.shape[1]:  # Otherwise this is a part of making the routes.
                sizes = [int(it.sum()) for it in goes_to]
                self._count(DISPATCH_STEP, len(sent.rows), sizes, sent.token_bytes)
            if cumulative_counts is not None:
                cumulative_counts.add_(routes.expert_counts)
            if got.ids is not None:
                ids = got.ids - routes.local_experts.start
                is_here = (ids >= 0) & (ids < len(routes.local_experts))
                weights = None if got.weights is None else torch.where(is_here, got.weights, 0)
                got = got._replace(ids=torch.where(is_here, ids, -1), weights=weights)
            sources = places = torch.arange(len(got.rows))
            if (slots := routes.slots) is not None:
                sources, picks = (slots >= 0).nonzero().unbind(1)
                places = slots[sources, picks].long()
            for name, target, source in zip(got._fields, received, got, strict=True):
                if target is not None and source is not None:
                    _integers(target).fill_(-1 if name == "ids" else 0)
                    values = source[sources] if target.dim() == 2 else source[sources, picks]
                    _integers(target)[places] = _integers(values)

    def combine(
        self,
        routes: CompactRoutes,
        given: CompactRows,
        biases: Sequence[torch.Tensor],
        sums: CompactRows,
        sms: int,
    ) -> None:
        with self._memory.host_step(PHASE, self._rounds + 1):
            if (slots := routes.slots) is not None:
                given = _folded(given, slots)
            ends = routes.source_ends.tolist()
            parts = [torch.arange(*it) for it in zip([0, *ends], ends, strict=False)]
            got = self._swap_rows(routes, "combine", sms, given, parts)
            self._count(COMBINE_STEP, 0, list(map(len, parts)), given.token_bytes)
            _, tokens = (routes.positions.T >= 0).nonzero().unbind(1)
            sizes = (routes.positions >= 0).sum(0).tolist()
            for target, terms, first in (
                (sums.rows, got.rows, biases),
                (sums.weights, got.weights, ()),
            ):
                if target is not None and terms is not None:
                    total = sum(first, torch.zeros(target.shape, dtype=torch.float32))
                    for own, of_rank in zip(tokens.split(sizes), terms.split(sizes), strict=True):
                        total[own] += of_rank
                    target.copy_(total)

    def _count(self, step: int, tokens: int, rows: Sequence[int], row_bytes: int) -> None:
        self._memory.monitor.tally.count_step(step, tokens)
        for peer, count in enumerate(rows):
            self._memory.count_sent(step, peer, count, row_bytes)

    def _swap_rows(
        self,
        routes: CompactRoutes,
        step: str,
        sms: int,
        tensors: CompactRows,
        selections: Sequence[torch.Tensor],
    ) -> CompactRows:
        """Send each rank its selection of the rows. Returns those of all sources, in order."""
        given = {name: it for name, it in tensors._asdict().items() if it is not None}
        records = torch.cat([as_bytes(it) for it in given.values()], dim=1)
        label = signature_of(step, sms, *tensors) + (int(routes.summary[0]) << 32)
        got = torch.cat(self._swap([records[it] for it in selections], label))
        widths = [it.shape[1] * it.itemsize for it in given.values()]
        parts = got.view(-1, sum(widths)).split(widths, dim=1)
        return CompactRows(
            **{
                name: _as_matrix(part, like)
                for (name, like), part in zip(given.items(), parts, strict=True)
            }
        )

    def _swap(self, parcels: Sequence[torch.Tensor], label: int) -> list[torch.Tensor]:
        """Send each rank its parcel. Returns the bytes of each source."""
        own, peers = self._memory.rank, range(self._memory.ranks)
        parcels = [as_bytes(it.reshape(1, -1)).flatten() for it in parcels]
        headers = self._inbox[:, :, :_HEADER_BYTES].view(torch.int64)
        bodies, got = self._inbox[:, :, _HEADER_BYTES:], [[] for _ in peers]  # type: ignore[var-annotated]
        self._rounds += 1
        start, longest = 0, 1
        while start < longest:
            for peer, parcel in enumerate(parcels):
                chunk = parcel[start : start + bodies.shape[2]]
                bodies[peer, own, : len(chunk)] = chunk
                headers[peer, own, :3] = torch.tensor([label, len(chunk), max(map(len, parcels))])
            self._signals.post(peers)
            for peer in peers:
                self._signals.wait([peer], PHASE, self._rounds)
                theirs, size, their_longest = headers[own, peer, :3].tolist()
                if theirs != label:
                    self._memory.monitor.fail(Fault.MISMATCH, peer, PHASE, self._rounds)
                got[peer].append(bodies[own, peer, :size].clone())
                longest = max(longest, their_longest)
            self._signals.post(peers)
            self._signals.wait(peers, PHASE, self._rounds)
            start += bodies.shape[2]
        return [torch.cat(it) for it in got]


def _as_matrix(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    matrix = like.new_empty(len(part), like.shape[1])
    as_bytes(matrix).copy_(part)
    return matrix


def _integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, in a dtype that every operation takes."""
    return tensor.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def _folded(expanded: CompactRows, slots: torch.Tensor) -> CompactRows:
    """A row for each token: the rounded sum of its picks' rows, and their weights."""
    total = torch.zeros(len(slots), expanded.rows.shape[1], dtype=torch.float32)
    for pick in slots.unbind(1):
        total[pick >= 0] += expanded.rows[pick[pick >= 0]]
    weights = None
    if expanded.weights is not None:
        weights = torch.zeros(slots.shape, dtype=torch.float32)
        weights[slots >= 0] = expanded.weights[slots[slots >= 0]]
    return CompactRows(total.to(expanded.rows.dtype), weights=weights)
