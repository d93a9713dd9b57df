"""Where everything lies in a rank's workspace. Allocation, size queries and launches all use it."""

from __future__ import annotations

import bisect
import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mnnvl_memory.sizes import ceil_div, round_up

from ..tensors import MAX_TOP_K
from . import _abi
from ._capacity import MAX_ROW_BYTES, Capacity
from ._protocols import PLANNERS

#: Ranks compare this at creation. Raise it with any change to the regions or to a protocol.
LAYOUT_VERSION = 4
ALIGNMENT = 256

_SCALE_TILE_ROWS = 128
_FLAG_BANKS = 3  # One for each phase, and one to say that a block has pulled its rows.


class Region(NamedTuple):
    offset: int
    size: int


@dataclass(frozen=True)
class WorkspaceLayout(Capacity):
    """Capacities, and the regions that follow from them. No region is shared by two phases.

    The last three fields say up to how many tokens per rank each protocol has an inbox for.
    """

    @classmethod
    def filling(
        cls, size: int, world_size: int, max_tokens: int, stats_count: int
    ) -> WorkspaceLayout:
        """The layout with the widest rows, equal in both phases, that fits `size` bytes."""

        def with_rows(row_bytes: int) -> WorkspaceLayout:
            return cls(world_size, max_tokens, row_bytes, row_bytes, stats_count=stats_count)

        fitting = bisect.bisect(range(1, MAX_ROW_BYTES + 1), size, key=lambda n: with_rows(n).size)
        if fitting == 0:
            raise ValueError(
                f"a workspace of {size} bytes per rank has no room for rows: {world_size} ranks of "
                f"{max_tokens} tokens need more than {with_rows(0).size}"
            )
        return with_rows(fitting)

    @property
    def groups(self) -> int:
        """Presence words for each source."""
        return ceil_div(self.max_tokens, _abi.GROUP_TOKENS)

    @functools.cached_property
    def regions(self) -> dict[str, Region]:
        ranks, rows = self.world_size, self.world_size * self.max_tokens
        has_cft = bool(self.cft_dispatch_tokens or self.cft_combine_tokens)
        # Each payload is aligned, and scales may be padded to whole tiles.
        padding = _abi.MAX_PAYLOADS * ALIGNMENT + _SCALE_TILE_ROWS * (
            self.dispatch_row_bytes // 8 + 4
        )
        sizes = {
            "control": ctypes.sizeof(_abi.Control),
            "flags": _FLAG_BANKS * _abi.FLAG_SLOTS * ranks * 8,
            "route_inbox": ranks * self.groups * 2 * 8,
            "received_bitmap": ranks * self.groups * 2,
            "targets": self.max_tokens * min(ranks, MAX_TOP_K) * 2,
            "stats": ranks * self.stats_count * 4,
            "counters": 2 * ranks * _abi.COUNTER_STRIDE * has_cft,
            "dispatch": rows * self.dispatch_row_bytes + padding,
            "combine": rows * self.combine_row_bytes,
            "weights": rows * (self.top_k or 0) * _abi.LATE_WEIGHT_BYTES,
        }
        for protocol, planner in PLANNERS.items():
            for phase, size in planner.inbox_bytes(self).items():
                sizes[f"{protocol}_{phase}"] = size
        regions, offset = {}, 0
        for name, size in sizes.items():
            regions[name] = Region(offset, size)
            offset += round_up(size, ALIGNMENT)
        return regions

    @property
    def size(self) -> int:
        """The bytes of one rank's workspace."""
        return round_up(max(map(sum, self.regions.values())), ALIGNMENT)

    def place_payloads(self, sizes: Sequence[int]) -> list[int] | None:
        """The offsets of payloads of these sizes in the dispatch region, if they fit."""
        region = self.regions["dispatch"]
        offsets, end = [], region.offset
        for size in sizes:
            offsets.append(round_up(end, ALIGNMENT))
            end = offsets[-1] + size
        return offsets if end <= region.offset + region.size else None
