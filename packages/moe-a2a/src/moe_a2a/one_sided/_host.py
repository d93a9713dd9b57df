"""Dispatch and combine between CPU ranks: torch operations over shared memory.

Dispatch writes rows into the peers' receive regions; combine stages rows locally and the owners
read them. A rank posts to each peer four times a round: when it begins, when it has written to that
peer, when it has staged, and when it has read. It waits for the second and third before it reads,
so no rank is ever more than a phase ahead, and the two regions are never both in use. Weights that
are given at combine add a post before the third.

The other two matter when the set of ranks changes, as in `csrc/regrouping.cuh`: a rank writes to a
peer only after that has begun, and ends a dispatch only after every rank has read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from mnnvl_memory import formats
from mnnvl_memory.faults import Fault
from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.modes import own_arithmetic

from .. import grouping
from .._placement import ExpertPlacement
from ..quantization import GlobalScale, SfLayout
from ..tensors import as_bytes
from . import _abi
from ._kernels import Geometry
from ._protocols._options import Options
from ._rank import GroupingStep, Halves, RankMemory, received_input_error
from ._shapes import ALL_RANKS, CombineShape, DispatchShape, LowPrecision, signature

_DISPATCH, _COMBINE = range(2)
_VALUES_PER_SCALE = 256
_CPU = torch.device("cpu")


class HostRank:
    """A rank's signals, and what it remembers of the open round."""

    def __init__(self, memory: RankMemory) -> None:
        self.memory, self.tally = memory, memory.monitor.tally
        ranks = memory.layout.world_size
        self.control = _abi.Control.from_address(memory.workspace[memory.rank].data_ptr())
        #: [receiver, source, token]: whether the token went there.
        self.present = memory.region("route_inbox").view(torch.bool).unflatten(1, (ranks, -1))
        self.peers: list[int] = []
        #: [token, rank]: where this rank's tokens went.
        self.destinations = torch.empty(0, ranks, dtype=torch.bool, device="cpu")
        self._signals = HostSignals(memory.region("flags"), memory.rank, memory.monitor)
        header_bytes = memory.region("control")[:, : _abi.Control.headers.size]
        self._headers = header_bytes.view(torch.int64).unflatten(1, (2, -1))
        # Each peer's posts for "has read" and "has begun" that are still to be consumed.
        self._owed: Counter[int] = Counter()

    def reset(self) -> None:
        self._signals.reset()
        self._owed.clear()
        self.peers = []

    def load_exact_kernels(self, geometry: Geometry) -> bool:
        return False

    def load_cft_kernels(self, first_endpoint: int) -> None:
        raise RuntimeError("CPU ranks have no CFT")

    def plan_dispatch(
        self, shape: DispatchShape, offsets: Sequence[int], options: Options
    ) -> HostDispatch:
        return HostDispatch(self, shape, offsets, options)

    def plan_combine(
        self, dispatched: DispatchShape, shape: CombineShape, options: Options
    ) -> HostCombine:
        return HostCombine(self, dispatched, shape, options)

    def mark_empty_rows(
        self, shape: DispatchShape, ids: torch.Tensor, invalid_id: int, options: Options
    ) -> None:
        present = self.present[self.memory.rank, :, : shape.rows]
        with torch.inference_mode():
            ids.view(*present.shape, shape.top_k).masked_fill_(~present[..., None], invalid_id)

    def plan_grouping(self, like: grouping.Groups, options: Options) -> GroupingStep:
        return grouping.Groups.fill

    @contextmanager
    def step(self, phase: int, round: int) -> Iterator[None]:
        """In inference mode any tensor can be written, as a kernel would write it."""
        all_or_failed = self.memory.monitor.all_or_failed(phase, round)
        with all_or_failed, torch.inference_mode(), _CPU, own_arithmetic(_CPU):
            yield

    @property
    def round(self) -> int:
        return int(self.control.finished_rounds[self.memory.rank])

    def open_round(self, rank_mask: int) -> None:
        mask = rank_mask & int.from_bytes(self.control.active, "little")
        self.peers = [peer for peer in range(self.memory.layout.world_size) if mask >> peer & 1]
        self.control.finished_rounds[self.memory.rank] += 1
        self._post_and_expect()

    def close_round(self) -> None:
        self.control.regrouped = False
        self._post_and_expect()

    def has_begun(self, peer: int) -> bool:
        while self._owed[peer] and self._signals.poll(peer):
            self._owed[peer] -= 1
        return not self._owed[peer]

    def await_owed(self, ranks: Iterable[int]) -> None:
        """Wait until each of `ranks` has begun this round or, if it has left, read its last."""
        for rank in ranks:
            for _ in range(self._owed.pop(rank, 0)):
                self._await_post(rank, _DISPATCH if rank in self.peers else _COMBINE)

    def post(self, peers: list[int], phase: int, header: int) -> None:
        self._headers[peers, phase, self.memory.rank] = header
        self._signals.post(peers)

    def wait(self, phase: int, header: int) -> None:
        for peer in self.peers:
            self._await_post(peer, phase)
            if self.control.headers[phase][peer] != header:
                self.memory.monitor.fail(Fault.MISMATCH, peer, phase, self.round)

    def _post_and_expect(self) -> None:
        self._signals.post(self.peers)
        self._owed.update(self.peers)

    def _await_post(self, peer: int, phase: int) -> None:
        self._signals.wait([peer], phase, self.round)


