"""Dispatch and combine between CPU ranks: torch operations over shared memory.

Dispatch writes rows into the peers' receive regions; combine stages rows locally and the owners
read them. In each phase a rank posts to every peer after writing and waits for every peer before
reading, so no rank is ever more than a phase ahead, and the two regions are never both in use.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import torch

from mnnvl_memory import formats
from mnnvl_memory.faults import Fault
from mnnvl_memory.host_signals import HostSignals

from .._placement import ExpertPlacement
from ..grouping import sum_picks
from ..quantization import GlobalScale
from ..tensors import as_bytes
from . import _abi
from ._rank import Halves, RankMemory
from ._shapes import CombineShape, DispatchShape, LowPrecision, signature

_DISPATCH, _COMBINE = range(2)
_VALUES_PER_SCALE = 256


class HostRank:
    """A rank's signals, and what it remembers of the open round."""

    def __init__(self, memory: RankMemory) -> None:
        self.memory = memory
        ranks = memory.layout.world_size
        self.signals = HostSignals(memory.region("flags"), memory.rank, memory.monitor)
        self.control = _abi.Control.from_address(memory.workspace[memory.rank].data_ptr())
        header_bytes = memory.region("control")[:, : _abi.Control.headers.size]
        self._headers = header_bytes.view(torch.int64).unflatten(1, (2, -1))
        #: [receiver, source, token]: whether the token went there.
        self.present = memory.region("route_inbox").view(torch.bool).unflatten(1, (ranks, -1))
        self.peers: list[int] = []
        #: [token, rank]: where this rank's tokens went.
        self.destinations = torch.empty(0, ranks, dtype=torch.bool, device="cpu")

    def open_round(self, rank_mask: int) -> None:
        mask = rank_mask & int.from_bytes(self.control.active, "little")
        self.peers = [peer for peer in range(self.memory.layout.world_size) if mask >> peer & 1]
        self.control.finished_rounds[self.memory.rank] += 1

    def post(self, phase: int, header: int) -> None:
        self._headers[self.peers, phase, self.memory.rank] = header
        self.control.steps[phase][0] += 1
        self.signals.post(self.peers)

    def wait(self, phase: int, header: int) -> None:
        round = self.control.finished_rounds[self.memory.rank]
        for peer in self.peers:
            started = time.monotonic_ns()
            self.signals.wait([peer], phase, round)
            self.control.waited_ns[peer] += time.monotonic_ns() - started
            if self.control.headers[phase][peer] != header:
                self.memory.monitor.fail(Fault.MISMATCH, peer, phase, round)

    def mark_empty_rows(self, shape: DispatchShape, ids: torch.Tensor, invalid_id: int) -> None:
        present = self.present[self.memory.rank, :, : shape.rows]
        ids.view(*present.shape, shape.top_k).masked_fill_(~present[..., None], invalid_id)


