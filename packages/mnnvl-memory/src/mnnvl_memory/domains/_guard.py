"""Bounds the waits of NCCL's kernels, which have no bound and which no Python call may follow."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any

from ..faults import FaultMonitor
from ._messages import DeviceMessages, State

_POLL_SEC = 0.05
_CLOSING_SEC = 2.0


class Guard:
    """A thread that watches a rail's exchanges, and in the end closes its NCCL `group`.

    Closing blocks while a graph that uses the group is alive, so no other thread may do it. An
    exchange can wait for any of `peers`.
    """

    def __init__(
        self, group: Any, messages: DeviceMessages, monitor: FaultMonitor, peers: Sequence[int]
    ) -> None:
        self._group, self._messages, self._monitor, self._peers = group, messages, monitor, peers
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
                    self._note_wait(now - since, word)
                except Exception:  # The monitor keeps it for the next call.
                    status.state = State.ABORTED
        if status.state == State.OPEN:
            self._group.shutdown()
        else:
            self._group.abort()

    def _note_wait(self, waited_sec: float, in_flight: int) -> None:
        monitor, peers = self._monitor, self._peers
        if waited_sec * 1e9 > monitor.watchdog.warn_ns:
            for peer in peers:
                monitor.tally.count_wait(peer, _POLL_SEC)
        suspect = peers[0] if len(peers) == 1 else -1
        monitor.note_wait(waited_sec, suspect, in_flight & 1, in_flight >> 1)
