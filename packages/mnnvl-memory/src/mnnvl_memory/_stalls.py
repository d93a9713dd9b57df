"""A long wait, pieced together from what waiting threads keep writing into one word.

Once a wait has lasted `NOTICE_SEC`, its thread writes whom it waits for again and again. The
watcher takes the word and clears it, so a word that comes back means that the wait goes on. Threads
that wait for different peers overwrite each other, so the peers show up over several looks.
"""

from __future__ import annotations

from dataclasses import dataclass, field

#: From then on a waiting thread naps for a millisecond between polls, which is little beside this.
NOTICE_SEC = 1.0
#: A wait that has not shown itself for this long is over.
QUIET_SEC = 0.6
_PEER_MEMORY_SEC = 2.0


@dataclass
class Stall:
    """Times are `time.monotonic()`'s. A peer of -1 is one that the wait cannot name."""

    #: The earliest that was seen, since it holds up the later ones.
    phase: int
    round: int
    began: float
    #: How long it is known to have lasted.
    lasted_sec: float
    last_seen: dict[int, float] = field(default_factory=dict)
    logged_peers: set[int] = field(default_factory=set)

    def see(self, peer: int, phase: int, now: float) -> None:
        self.phase = min(self.phase, phase)
        self.lasted_sec = max(self.lasted_sec, now - self.began)
        recent = {it: at for it, at in self.last_seen.items() if now - at < _PEER_MEMORY_SEC}
        self.last_seen = {**recent, peer: now}

    @property
    def peers(self) -> list[int]:
        """Those that were seen lately, or -1 alone if none was named."""
        return sorted(self.last_seen.keys() - {-1}) or [-1]

    def is_over(self, now: float) -> bool:
        return now - max(self.last_seen.values()) > QUIET_SEC
