"""The host's half of bounded waits; `include/mnnvl/watchdog.cuh` is the kernels' half."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence
from typing import NoReturn

import torch

from ._errors import PeerMismatchError, PeerTimeoutError, TransferError

DEFAULT_TIMEOUT_SEC = 300
_MAX_TIMEOUT_SEC = 86400


class Fault(enum.IntEnum):
    """Why a round failed."""

    TIMEOUT = 1
    MISMATCH = 2
    TRANSFER = 3


class _FaultRecord(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("peer", ctypes.c_int32),
        ("phase", ctypes.c_int32),
        ("round", ctypes.c_uint64),
    )


class Watchdog(ctypes.Structure):
    """Mirrors `mnnvl::Watchdog`, for use inside kernel arguments."""

    _fields_ = (
        ("tripped", ctypes.c_void_p),
        ("record", ctypes.c_void_p),
        ("timeout_ns", ctypes.c_uint64),
    )


def check_timeout(timeout_sec: float) -> None:
    """Raise ValueError unless `timeout_sec` is a usable timeout."""
    if not 0 < timeout_sec <= _MAX_TIMEOUT_SEC:
        raise ValueError(f"timeout_sec must be in (0, {_MAX_TIMEOUT_SEC}], not {timeout_sec}")


class FaultMonitor:
    """Holds a workspace's first fault until `reset`. Reading it never touches the stream.

    `phases` names the phase numbers that kernels report; `must_match` says what a mismatch is
    about.
    """

    def __init__(
        self,
        device: torch.device,
        timeout_sec: float,
        phases: Sequence[str],
        *,
        must_match: str = "the shape of the round",
    ) -> None:
        check_timeout(timeout_sec)
        self.timeout_sec = timeout_sec
        self._phases = phases
        self._must_match = must_match
        with torch.inference_mode(False):
            self._tripped = torch.zeros(1, dtype=torch.int32, device=device)
            self._record_bytes = torch.zeros(
                ctypes.sizeof(_FaultRecord),
                dtype=torch.uint8,
                device="cpu",
                pin_memory=device.type == "cuda",
            )
        self._record = _FaultRecord.from_address(self._record_bytes.data_ptr())
        self.watchdog = Watchdog(
            self._tripped.data_ptr(), self._record_bytes.data_ptr(), int(timeout_sec * 1e9)
        )

    def check(self) -> None:
        """Raise the recorded fault, if there is one."""
        if self._record.kind:
            raise self._error()

    def fail(self, kind: Fault, peer: int, phase: int, round: int) -> NoReturn:
        """Record a fault that the host found, and raise it."""
        if not self._record.kind:
            self._record.peer, self._record.phase, self._record.round = peer, phase, round
            self._record.kind = kind
        raise self._error()

    def reset(self) -> None:
        """Forget the fault. No kernel of the workspace may be running."""
        self._tripped.zero_()
        self._record_bytes.zero_()

    def _error(self) -> Exception:
        record = self._record
        phase = self._phases[record.phase]
        if record.kind == Fault.TIMEOUT:
            return PeerTimeoutError(record.peer, phase, record.round, self.timeout_sec)
        where = f"in the {phase} phase of round {record.round}"
        if record.kind == Fault.MISMATCH:
            return PeerMismatchError(
                f"rank {record.peer} disagrees with this rank {where}: {self._must_match} must "
                "be equal on all ranks"
            )
        return TransferError(f"the fabric reported a failed write {where}")
