"""What an all-to-all's workspace has done since it was last initialised."""

from __future__ import annotations

from dataclasses import dataclass, field

from mnnvl_memory.counters import Tally


@dataclass(frozen=True)
class Counters:
    """Counted by the kernels, so replayed graphs count too. Lists are indexed by rank."""

    #: Steps by protocol: "fence", "sentinel", "cft" or "fifo" on a GPU, and "host" on the CPU.
    dispatches: dict[str, int]
    combines: dict[str, int]
    rows_sent: list[int]
    #: How long this rank has waited for each peer to arrive, with a wait that still goes on.
    waited_sec: list[float]
    #: Those that this rank has dispatched.
    tokens: int = 0
    #: The payload of dispatches and combines.
    bytes_sent: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, tally: Tally, world_size: int) -> Counters:
        """A reading of a backend's `tally`, whose steps include "dispatch" and "combine"."""
        counts, ranks = tally.read(), range(world_size)
        dispatches, combines = (
            {protocol: count for (step, protocol), count in counts.steps.items() if step == name}
            for name in ("dispatch", "combine")
        )
        return cls(
            dispatches,
            combines,
            [counts.rows[rank] for rank in ranks],
            [counts.waited_sec[rank] for rank in ranks],
            counts.tokens,
            [counts.bytes[rank] for rank in ranks],
        )
