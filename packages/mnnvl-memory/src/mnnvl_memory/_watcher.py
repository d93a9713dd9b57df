"""Brings faults to a person. A graph that replays makes no Python call, so nothing else would."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, ClassVar, NoReturn, Protocol

from ._status import StatusFile

_POLL_SEC = 0.25
_EXIT_STATUS = 70  # EX_SOFTWARE


class Watched(Protocol):
    #: The list of the status file that has its entry.
    section: ClassVar[str]

    def report(self) -> None:
        """Report what has not been reported yet."""

    def describe(self) -> dict[str, Any] | None:
        """Its entry for `mnnvl-memory status`, if it has one."""

    def disown(self) -> None:
        """Called in a forked child, which has neither this thread nor the pinned records."""


class _Watcher:
    """One thread for the process. It reads host memory only, and ends with the last monitor."""

    def __init__(self) -> None:
        self._start_afresh()

    def disown_all(self) -> None:
        for monitor in list(self._watched):
            monitor.disown()
        self._status.close()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._watched: weakref.WeakSet[Watched] = weakref.WeakSet()
        self._running = False
        self._status = StatusFile()

    def add(self, monitor: Watched) -> None:
        with self._lock:
            self._watched.add(monitor)
            self._status.open()
            if not self._running:
                threading.Thread(target=self._run, name="mnnvl-watcher", daemon=True).start()
                self._running = True

    def sweep(self) -> None:
        with self._lock:
            monitors = list(self._watched)
        for monitor in monitors:
            monitor.report()
        self._status.publish((it.section, entry) for it in monitors if (entry := it.describe()))

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_SEC)
            self.sweep()
            with self._lock:
                if not self._watched:
                    self._status.publish([])
                    self._running = False
                    return


_watcher = _Watcher()
watch = _watcher.add
atexit.register(_watcher.sweep)
os.register_at_fork(after_in_child=_watcher.disown_all)


def end_process(message: str) -> NoReturn:
    """Exit at once, from any thread: the main one may be waiting for the GPU or a lost rank."""
    try:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os.write(2, f"mnnvl-stack ends this process (MNNVL_ON_FAULT=exit): {message}\n".encode())
    finally:
        os._exit(_EXIT_STATUS)
