"""Where everything lies in a rank's workspace. Allocation, size queries and launches all use it."""

from __future__ import annotations

import bisect
import ctypes
import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from mnnvl_memory.sizes import ceil_div, round_up

from ..tensors import MAX_TOP_K
from . import _abi

#: Ranks compare this at creation. Raise it with any change to the regions or to a protocol.
LAYOUT_VERSION = 1
ALIGNMENT = 256
#: What CFT can carry for a token in payloads that are not whole vectors.
CFT_RECORD_BYTES = _abi.WARP_SIZE * _abi.VECTOR_BYTES

_MAX_ROWS = 1 << 24
_MAX_ROW_BYTES = 1 << 24
_SCALE_TILE_ROWS = 128


class Region(NamedTuple):
    offset: int
    size: int


def sentinel_record_stride(vectors: int) -> int:
    """The inbox bytes of a token: its vectors, and one escape vector for every 31."""
    return round_up((vectors + ceil_div(vectors, _abi.WARP_SIZE - 1)) * _abi.VECTOR_BYTES, 128)


@dataclass(frozen=True)
class WorkspaceLayout:
    """Capacities, and the regions that follow from them. No region is shared by two phases.

    The last three fields say up to how many tokens a rank each protocol has an inbox for.
    """

    world_size: int
    max_tokens: int
    dispatch_row_bytes: int
    combine_row_bytes: int
    _: KW_ONLY
    stats_count: int = 0
    sentinel_tokens: int = 0
    cft_dispatch_tokens: int = 0
    cft_combine_tokens: int = 0

    def __post_init__(self) -> None:
        limits = {
            "the number of ranks": (self.world_size, 1, _abi.MAX_RANKS),
            "tokens a rank": (self.max_tokens, 1, _MAX_ROWS // max(self.world_size, 1) - 1),
            "dispatch bytes a token": (self.dispatch_row_bytes, 0, _MAX_ROW_BYTES),
            "combine bytes a token": (self.combine_row_bytes, 0, _MAX_ROW_BYTES),
            "the number of statistics": (self.stats_count, 0, 1 << 16),
        }
        for what, (value, least, most) in limits.items():
            if not isinstance(value, int) or not least <= value <= most:
                raise ValueError(f"{what} must be an int from {least} to {most}, not {value!r}")

    @classmethod
    def filling(
        cls, size: int, world_size: int, max_tokens: int, stats_count: int
    ) -> WorkspaceLayout:
        """The layout with the widest rows, equal in both phases, that fits `size` bytes."""

        def with_rows(row_bytes: int) -> WorkspaceLayout:
            return cls(world_size, max_tokens, row_bytes, row_bytes, stats_count=stats_count)

        fitting = bisect.bisect(range(1, _MAX_ROW_BYTES + 1), size, key=lambda n: with_rows(n).size)
        if fitting == 0:
            raise ValueError(
                f"a workspace of {size} bytes a rank has no room for rows: {world_size} ranks of "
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
        record_vectors = self.dispatch_row_bytes // _abi.VECTOR_BYTES + _abi.MAX_PAYLOADS
        sizes = {
            "control": ctypes.sizeof(_abi.Control),
            "flags": 2 * _abi.MAX_BLOCKS * ranks * 8,
            "route_inbox": ranks * self.groups * 2 * 8,
            "received_bitmap": ranks * self.groups * 2,
            "targets": self.max_tokens * min(ranks, MAX_TOP_K) * 2,
            "stats": ranks * self.stats_count * 4,
            "counters": 2 * ranks * _abi.COUNTER_STRIDE * has_cft,
            "dispatch": rows * self.dispatch_row_bytes + padding,
            "combine": rows * self.combine_row_bytes,
            "sentinel_dispatch": ranks
            * self.sentinel_tokens
            * sentinel_record_stride(record_vectors),
            "sentinel_combine": ranks * self.sentinel_tokens * self.combine_row_bytes,
            "cft_dispatch": ranks * self.cft_dispatch_tokens * CFT_RECORD_BYTES,
            "cft_combine": ranks * self.cft_combine_tokens * self.combine_row_bytes,
        }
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
