"""What each process tells `mnnvl-memory status` and `metrics` about its workspaces and layers.

It is JSON in an anonymous file that the process holds open, and that others reach through /proc.
So only its user can read it, it goes with the process however that ends, and it can be read while
the process is frozen. Its modification time is the watcher's heartbeat.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

VERSION = 1
_PROC = Path("/proc")
_NAME = "mnnvl-status"
_SILENT_AFTER_SEC = 3.0
_READS = 3
SECTIONS = ("workspaces", "layers")


class StatusFile:
    """This process's file. Status is an aid, so a failure to write it must not end a job."""

    def __init__(self) -> None:
        self._descriptor = -1
        self._written: dict[str, list[dict[str, Any]]] = {}
        self._size = 0

    def open(self) -> None:
        if self._descriptor < 0:
            with suppress(OSError):
                self._descriptor = os.memfd_create(_NAME)
                os.fchmod(self._descriptor, 0o600)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def publish(self, entries: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """Each entry comes after the name of its section."""
        if self._descriptor < 0:
            return
        sections: dict[str, list[dict[str, Any]]] = {name: [] for name in SECTIONS}
        for name, entry in entries:
            sections[name].append(entry)
        with suppress(OSError):
            if sections != self._written:
                # One write covers the old text, so a process that freezes leaves a whole document.
                text = json.dumps({"version": VERSION, **sections})
                self._size = os.pwrite(self._descriptor, text.ljust(self._size).encode(), 0)
                self._written = sections
            os.utime(self._descriptor)


def read_host(pids: Iterable[int] = ()) -> dict[str, Any]:
    """The workspaces and layers of this user's processes on this host, or of `pids` only.

    `hosts` says what was looked at: the host, or `host:pid` for each of `pids`.
    """
    host, pids = socket.gethostname(), sorted(set(pids))
    report: dict[str, Any] = {"hosts": [f"{host}:{pid}" for pid in pids] or [host]}
    report |= {it: [] for it in SECTIONS}
    for folder in [_PROC / str(pid) for pid in pids] or _PROC.glob("[0-9]*"):
        with suppress(OSError):  # It has just ended, or it may not be read.
            if folder.stat().st_uid == os.geteuid():
                for name, entries in _read_process(folder).items():
                    report[name] += entries
    return report


def _status_files(folder: Path) -> Iterator[Path]:
    for file in (folder / "fd").iterdir():
        with suppress(OSError):
            if os.readlink(file).startswith(f"/memfd:{_NAME}"):
                yield file


def _read_process(folder: Path) -> dict[str, list[dict[str, Any]]]:
    if (file := next(_status_files(folder), None)) is None:
        return {}
    for _ in range(_READS):
        with suppress(ValueError):  # It was being written.
            document = json.loads(file.read_bytes())
            break
    else:
        return {}
    if document["version"] != VERSION:
        return {}
    state = "running"
    if (folder / "stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t"):
        state = "stopped"
    elif time.time() - file.stat().st_mtime > _SILENT_AFTER_SEC:
        state = "silent"
    for workspace in document["workspaces"]:
        # Only this host's clock can tell how long ago that was.
        at = workspace["counts"].pop("last_step_at")
        workspace["counts"]["idle_sec"] = at and max(int(time.time() - at), 0)
        workspace["process"] = state
    return {name: document[name] for name in SECTIONS}
