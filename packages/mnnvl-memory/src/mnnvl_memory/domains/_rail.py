"""The network tier: exchanges of a fixed size among the ranks of one local index.

Each rank has a proxy in every domain, which is the rank of its local index there. `gather` brings
its rows to its proxies, which do their domains' part for it, and `sum` adds up what they return. If
a recovery has left a domain without that rank, another of its ranks stands in.

Over NCCL a small exchange is three launches and no wait of the host. A large one first tells the
ranks how many rows each has, and sends no more than the most of those. Over gloo the host always
waits, and compares the headers before any row moves.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..comm import CommBackend
from ..faults import Fault, FaultMonitor
from ..votes import vote
from ..wire import Wire
from ._find import Domains
from ._guard import Guard
from ._messages import DeviceMessages, Header, HostMessages, Labels, Layout, State, layout_of

STEPS = ("gather", "sum")
PHASES = tuple(f"network {it}" for it in STEPS)
_GATHER, _SUM = range(len(PHASES))
_FAILED = -1
# A longer message takes a 400 Gb/s link more time than a wait of the host costs.
_SMALL_BYTES = 4 << 20


def _sources_by_proxy(domains: Domains, present: Collection[int]) -> dict[int, list[int]]:
    """Whose rows each of the `present` ranks gathers. Ranks are in order of domain throughout."""
    places = [(rank, at) for it in domains.members for at, rank in enumerate(it) if rank in present]
    sources: dict[int, list[int]] = {rank: [] for rank, _ in places}
    for domain in domains.members:
        proxies = [it for it in domain if it in present]
        # Those without a proxy of their own come last, and go to whoever has the fewest.
        for rank, at in sorted(places * bool(proxies), key=lambda it: domain[it[1]] not in present):
            fewest = min(proxies, key=lambda it: len(sources[it]))
            sources[domain[at] if domain[at] in present else fewest].append(rank)
    order = list(sources)
    return {proxy: sorted(it, key=order.index) for proxy, it in sources.items()}


def _layout(phase: int, parts: Sequence[Tensor], rows: Sequence[int]) -> Layout:
    shapes = ((size, it.shape[1], it.dtype) for size, it in zip(rows, parts, strict=True))
    return layout_of(phase, tuple(shapes))


class _Side(NamedTuple):
    """The ranks that messages go to or come from, and 1 or 0 for each member of the wire."""

    ranks: list[int]
    counts: list[int]


class Rail:
    """Made by a `TieredWorkspace`, for `ranks`: those of `comm`, as the workspace numbers them.

    Ranks that pass different labels, shapes or dtypes get a `PeerMismatchError`, and a rank that
    is lost or has failed ends in a `PeerTimeoutError`. Over NCCL the next call raises these, and
    the results are bytes of 0xff meanwhile.
    """

    def __init__(
        self,
        comm: CommBackend,
        ranks: Sequence[int],
        domains: Domains,
        device: torch.device,
        monitors: tuple[FaultMonitor, FaultMonitor],
        group: dist.ProcessGroup | None,
    ) -> None:
        self._device, (self._monitor, self._domain_monitor) = device, monitors
        #: For each rank that takes part, the ranks whose rows its `gather` gives, in that order.
        self.sources = sources = _sources_by_proxy(domains, ranks)
        #: How many runs of rows `gather` gives: one for each domain, unless ranks stand in.
        self.slots = max(domains.count, *map(len, sources.values()))
        #: Whether no rank stands in for another. If one does, the wire has all ranks.
        self.is_even = all(sources[it] == own for own in sources.values() for it in own)
        members = sources[domains.rank] if self.is_even else list(sources)
        among = [ranks.index(it) for it in members]
        self.wire = Wire(comm, group, device, self._monitor, ranks, among=among)

        def side(chosen: list[int]) -> _Side:
            return _Side(chosen, [int(it in chosen) for it in members])

        self._proxies = side([it for it in members if domains.rank in sources[it]])
        self._sources = side(sources[domains.rank])
        self._messages: HostMessages | DeviceMessages = HostMessages(self._monitor)
        self._guard: Guard | None = None
        if device.type == "cuda":
            self._messages = messages = vote(
                comm, "loading the kernels", lambda: DeviceMessages(device, *monitors, domains.rank)
            )
            if self.wire.group is not None and not self.wire.waits_for_host:
                others = [it for it in members if it != domains.rank]
                messages.count_waits()
                self._guard = Guard(self.wire.group, messages, self._monitor, others)
                weakref.finalize(self, self._guard.stop).atexit = False

    @property
    def can_be_captured(self) -> bool:
        """False if GPUs' rows pass through the host."""
        return self._device.type != "cuda" or not self.wire.waits_for_host

    def require_usable(self) -> None:
        """Raise if an exchange cannot be made now. It is the first step of each."""
        if self.wire.waits_for_host and self._is_capturing():
            raise RuntimeError(
                "rows cross the network by gloo, since NCCL is missing or ranks share a GPU. That "
                "waits for the host, so it cannot be captured in a CUDA graph"
            )

    def gather(
        self,
        label: int,
        parts: Sequence[Tensor],
        rows: int,
        *,
        whole: Sequence[Tensor] = (),
        device_label: Tensor | None = None,
        tokens: int = 0,
    ) -> list[Tensor]:
        """For each matrix of `parts`, `slots` runs of `rows` rows: one for each of the sources.

        A rank may give fewer rows. The others are bytes of 0xff, as is a run without a source.

        Args:
            label: Up to 64 bits that say whose exchange this is.
            whole: More matrices, each of one shape on all ranks. There may be 8 in all.
            device_label: One int32 on the device, which is compared as `label` is.
            tokens: How many the counters note as dispatched.
        """
        labels, given = Labels(label, device_label, tokens), [*parts, *whole]
        sizes = [rows] * len(parts) + [len(it) for it in whole]
        outputs = [
            it.new_empty(self.slots * size, it.shape[1])
            for it, size in zip(given, sizes, strict=True)
        ]
        layout = _layout(_GATHER, given, sizes)
        if parts and layout.size > _SMALL_BYTES:
            most = self._most_rows(layout, labels, max(map(len, parts)), rows)
            layout = _layout(_GATHER, given, [most] * len(parts) + sizes[len(parts) :])
        self._gather(layout, labels, [it.detach().contiguous() for it in given], outputs)
        return outputs

    def sum(
        self,
        label: int,
        partials: Tensor,
        output: Tensor,
        *,
        whole: bool = False,
        device_label: Tensor | None = None,
    ) -> None:
        """Return each of the `slots` runs of `partials` to its source, and sum those that come.

        The sum is FP32, in order of domain, and rounded once. The contiguous `output` takes its
        first rows, and with `whole` all ranks take all. Both are BF16, FP16 or FP32.
        """
        labels, rows = Labels(label, device_label), len(partials) // self.slots
        layout = _layout(_SUM, [partials], [rows])
        if not whole and layout.size > _SMALL_BYTES:
            layout = _layout(_SUM, [partials], [self._most_rows(layout, labels, len(output), rows)])
        self._sum(layout, labels, partials, self.slots, output)

    def all_reduce(self, label: int, rows: Tensor, output: Tensor) -> None:
        """`sum`, where every source gets the same `rows`. They have one shape on all ranks."""
        self._sum(_layout(_SUM, [rows], [len(rows)]), Labels(label, None), rows, 1, output)

    def abort(self) -> None:
        """End its waits at once, and all later ones. Local."""
        self._messages.status.state = State.ABORTED
        if self._guard is not None:
            self._guard.stop()

    def retire(self) -> None:
        """After `abort`, once no work is queued: a graph that still uses it gets a fault."""
        self._messages.status.state = State.REPLACED
        self.close()

    def close(self) -> None:
        """Let go of the process group. No work may be queued. Local."""
        self.wire.group = None
        if self._guard is not None:
            self._guard.stop()
            self._guard.join()

    def _gather(
        self, layout: Layout, labels: Labels, parts: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.require_usable()
        with self._monitor.all_or_failed(layout.phase, 0):
            outgoing = self._messages.pack(layout, labels, parts, 1, self._proxies.ranks)
            incoming = self._carry(layout, outgoing, self._proxies, self._sources)
            self._messages.unpack(layout, incoming, self._sources.ranks, outputs, self.slots)

    def _sum(self, layout: Layout, labels: Labels, rows: Tensor, runs: int, output: Tensor) -> None:
        parts = [rows.detach().contiguous()]
        self.require_usable()
        with self._monitor.all_or_failed(_SUM, 0):
            outgoing = self._messages.pack(layout, labels, parts, runs, self._sources.ranks)
            incoming = self._carry(layout, outgoing, self._sources, self._proxies)
            self._messages.add(layout, incoming, self._proxies.ranks, output.detach())

    def _most_rows(self, full: Layout, labels: Labels, own: int, rows: int) -> int:
        """The most rows that a rank has. A graph asks for all, so its peers need not be in one."""
        if not self.is_even or self.wire.group is None:
            return rows
        is_captured = self._is_capturing()
        told = torch.full(
            (1, 1), rows if is_captured else own, dtype=torch.int32, device=self._device
        )
        heard = told.new_empty(self.slots, 1)
        layout = _layout(full.phase, [told], [1])._replace(shape=full.shape ^ 1)
        self._gather(layout, labels._replace(tokens=0), [told], [heard])
        if is_captured:
            return rows
        most: int = max(self._on_host(heard).flatten().tolist())
        self._domain_monitor.check()
        self._monitor.check()
        return most

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _on_host(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:  # A copy that waited could hold up other threads' launches.
            torch.cuda.current_stream(self._device).synchronize()
        return tensor.cpu()

    def _carry(self, layout: Layout, outgoing: Tensor, to: _Side, of: _Side) -> Tensor:
        if not self.wire.waits_for_host:
            return self.wire.carry(outgoing, to.counts, of.counts)
        staged = self._on_host(outgoing)
        header = Header.of(staged)
        digest = hashlib.blake2b(repr(header).encode(), digest_size=7).digest()
        own = _FAILED if header.has_failed else int.from_bytes(digest)
        told = self.wire.agree(layout.phase, header.round, {}, [own] * len(to.counts))
        self._domain_monitor.check()
        for peer, theirs in zip(self.wire.ranks, told, strict=True):
            if theirs != own:
                kind = Fault.TIMEOUT if theirs == _FAILED else Fault.MISMATCH
                self._monitor.fail(kind, peer, layout.phase, header.round)
        return self.wire.carry(staged, to.counts, of.counts).to(self._device)