class HostDispatch:
    name = "host"

    def __init__(self, rank: HostRank, shape: DispatchShape, offsets: Sequence[int]) -> None:
        self._rank, self._memory, self._shape, self._offsets = rank, rank.memory, shape, offsets
        self._ranks = rank.memory.layout.world_size
        self._placement = ExpertPlacement(shape.num_experts, self._ranks)
        self._header = signature(shape.rows, shape.shared)

    def __call__(
        self,
        halves: Halves,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None:
        with torch.no_grad(), torch.device("cpu"):
            if halves[0]:
                self._send(ids, list(payloads), stats, global_scale)
            if halves[1]:
                self._wait()

    def _rows(self, rank: int, payload: int) -> torch.Tensor:
        rows, row_bytes = self._ranks * self._shape.rows, self._shape.row_bytes[payload]
        return self._memory.rows_at(rank, self._offsets[payload], rows, row_bytes)

    def _stats(self) -> torch.Tensor:
        count = self._shape.stats_count
        used = self._memory.region("stats")[:, : self._ranks * count * 4]
        return torch.unflatten(used.view(torch.int32), 1, (self._ranks, count))

    def _send(
        self,
        ids: torch.Tensor,
        payloads: list[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None:
        rank, shape, own = self._rank, self._shape, self._memory.rank
        rank.open_round(shape.rank_mask)
        destinations = torch.zeros(shape.rows, self._ranks, dtype=torch.bool)
        destinations[: shape.tokens, rank.peers] = self._placement.destinations(ids)[:, rank.peers]
        rank.destinations = destinations[: shape.tokens]
        if shape.quantization is not None:
            payloads[-1], scales = shape.quantization.apply(payloads[-1], global_scale)
            matrix = shape.quantization.scales(self._ranks * shape.rows)
        sources = [as_bytes(payload) for payload in payloads]
        for peer in destinations.any(0).nonzero().flatten().tolist():
            tokens = destinations[:, peer].nonzero().flatten()
            rows = tokens + own * shape.rows
            for index, source in enumerate(sources):
                self._rows(peer, index).index_copy_(0, rows, source.index_select(0, tokens))
            if shape.quantization is not None:
                buffer = self._memory.rows_at(peer, self._offsets[-1], 1, matrix.size)[0]
                matrix.write(buffer, rows, as_bytes(scales)[tokens])
            rank.control.rows_sent[peer] += len(tokens)
        rank.present[rank.peers, own, : shape.rows] = destinations.T[rank.peers]
        if stats is not None and shape.stats_count:
            self._stats()[rank.peers, own] = stats
        rank.post(_DISPATCH, self._header)

    def _wait(self) -> None:
        rank, shape, own = self._rank, self._shape, self._memory.rank
        rank.wait(_DISPATCH, self._header)
        masked = sorted(set(range(self._ranks)) - set(rank.peers))
        if masked:
            rank.present[own, masked] = False
            if shape.stats_count:
                self._stats()[own, masked] = 0
        if shape.ids_payload is not None:
            ids = self._rows(own, shape.ids_payload).view(torch.int32)
            rank.mark_empty_rows(shape, ids, shape.invalid_id)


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
    name = "host"

    def __init__(self, rank: HostRank, dispatched: DispatchShape, shape: CombineShape) -> None:
        self._rank, self._memory, self._shape, self._rows = (
            rank,
            rank.memory,
            shape,
            dispatched.rows,
        )
        self._header = signature(dispatched.rows, shape.shared)

    def __call__(
        self,
        halves: Halves,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: torch.Tensor | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None:
        with torch.no_grad(), torch.device("cpu"):
            if halves[0]:
                self._stage(partials if picks is None else sum_picks(partials, picks))
            if halves[1]:
                self._store(self._pull(), output, output_scales, global_scale)

    def _region(self, rank: int) -> torch.Tensor:
        layout = self._memory.layout
        offset, rows = layout.regions["combine"].offset, layout.world_size * self._rows
        return self._memory.rows_at(rank, offset, rows, self._shape.row_bytes).view(
            self._shape.dtype
        )

    def _stage(self, partials: torch.Tensor) -> None:
        own, region = self._memory.rank, self._region(self._memory.rank)
        if partials.data_ptr() != region.data_ptr() or not partials.is_contiguous():
            rows = self._rank.present[own, :, : self._rows].flatten().nonzero().flatten()
            region.index_copy_(0, rows, partials.reshape(region.shape).index_select(0, rows))
        self._rank.post(_COMBINE, self._header)

    def _pull(self) -> torch.Tensor:
        self._rank.wait(_COMBINE, self._header)
        destinations = self._rank.destinations
        total = torch.zeros(len(destinations), self._shape.hidden, dtype=torch.float32)
        for peer in destinations.any(0).nonzero().flatten().tolist():
            tokens = destinations[:, peer].nonzero().flatten()
            partials = self._region(peer).index_select(0, tokens + self._memory.rank * self._rows)
            total.index_add_(0, tokens, through_wire(partials, self._shape.low_precision))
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
