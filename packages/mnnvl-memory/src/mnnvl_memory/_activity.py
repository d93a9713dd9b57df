"""A workspace's counts as the status file has them: the totals, and what the last seconds added."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from ._identity import Identity
from .counters import Counts, Tally

RECENT_SEC = 10
# Reading holds the GIL, for which the thread that launches the rounds may be waiting.
_READ_SEC = 0.9


class Activity:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._readings: deque[tuple[float, Counts]] = deque()
        self._last_step_at: float | None = None
        self._entry: dict[str, Any] = {}

    def describe(self, rank: int | None, members: Mapping[int, Identity]) -> dict[str, Any]:
        """Its lists have an item for each peer. Without `members`, only their numbers are known."""
        now, readings = time.monotonic(), self._readings
        if readings and now - readings[-1][0] < _READ_SEC:
            return self._entry
        counts = self._tally.read(fresh=False)
        before = _steps_in(readings[-1][1]) if readings else 0
        if _steps_in(counts) > before:
            self._last_step_at = time.time()
        elif _steps_in(counts) < before:  # The workspace has started afresh.
            readings.clear()
        readings.append((now, counts))
        while len(readings) > 2 and now - readings[1][0] >= RECENT_SEC:
            readings.popleft()
        then, earlier = readings[0]
        peers = sorted(members or {*counts.rows, *counts.bytes, *counts.waited_sec})
        waited_sec = {it: counts.waited_sec[it] * (it != rank) for it in peers}
        recent_sec = [max(waited_sec[it] - earlier.waited_sec[it], 0) for it in peers]
        self._entry = {
            "steps": [[*names, count] for names, count in counts.steps.items()],
            "tokens": counts.tokens,
            "last_step_at": self._last_step_at,
            "peers": [members.get(it) or Identity(it, "", 0) for it in peers],
            "rows": [counts.rows[it] for it in peers],
            "bytes": [counts.bytes[it] * (it != rank) for it in peers],
            "waited_sec": list(waited_sec.values()),
            "waited_share": [round(min(it / (now - then), 1), 3) if it else 0 for it in recent_sec],
        }
        return self._entry


def _steps_in(counts: Counts) -> int:
    return sum(counts.steps.values())
