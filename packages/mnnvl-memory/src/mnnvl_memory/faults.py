"""The host's half of bounded waits; `include/mnnvl/watchdog.cuh` is the kernels' half."""

from __future__ import annotations

import ctypes
import enum
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch

from . import _watcher, settings
from ._errors import PeerMismatchError, PeerTimeoutError, TransferError
from .devices import lasting_word

__all__ = [
    "DEFAULT_TIMEOUT_SEC",
    "FORKED",
    "Fault",
    "FaultMonitor",
    "Watchdog",
    "check_timeout",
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


class _FaultRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("peer", ctypes.c_int32),
        ("phase", ctypes.c_int32),
        ("round", ctypes.c_uint64),
        ("late", ctypes.c_uint64),  # round << 16 | phase << 12 | peer + 1
        ("left_out", ctypes.c_uint64),  # Likewise.
    )


def _word(peer: int, phase: int, round: int) -> int:
    return round << 16 | phase << 12 | peer + 1


class Watchdog(ctypes.Structure):
    """Mirrors `mnnvl::Watchdog`, for use inside kernel arguments."""

    _fields_ = (
        ("tripped", ctypes.c_void_p),
        ("record", ctypes.c_void_p),
        ("timeout_ns", ctypes.c_uint64),
        ("warn_ns", ctypes.c_uint64),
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
    then ends the process if `MNNVL_ON_FAULT` says so.
    """

    def __init__(
        self,
        device: torch.device,
        timeout_sec: float | None,
        phases: Sequence[str],
        *,
        must_match: str = "the shape of the round",
        rank: int | None = None,
    ) -> None:
        self.timeout_sec = resolve_timeout(timeout_sec)
        self._warn_sec = settings.WARN_SEC.read()
        self._phases = phases
        self._must_match = must_match
        self._who = "this rank" if rank is None else f"rank {rank}"
        self._exits = settings.ON_FAULT.read() == "exit"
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
            int(self._warn_sec * 1e9),
        )
        self._reporting = threading.RLock()
        self._is_reported = self._is_on_trial = False
        self._reported_late: set[int] = set()
        _watcher.watch(self)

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
        if waited_sec > self._warn_sec:
            self._record.late = _word(peer, phase, round)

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
        """Forget the fault. No kernel of the workspace may be running."""
        if self._record.kind == Fault.FORKED:
            raise self._error()
        with self._reporting:
            self.report()
            self._tripped.zero_()
            self._record_bytes.zero_()
            self._is_reported = False
            self._reported_late.clear()

    def report(self) -> None:
        """Log a fault or a late rank, unless that has been done."""
        with self._reporting:
            record = self._record
            if self._is_on_trial or not (record.kind or record.late or record.left_out):
                return
            notices = {
                f"has waited over {self._warn_sec:g} s for %s, and goes on waiting": record.late,
                "has lost %s, and goes on without it": record.left_out,
            }
            for notice, word in notices.items():
                if word and word not in self._reported_late:
                    self._reported_late.add(word)
                    where = self._where(word >> 12 & 0xF, word >> 16)
                    peer = f"rank {(word & 0xFFF) - 1}" if word & 0xFFF else "a rank"
                    logger.warning(f"%s {notice}", self._who, f"{peer} {where}")
            # Whoever interrupts a call sees its exception.
            if self._record.kind not in (0, Fault.INTERRUPTED) and not self._is_reported:
                self._is_reported = True
                message = f"a round has failed on {self._who}: {self._error()}"
                logger.error("%s", message)
                if self._exits:
                    _watcher.end_process(message)

    def disown(self) -> None:
        """In a forked child, fail for good. Pinned memory and other threads' locks do not fork."""
        self._record = _FaultRecord(Fault.FORKED)
        self._reporting = threading.RLock()
        self._is_reported = True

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
        if record.kind == Fault.TIMEOUT:
            phase = self._phases[record.phase]
            return PeerTimeoutError(record.peer, phase, record.round, self.timeout_sec)
        where = self._where(record.phase, record.round)
        if record.kind == Fault.MISMATCH:
            return PeerMismatchError(
                f"rank {record.peer} disagrees with this rank {where}: {self._must_match} must "
                "be equal on all ranks"
            )
        if record.kind == Fault.INTERRUPTED:
            return RuntimeError(f"a call was interrupted {where}: all ranks must call recover")
        return TransferError(f"the fabric reported a failed write {where}")
