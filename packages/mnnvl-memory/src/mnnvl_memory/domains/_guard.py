"""Bounds the waits of NCCL's kernels, which have no bound and which no Python call may follow."""

from __future__ import annotations

import threading
import time
from typing import Any

from ..faults import FaultMonitor
from ._messages import DeviceMessages, State

_POLL_SEC = 0.05
_CLOSING_SEC = 2.0


class Guard:
    """A thread that watches a rail's exchanges, and in the end closes its NCCL `group`.

    Closing blocks while a graph that uses the group is alive, so no other thread may do it. `peer`
    is the only one that an exchange can wait for, or -1.
    """

    def __init__(
        self, group: Any, messages: DeviceMessages, monitor: FaultMonitor, peer: int
    ) -> None:
        self._group, self._messages, self._monitor, self._peer = group, messages, monitor, peer
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mnnvl-rail", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Close the group: once its messages have left if the rail is open, or else at once."""
        self._stopped.set()

    def join(self) -> None:
        """Give the closing a moment, since the memory that it frees would spoil a capture."""
        if self._stopped.is_set():
            self._thread.join(_CLOSING_SEC)

    def _run(self) -> None:
        status = self._messages.status
        seen, since = 0, 0.0
        while status.state == State.OPEN and not self._stopped.wait(_POLL_SEC):
            word, now = status.in_flight, time.monotonic()
            if word != seen:
                seen, since = word, now
            elif word:
                try:
                    self._monitor.note_wait(now - since, self._peer, word & 1, word >> 1)
                except Exception:  # The monitor keeps it for the next call.
                    status.state = State.ABORTED
        if status.state == State.OPEN:
            self._group.shutdown()
        else:
            self._group.abort()
