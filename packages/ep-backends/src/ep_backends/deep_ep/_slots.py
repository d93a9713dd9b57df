"""Two rounds at once: a workspace holds one, so a buffer has two of them.

Every choice here follows from the order of the calls, which is the same on all ranks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._backends.one_sided.low_latency import LowLatencyBackend
from .._params import MoEEpCommParams
from ._ranks import Ranks


class Slots:
    """Collective."""

    def __init__(
        self,
        ranks: Ranks,
        params: MoEEpCommParams,
        kind: type[LowLatencyBackend] = LowLatencyBackend,
        **config: Any,
    ) -> None:
        self.params = params
        self._slots = [ranks.create(kind, params, f"slot {it}", **config) for it in range(2)]
        self._latest = self._slots[0]

    def __iter__(self) -> Iterator[LowLatencyBackend]:
        return iter(self._slots)

    def for_dispatch(self) -> LowLatencyBackend:
        """A slot with no round. If both have one, the older loses it; its handle stays good."""
        # The first free one, not each in turn: a rank that replays a graph makes no calls.
        slot = next((it for it in self._slots if it.is_free), None)
        slot = slot or min(self._slots, key=lambda it: (it.holder is not None, it is self._latest))
        slot.vacate()
        return slot

    def hold(self, slot: LowLatencyBackend, handle: object) -> None:
        slot.give_round_to(handle)
        self._latest = slot

    def holding(self, handle: object) -> LowLatencyBackend | None:
        """The slot in which `handle`'s round is open and has been received."""
        slot = next((it for it in self._slots if it.holder is handle), None)
        if slot is not None:
            slot.finish()
        return slot
