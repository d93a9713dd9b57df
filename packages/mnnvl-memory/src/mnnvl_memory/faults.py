"""The host's half of bounded waits; `include/mnnvl/watchdog.cuh` is the kernels' half."""

from __future__ import annotations

import contextvars
import ctypes
import enum
import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

import torch

from . import _watcher, settings
from ._activity import Activity
from ._errors import PeerMismatchError, PeerTimeoutError, TransferError
from ._identity import Identity, identify, locate, ranks_text
from ._stalls import NOTICE_SEC, Stall
from .counters import Tally
from .devices import lasting_word

__all__ = [
    "DEFAULT_TIMEOUT_SEC",
    "FORKED",
    "Fault",
    "FaultMonitor",
    "Watchdog",
    "check_timeout",
    "collect_monitors",
    "resolve_timeout",
]

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SEC = 300.0
FORKED = (
    "the workspace belongs to the process that this one was forked from: create one in this "
    'process, or start it with the "spawn" method'
)


class Fault(enum.IntEnum):
    """Why a round failed."""

    TIMEOUT = 1
    MISMATCH = 2
    TRANSFER = 3
    INTERRUPTED = 4
    #: This process was forked from the workspace's. No reset ends that.
    FORKED = 5
    #: An argument that only a kernel can check is wrong.
    MISUSE = 6


class _FaultRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("peer", ctypes.c_int32),
        ("phase", ctypes.c_int32),
        ("round", ctypes.c_uint64),
        ("late", ctypes.c_uint64),  # round << 16 | phase << 12 | peer + 1
        ("left_out", ctypes.c_uint64),  # Likewise.
    )


_ids = itertools.count()
_new_monitors: contextvars.ContextVar[list[FaultMonitor]] = contextvars.ContextVar("new_monitors")


@contextmanager
def collect_monitors() -> Iterator[list[FaultMonitor]]:
    """Lists the monitors that this thread creates meanwhile."""
    monitors: list[FaultMonitor] = []
    token = _new_monitors.set(monitors)
    try:
        yield monitors
    finally:
        _new_monitors.reset(token)


def _fields_of(word: int) -> tuple[int, int, int]:
    """The inverse of `_word`."""
    return (word & 0xFFF) - 1, word >> 12 & 0xF, word >> 16


def _word(peer: int, phase: int, round: int) -> int:
    return round << 16 | phase << 12 | peer + 1


class Watchdog(ctypes.Structure):
    """Mirrors `mnnvl::Watchdog`, for use inside kernel arguments."""

    _fields_ = (
        ("tripped", ctypes.c_void_p),
        ("record", ctypes.c_void_p),
        ("timeout_ns", ctypes.c_uint64),
        ("warn_ns", ctypes.c_uint64),
        ("tally", ctypes.c_void_p),
    )


def check_timeout(timeout_sec: float | None) -> None:
    """Raise ValueError unless `timeout_sec` is None or a usable timeout."""
    if timeout_sec is not None:
        settings.seconds("timeout_sec", timeout_sec)


def resolve_timeout(timeout_sec: float | None) -> float:
    """The timeout in force: `timeout_sec`, else `MNNVL_TIMEOUT_SEC`, else the default."""
    if timeout_sec is None:
        return settings.TIMEOUT_SEC.read() or DEFAULT_TIMEOUT_SEC
    return settings.seconds("timeout_sec", timeout_sec)