class HostDispatch:
    name = protocol = "host"

    def __init__(
        self, rank: HostRank, shape: DispatchShape, offsets: Sequence[int], options: Options
    ) -> None:
        self._rank, self._memory, self._shape, self._offsets = rank, rank.memory, shape, offsets
        self._options, self._token_bytes = options, shape.token_bytes
        self._ranks = rank.memory.layout.world_size
        self._placement = ExpertPlacement(shape.num_experts, self._ranks)
        self._header = self._signature = signature(shape.rows, shape.shared)
        self._received = rank.memory.addresses_before_combine()
        self._may_be_masked = options.may_be_masked or shape.rank_mask != ALL_RANKS
        self._held_back: dict[int, Callable[[], None]] = {}

    def __call__(
        self,
        halves: Halves,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        label: int,
    ) -> None:
        (sends, waits), self._header = halves, self._signature ^ label
        if any(payload.data_ptr() in self._received for payload in payloads):
            raise received_input_error()
        with self._rank.step(_DISPATCH, self._rank.round + sends):
            if sends:
                # Holding rows back costs nothing if the wait follows at once.
                holds_back = waits or self._may_be_masked or self._rank.control.regrouped
                self._send(ids, list(payloads), stats, global_scale, holds_back)
            if waits:
                self._wait()

    def _rows(self, rank: int, payload: int) -> torch.Tensor:
        rows, row_bytes = self._ranks * self._shape.rows, self._shape.row_bytes[payload]
        return self._memory.rows_at(rank, self._offsets[payload], rows, row_bytes)

    def _stats(self) -> torch.Tensor:
        count = self._shape.stats_count
        used = self._memory.region("stats")[:, : self._ranks * count * 4]
        return torch.unflatten(used.view(torch.int32), 1, (self._ranks, count))

    def _scales(self, rank: int) -> torch.Tensor:
        assert self._shape.quantization is not None
        size = self._shape.quantization.scales(self._ranks * self._shape.rows).size
        return self._memory.rows_at(rank, self._offsets[-1], 1, size)[0]

    def _send(
        self,
        ids: torch.Tensor,
        payloads: list[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        holds_back: bool,
    ) -> None:
        rank, shape = self._rank, self._shape
        rank.open_round(shape.rank_mask)
        ids, payloads = shape.with_narrow_ids(ids, payloads)
        rank.tally.count_step(_DISPATCH, shape.tokens)
        destinations = torch.zeros(shape.rows, self._ranks, dtype=torch.bool)
        destinations[: shape.tokens, rank.peers] = self._placement.destinations(ids)[:, rank.peers]
        rank.destinations = destinations[: shape.tokens]
        if shape.quantization is not None:
            payloads[-1:] = shape.quantization.apply(payloads[-1], global_scale)
        sources = [as_bytes(payload) for payload in payloads]
        stats = None if stats is None else stats.clone()
        self._held_back = {}
        for peer in rank.peers:
            deliver = self._parcel(peer, destinations[:, peer], sources, stats)
            if holds_back and not rank.has_begun(peer):
                self._held_back[peer] = deliver
            else:
                deliver()

    def _parcel(
        self,
        peer: int,
        goes_there: torch.Tensor,
        sources: list[torch.Tensor],
        stats: torch.Tensor | None,
    ) -> Callable[[], None]:
        """Copy what goes to `peer`, since the caller may reuse it. The result delivers that."""
        rank, shape, own = self._rank, self._shape, self._memory.rank
        tokens = goes_there.nonzero().flatten()
        parts = [source.index_select(0, tokens) for source in sources] if len(tokens) else []

        def deliver() -> None:
            rows = tokens + own * shape.rows
            for index, part in enumerate(parts[: len(shape.row_bytes)]):
                self._rows(peer, index).index_copy_(0, rows, part)
            if parts and shape.quantization is not None:
                matrix = shape.quantization.scales(self._ranks * shape.rows)
                matrix.write(self._scales(peer), rows, parts[-1])
            if stats is not None and shape.stats_count:
                self._stats()[peer, own] = stats
            rank.present[peer, own, : shape.rows] = goes_there
            rank.tally.count_rows(peer, len(tokens))
            rank.tally.count_bytes(peer, len(tokens) * self._token_bytes)
            rank.post([peer], _DISPATCH, self._header)

        return deliver

    def _wait(self) -> None:
        rank, shape, own = self._rank, self._shape, self._memory.rank
        held_back, self._held_back = self._held_back, {}
        for peer, deliver in held_back.items():
            rank.await_owed([peer])
            deliver()
        rank.await_owed(range(self._ranks))
        rank.wait(_DISPATCH, self._header)
        masked = sorted(set(range(self._ranks)) - set(rank.peers))
        if masked:
            rank.present[own, masked] = False
            if shape.stats_count:
                self._stats()[own, masked] = 0
        if shape.ids_payload is not None:
            ids = self._rows(own, shape.ids_payload).view(torch.int32)
            rank.mark_empty_rows(shape, ids, shape.invalid_id, self._options)
        if shape.quantization and shape.quantization.layout != SfLayout.layout_linear:
            matrix = shape.quantization.scales(self._ranks * shape.rows)
            arrived = rank.present[own, :, : shape.rows].flatten().nonzero().flatten()
            written = torch.zeros(matrix.size, dtype=torch.uint8)
            matrix.write(written, arrived, written.new_ones(len(arrived), matrix.row_bytes))
            self._scales(own).mul_(written)


def through_wire(partials: torch.Tensor, low_precision: LowPrecision) -> torch.Tensor:
    """The FP32 values that arrive when `partials` are sent."""
    if not low_precision:
        return partials.float()
    if low_precision != "scaled":
        return formats.to_e4m3(partials).float()
    arrived = []
    for piece in partials.float().split(_VALUES_PER_SCALE, dim=1):
        scale = (piece.abs().amax(1, keepdim=True) / formats.E4M3_MAX).clamp(min=2.0**-126)
        arrived.append(formats.to_e4m3(piece * scale.reciprocal()).float() * scale)
    return torch.cat(arrived, dim=1)


class HostCombine:
    name = protocol = "host"

    def __init__(
        self, rank: HostRank, dispatched: DispatchShape, shape: CombineShape, options: Options
    ) -> None:
        self._rank, self._memory, self._shape = rank, rank.memory, shape
        self._rows, self._top_k = dispatched.rows, dispatched.top_k
        self._header = signature(dispatched.rows, shape.shared)

    def __call__(
        self,
        halves: Halves,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: torch.Tensor | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        weights: torch.Tensor | None,
    ) -> None:
        rank, (sends, waits) = self._rank, halves
        with rank.step(_COMBINE, rank.round):
            if weights is not None:  # Staging needs the peers' weights, so it belongs to the wait.
                if sends:
                    self._weights()[rank.peers, self._memory.rank, : len(weights)] = weights
                    rank.post(rank.peers, _COMBINE, self._header)
                sends = waits
            if sends:
                if weights is not None:
                    rank.wait(_COMBINE, self._header)
                    weights = self._weights()[self._memory.rank].flatten(0, 1)
                if picks is not None:
                    partials = grouping.sum_picks(partials, picks, weights)
                self._stage(partials)
            if waits:
                self._store(self._pull(), output, output_scales, global_scale)

    def _weights(self) -> torch.Tensor:
        """[receiver, source, token, pick]"""
        by_source = self._memory.region("weights").view(torch.float32)
        by_source = by_source.unflatten(1, (self._memory.layout.world_size, -1))
        used = by_source[..., : self._rows * self._top_k]
        return torch.unflatten(used, 2, (self._rows, self._top_k))

    def _region(self, rank: int) -> torch.Tensor:
        layout = self._memory.layout
        offset, rows = layout.regions["combine"].offset, layout.world_size * self._rows
        return self._memory.rows_at(rank, offset, rows, self._shape.row_bytes).view(
            self._shape.dtype
        )

    def _stage(self, partials: torch.Tensor) -> None:
        own, region = self._memory.rank, self._region(self._memory.rank)
        present, tally = self._rank.present[own, :, : self._rows], self._rank.tally
        if partials.data_ptr() != region.data_ptr() or not partials.is_contiguous():
            rows = present.flatten().nonzero().flatten()
            region.index_copy_(0, rows, partials.reshape(region.shape).index_select(0, rows))
        tally.count_step(_COMBINE, 0)
        for peer, count in enumerate(present.sum(1).tolist()):
            tally.count_bytes(peer, count * self._shape.wire_row_bytes)
        self._rank.post(self._rank.peers, _COMBINE, self._header)

    def _pull(self) -> torch.Tensor:
        self._rank.wait(_COMBINE, self._header)
        destinations = self._rank.destinations
        total = torch.zeros(len(destinations), self._shape.hidden, dtype=torch.float32)
        for peer in destinations.any(0).nonzero().flatten().tolist():
            tokens = destinations[:, peer].nonzero().flatten()
            partials = self._region(peer).index_select(0, tokens + self._memory.rank * self._rows)
            total.index_add_(0, tokens, through_wire(partials, self._shape.low_precision))
        self._rank.close_round()
        return total.to(self._shape.dtype)

    def _store(
        self,
        total: torch.Tensor,
        output: torch.Tensor,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None:
        quantization = self._shape.quantization
        if quantization is not None and output_scales is not None:
            total, scales = quantization.apply(total, global_scale)
            formats.write_scales(scales, output_scales, quantization.layout)
        output.copy_(total)
