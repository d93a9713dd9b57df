"""What workspaces and layers count. `include/mnnvl/tally.cuh` is the kernels' half."""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch

from . import _watcher
from ._identity import Identity, identify
from ._readback import COPY_SEC, DeviceCounts
from .comm import CommBackend

__all__ = ["Counts", "DeviceCounts", "ExpertLoad", "KernelTally", "Tally"]

_STEPS, _PROTOCOLS, MAX_PEERS = 4, 8, 256
_STALE_SEC = 2 * COPY_SEC


class KernelTally(ctypes.Structure):
    """Mirrors `mnnvl::Tally`."""

    _fields_ = (
        ("steps", ctypes.c_uint64 * _PROTOCOLS * _STEPS),
        ("rows", ctypes.c_uint64 * MAX_PEERS),
        ("bytes", ctypes.c_uint64 * MAX_PEERS),
        ("waited_ns", ctypes.c_uint64 * MAX_PEERS),
        ("tokens", ctypes.c_uint64),
    )


class Counts(NamedTuple):
    """A reading. Peers have their numbers in the group, and any that is missing counts as zero."""

    #: By the names of the step and of its protocol.
    steps: dict[tuple[str, str], int]
    tokens: int
    #: Tokens that were dispatched to each peer, and payload that went to it in any phase.
    rows: Counter[int]
    bytes: Counter[int]
    waited_sec: defaultdict[int, float]


class Tally:
    """The counts of a workspace since its last `reset`: its kernels', plus those of the host.

    Kernels and callers give a step and a protocol by their places in `steps` and `protocols`.
    """

    def __init__(
        self, device: torch.device, steps: Sequence[str], protocols: Sequence[str]
    ) -> None:
        if len(steps) > _STEPS or len(protocols) > _PROTOCOLS:
            raise ValueError(f"a tally has at most {_STEPS} steps and {_PROTOCOLS} protocols")
        self._step_names, self._protocol_names = steps, protocols
        self._ongoing: tuple[float, Collection[int]] | None
        self._kernels = None
        if device.type == "cuda":
            self._kernels = DeviceCounts(device, ctypes.sizeof(KernelTally) // 8)
        #: For kernels, as a `mnnvl::Tally*`.
        self.address = None if self._kernels is None else self._kernels.tensor.data_ptr()
        self._start_afresh()

    def count_step(self, step: int, tokens: int, protocol: int = 0) -> None:
        """Only one step of a round counts this rank's `tokens`."""
        self._steps[step, protocol] += 1
        self._tokens += tokens

    def count_rows(self, peer: int, count: int) -> None:
        self._rows[peer] += count

    def count_bytes(self, peer: int, count: int) -> None:
        self._bytes[peer] += count

    def count_wait(self, peer: int, seconds: float) -> None:
        self._waited_sec[peer] += seconds

    @contextmanager
    def waiting_for(self, peers: Collection[int]) -> Iterator[None]:
        """Counts a wait of the host for each of `peers`, also while it lasts."""
        self._ongoing = began, _ = time.monotonic(), peers
        try:
            yield
        finally:
            with self._lock:  # A reader must never see a count go down.
                self._ongoing, seconds = None, time.monotonic() - began
                for peer in peers:
                    self.count_wait(peer, seconds)

    def note_stall(self, peers: Collection[int], began: float) -> None:
        """Kernels are known to be waiting for `peers`. That counts even if no copy gets through."""
        now = time.monotonic()
        if (kernels := self._kernels) is None or now - kernels.copied_at < _STALE_SEC:
            return
        unseen_sec = now - max(kernels.copied_at, began)
        waited_ns = KernelTally.from_buffer_copy(kernels.read().data).waited_ns
        for peer in peers:
            seconds = waited_ns[peer] / 1e9 + unseen_sec
            self._least_waited_sec[peer] = max(self._least_waited_sec[peer], seconds)

    def read(self, fresh: bool = True) -> Counts:
        """It never waits for the rounds. Unless `fresh`, kernels' counts may be a second old."""
        with self._lock:
            waited_sec = self._waited_sec.copy()
            if (ongoing := self._ongoing) is not None:
                for peer in ongoing[1]:
                    waited_sec[peer] += time.monotonic() - ongoing[0]
        steps, tokens = self._steps.copy(), self._tokens
        rows, sent = Counter(self._rows.copy()), Counter(self._bytes.copy())
        if self._kernels is not None:
            counted = KernelTally.from_buffer_copy(self._kernels.read(fresh).data)
            tokens += counted.tokens
            for step, by_protocol in enumerate(counted.steps[: len(self._step_names)]):
                for protocol, count in enumerate(by_protocol[: len(self._protocol_names)]):
                    steps[step, protocol] += count
            rows.update(_nonzero(counted.rows))
            sent.update(_nonzero(counted.bytes))
            waited_ns, least = _nonzero(counted.waited_ns), self._least_waited_sec.copy()
            for peer in waited_ns.keys() | least.keys():
                waited_sec[peer] += max(waited_ns.get(peer, 0) / 1e9, least[peer])
        named = {
            (step_name, protocol_name): steps[step, protocol]
            for step, step_name in enumerate(self._step_names)
            for protocol, protocol_name in enumerate(self._protocol_names)
        }
        return Counts(named, tokens, rows, sent, waited_sec)

    def reset(self) -> None:
        """No kernel of the workspace may be running. On a GPU this is queued on the stream."""
        self._start_afresh()
        if self._kernels is not None:
            self._kernels.zero()

    def disown(self) -> None:
        """In a forked child, which has neither its parent's GPU nor its other threads."""
        self._kernels = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._ongoing = None
        self._tokens = 0
        self._steps = defaultdict[tuple[int, int], int](int)
        self._rows, self._bytes = defaultdict[int, int](int), defaultdict[int, int](int)
        self._waited_sec = defaultdict[int, float](float)
        self._least_waited_sec = defaultdict[int, float](float)


class ExpertLoad:
    """Shows operators the `counts` of a layer's slots on `rank`, for as long as this is kept.

    A rank's layers are numbered in the order of their creation.
    """

    section: ClassVar[str] = "layers"
    _numbers: ClassVar[defaultdict[Identity, Iterator[int]]] = defaultdict(itertools.count)

    def __init__(
        self, comm: CommBackend, rank: int, counts: DeviceCounts, experts: Sequence[int]
    ) -> None:
        self._own, self._counts, self._experts = identify(comm, rank), counts, tuple(experts)
        self._number = next(self._numbers[self._own])
        _watcher.watch(self)

    def restart(self, experts: Sequence[int]) -> None:
        """Count from zero, with these experts in the slots. A negative number is an empty slot."""
        self._counts.zero()
        self._experts = tuple(experts)

    def describe(self) -> dict[str, Any]:
        slots = zip(self._experts, self._counts.read().tolist(), strict=False)
        load = [(expert, rows) for expert, rows in slots if expert >= 0]
        return {"rank": self._own._asdict(), "number": self._number, "load": load}

    def report(self) -> None:
        """It has nothing to log."""

    def disown(self) -> None:
        """A forked child does not show it, so nothing is left to do."""


def _nonzero(by_peer: ctypes.Array[ctypes.c_uint64]) -> dict[int, int]:
    return {peer: count for peer, count in enumerate(by_peer[:]) if count}