class FaultMonitor:
    """Holds a workspace's first fault until `reset`. Reading it never touches the stream.

    `phases` names the phase numbers that kernels report; `must_match` says what a mismatch is
    about. Each fault is logged once, as that of `rank`, whether or not anybody calls `check`, and
    then ends the process if `MNNVL_ON_FAULT` says so. Messages call the workspace `name`.
    `steps` and `protocols` name what its `tally` counts.

    Ranks are given by their numbers in the workspace's group. Once `introduce` has said who they
    are, as a `Workspace` or a `Wire` does, messages use their numbers in the whole job.
    """

    section: ClassVar[str] = "workspaces"

    def __init__(
        self,
        device: torch.device,
        timeout_sec: float | None,
        phases: Sequence[str],
        *,
        must_match: str = "the shape of the round",
        misuse: str = "an argument is wrong",
        rank: int | None = None,
        name: str = "workspace",
        steps: Sequence[str] = ("round",),
        protocols: Sequence[str] = ("",),
    ) -> None:
        self.timeout_sec = resolve_timeout(timeout_sec)
        self._warn_sec = settings.WARN_SEC.read()
        self._phases = phases
        self._must_match, self._misuse = must_match, misuse
        self._notice_sec = min(self._warn_sec, NOTICE_SEC)
        self._rank, self._kind, self._name = rank, name, name
        self._own = identify(None, rank or 0)
        self._members: Mapping[int, Identity] = {}
        self._group = self._given_name = ""
        self._id, self._is_retired = next(_ids), False
        self._stall: Stall | None = None
        # Of a host wait that cannot call `note_wait`: when it began, its peer, phase and round.
        self._awaited: tuple[float, int, int, int] | None = None
        #: The numbers by which callers know the group's ranks, if not their own.
        self.numbers: Sequence[int] | None = None
        self._exits = settings.ON_FAULT.read() == "exit"
        self.tally = Tally(device, steps, protocols)
        self._activity = Activity(self.tally)
        with torch.inference_mode(False):
            self._tripped = lasting_word(device)
            self._record_bytes = torch.zeros(
                ctypes.sizeof(_FaultRecord),
                dtype=torch.uint8,
                device="cpu",
                pin_memory=device.type == "cuda",
            )
        self._record = _FaultRecord.from_address(self._record_bytes.data_ptr())
        self.watchdog = Watchdog(
            self._tripped.data_ptr(),
            self._record_bytes.data_ptr(),
            int(self.timeout_sec * 1e9),
            int(self._notice_sec * 1e9),
            self.tally.address,
        )
        self._reporting = threading.RLock()
        self._is_reported = self._is_on_trial = False
        self._reported_left_out: set[int] = set()
        _new_monitors.get([]).append(self)
        _watcher.watch(self)

    def introduce(self, rank: int, members: Mapping[int, Identity], name: str = "") -> None:
        """Say who the group's ranks are, this one being `rank`, and what the user calls it."""
        with self._reporting:
            self._rank, self._own, self._members = rank, members[rank], members
            self._group = f" of {ranks_text(it.rank for it in members.values())}"
            self._activity = Activity(self.tally)
            if name:
                self._name, self._given_name = f"{self._kind} {name!r}", str(name)

    def retire(self) -> None:
        """The workspace is closed. From now on it shows only while queued work still waits."""
        self._is_retired = True

    def global_rank(self, rank: int) -> int:
        """The number that messages use for the group's `rank`."""
        return self._members[rank].rank if rank in self._members else rank

    def note_on(self, *peers: int) -> str:
        """The end of a message about `peers`: the workspace, and where they and this rank run."""
        known = {it: self._members[it] for it in (*peers, self._rank or 0) if it in self._members}
        places = locate(known) or f"pid {self._own.pid} on {self._own.host}"
        return f" [{self._name}{self._group}: {places}]"

    def check(self) -> None:
        """Raise the recorded fault, if there is one."""
        if self._record.kind:
            self.report()
            raise self._error()

    def fail(self, kind: Fault, peer: int, phase: int, round: int) -> NoReturn:
        """Record a fault that the host found, and raise it."""
        self._keep_first(kind, peer, phase, round)
        self.report()
        raise self._error()

    def note_wait(self, waited_sec: float, peer: int, phase: int, round: int) -> None:
        """What a kernel's wait does when it reads the clock, for a wait on the host."""
        if waited_sec > self.timeout_sec:
            self.fail(Fault.TIMEOUT, peer, phase, round)
        if waited_sec > self._notice_sec:
            self._record.late = _word(peer, phase, round)

    @contextmanager
    def blocked_on(self, peer: int, phase: int, round: int, began: float) -> Iterator[None]:
        """For a part of a wait, since `began`, in which the host cannot call `note_wait`.

        A `peer` of -1 may be any of the others, so the time counts for each of them.
        """
        self._awaited = began, peer, phase, round
        try:
            with self.tally.waiting_for([peer] if peer >= 0 else self._others):
                yield
        finally:
            self._awaited = None

    def note_left_out(self, peer: int, phase: int, round: int) -> None:
        """Log that the rounds go on without `peer`."""
        self._record.left_out = _word(peer, phase, round)
        self.report()

    @property
    def tripped(self) -> torch.Tensor:
        """One int32 on the device, which is 1 once a kernel has failed."""
        return self._tripped

    @contextmanager
    def all_or_failed(self, phase: int, round: int) -> Iterator[None]:
        """For host steps that peers can see: if one raises, the workspace has failed."""
        try:
            yield
        except BaseException:
            self._keep_first(Fault.INTERRUPTED, 0, phase, round)
            raise

    @contextmanager
    def trial(self) -> Iterator[None]:
        """For known-answer rounds, whose faults lead to a fallback and are not reported."""
        self._is_on_trial = True
        try:
            yield
        finally:
            self._is_reported = bool(self._record.kind)
            self._is_on_trial = False

    def reset(self) -> None:
        """Forget the fault and the counts. No kernel of the workspace may be running."""
        if self._record.kind == Fault.FORKED:
            raise self._error()
        with self._reporting:
            self.report()
            self._tripped.zero_()
            self._record_bytes.zero_()
            self.tally.reset()
            self._is_reported = False
            self._reported_left_out.clear()
            self._stall = None

    def report(self) -> None:
        """Log a fault or a late rank, unless that has been done."""
        with self._reporting:
            record = self._record
            if self._is_on_trial:
                return
            self._follow_stall()
            if (word := record.left_out) and word not in self._reported_left_out:
                self._reported_left_out.add(word)
                peer, phase, round = _fields_of(word)
                lost, note = (
                    f"{self._named([peer])} {self._where(phase, round)}",
                    self.note_on(peer),
                )
                logger.warning("%s has lost %s, and goes on without it%s", self._who, lost, note)
            # Whoever interrupts a call sees its exception.
            if record.kind not in (0, Fault.INTERRUPTED) and not self._is_reported:
                self._is_reported = True
                message = f"a round has failed on {self._who}: {self._error()}"
                logger.error("%s", message)
                if self._exits:
                    _watcher.end_process(message)

    def describe(self) -> dict[str, Any] | None:
        """The entry for `mnnvl-memory status`. A wait that timed out still leads to its peer."""
        with self._reporting:
            record, stall, wait = self._record, self._stall, None
            if self._is_retired and stall is None:
                return None
            has_failed = bool(record.kind) and not self._is_on_trial
            if has_failed and record.kind == Fault.TIMEOUT:
                wait = self._wait([record.peer], record.phase, record.round, self.timeout_sec)
            elif stall is not None and not has_failed:
                wait = self._wait(stall.peers, stall.phase, stall.round, stall.lasted_sec)
            return {
                "name": self._name + self._group,
                "kind": self._kind,
                "given_name": self._given_name,
                "id": self._id,
                "rank": self._own._asdict(),
                "wait": wait,
                "fault": Fault(record.kind).name.lower() if has_failed else None,
                "counts": self._activity.describe(self._rank, self._members),
            }

    def disown(self) -> None:
        """In a forked child, fail for good. Pinned memory and other threads' locks do not fork."""
        self._record = _FaultRecord(Fault.FORKED)
        self._reporting = threading.RLock()
        self._is_reported, self._awaited = True, None
        self.tally.disown()

    @property
    def _others(self) -> set[int]:
        return {it for it in self._members if it != self._rank}

    @property
    def _who(self) -> str:
        return "this rank" if self._rank is None else self._named([self._rank])

    def _named(self, ranks: Iterable[int]) -> str:
        known = [self.global_rank(it) for it in ranks if it >= 0]
        return ranks_text(known) if known else "a rank"

    def _follow_stall(self) -> None:
        now, stall = time.monotonic(), self._stall
        if word := self._record.late:
            self._record.late = 0
        elif (awaited := self._awaited) is not None and now - awaited[0] > self._notice_sec:
            word = _word(*awaited[1:])
        if not word:
            if stall is not None and stall.is_over(now):
                self._stall = None
            return
        peer, phase, round = _fields_of(word)
        # One kernel's warps may wait in several phases at once, and count rounds for each peer.
        if stall is None or (stall.round != round and stall.is_over(now)):
            stall = self._stall = Stall(phase, round, now - self._notice_sec, self._notice_sec)
        # Warps that wait for their own rank are held up by a peer that they do not know.
        stall.see(-1 if peer == self._rank else peer, phase, now)
        peers = stall.peers
        if self._awaited is None:
            self.tally.note_stall([it for it in peers if it >= 0], stall.began)
        if stall.lasted_sec >= self._warn_sec and stall.logged_peers.isdisjoint(peers):
            stall.logged_peers.update(peers)
            logger.warning(
                "%s has waited over %g s for %s %s, and goes on waiting%s",
                *(self._who, self._warn_sec, self._named(peers), self._where(stall.phase, round)),
                self.note_on(*peers),
            )

    def _wait(self, peers: list[int], phase: int, round: int, seconds: float) -> dict[str, Any]:
        # If the transport names nobody, it may be any of the others.
        suspects = self._others if -1 in peers else self._members.keys() & peers
        return {
            "for": self._named(peers),
            "suspects": [self._members[it]._asdict() for it in sorted(suspects)],
            "phase": self._phases[phase],
            "round": round,
            "seconds": int(seconds),
        }

    def _keep_first(self, kind: Fault, peer: int, phase: int, round: int) -> None:
        if not self._record.kind:
            if not self._tripped.is_cuda:
                self._tripped.fill_(1)
            self._record.peer, self._record.phase, self._record.round = peer, phase, round
            self._record.kind = kind

    def _where(self, phase: int, round: int) -> str:
        return f"in the {self._phases[phase]} phase of round {round}"

    def _error(self) -> Exception:
        record = self._record
        if record.kind == Fault.FORKED:
            return RuntimeError(FORKED)
        peer, note = self.global_rank(record.peer), self.note_on(record.peer)
        if record.kind == Fault.TIMEOUT:
            phase = self._phases[record.phase]
            number = self.numbers[record.peer] if self.numbers and record.peer >= 0 else record.peer
            return PeerTimeoutError(number, phase, record.round, self.timeout_sec, peer, note)
        where = self._where(record.phase, record.round)
        if record.kind == Fault.MISMATCH:
            return PeerMismatchError(
                f"rank {peer} disagrees with this rank {where}: {self._must_match} must "
                f"be equal on all ranks{note}"
            )
        note = self.note_on()
        if record.kind == Fault.MISUSE:
            return RuntimeError(f"{self._misuse}, {where}{note}")
        if record.kind == Fault.INTERRUPTED:
            return RuntimeError(
                f"a call was interrupted {where}: all ranks must call recover{note}"
            )
        return TransferError(f"the fabric reported a failed write {where}{note}")
