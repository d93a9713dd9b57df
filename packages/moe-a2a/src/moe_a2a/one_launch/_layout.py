"""Where everything lies in a rank's workspace, and which shapes the kernel takes."""

from __future__ import annotations

import ctypes
import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from mnnvl_memory.formats import BLOCK_FP8_SIZE, ROW_FORMATS
from mnnvl_memory.sizes import ceil_div, round_up

from ..experts import ExpertSpec
from . import _abi

#: Ranks compare this at creation. Raise it with any change to the regions or to the protocol.
LAYOUT_VERSION = 5
_ALIGNMENT = 1024
# The rows for an eighth of each rank's experts travel first. Those experts then run for longer
# than the other rows take on a link.
_EARLY_PART = 8
#: No Hopper GPU has more SMs.
MOST_BLOCKS = 144
# A tile of the first GEMM writes at most so many lines of each row's activation.
_TILE_LINES = 4


class RowLines(NamedTuple):
    """The lines that a token takes, and those of its activation."""

    token: int
    inner: int

    @classmethod
    def of(cls, spec: ExpertSpec) -> RowLines:
        row_bytes = ROW_FORMATS[spec.row_format or "bf16"].row_bytes
        sizes = (round_up(it, BLOCK_FP8_SIZE) for it in (spec.hidden, spec.intermediate))
        return cls(*(ceil_div(row_bytes(it), _abi.LINE_BYTES) for it in sizes))


@dataclass(frozen=True)
class LayerLayout:
    """It has room for all ranks' picks to come to one. `slots` counts all ranks' experts."""

    world_size: int
    slots: int
    top_k: int
    max_tokens: int
    hidden: int
    routed: RowLines
    shared: RowLines | None = None

    @classmethod
    def of(
        cls,
        world_size: int,
        slots: int,
        top_k: int,
        max_tokens: int,
        spec: ExpertSpec,
        shared: ExpertSpec | None = None,
    ) -> LayerLayout:
        lines = RowLines.of(spec), shared and RowLines.of(shared)
        return cls(world_size, slots, top_k, max_tokens, spec.hidden, *lines)

    @property
    def most_local(self) -> int:
        return ceil_div(self.slots, self.world_size)

    @property
    def ring_units(self) -> int:
        """Twice what `csrc/order.cuh` needs, so that a tile seldom waits for room."""
        tiles = ceil_div(self.routed.inner, _TILE_LINES)
        return min(2 * (4 * _abi.TURN_UNITS + ceil_div(2 * MOST_BLOCKS, tiles)), self._units)

    def excess(self, max_starts: int = _abi.MAX_STARTS) -> str:
        """What is more than the kernel's tables hold; empty if nothing is."""
        limits = {
            "ranks": (self.world_size, _abi.MAX_RANKS),
            "experts per rank": (self.most_local, _abi.MAX_LOCAL_EXPERTS),
            "experts and ranks together": (self.world_size * (self.most_local + 1), max_starts),
            "picks per token": (self.top_k, 32),
            "picks per rank": (self._results, 1 << _abi.OWNER_SHIFT),
            "picks of all ranks": (self.world_size * self._picks, 1 << 25),
        }
        beyond = (f"at most {most} {name}" for name, (it, most) in limits.items() if it > most)
        return " and ".join(beyond)

    @property
    def shape(self) -> _abi.Shape:
        share, larger_ranks = divmod(self.slots, self.world_size)
        return _abi.Shape(
            ranks=self.world_size,
            capacity=self.max_tokens,
            most_picks=self.top_k,
            hidden=self.hidden,
            share=share,
            larger_ranks=larger_ranks,
            starts_pitch=self.most_local + 1,
            list_pitch=round_up(self._picks, 4),
            ring_units=self.ring_units,
            early_experts=ceil_div(self.most_local, _EARLY_PART),
        )

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Of each region, and of the "end". All before "rows" starts as zeros."""
        shared, lists = self.shared or RowLines(0, 0), self.world_size * self.shape.list_pitch * 4
        shared_units = ceil_div(self.max_tokens, _abi.LEAST_UNIT_ROWS) if self.shared else 0
        sizes = {
            "control": ctypes.sizeof(_abi.Control),
            "starts": self.world_size * self.shape.starts_pitch * 4,
            "progress": (shared_units + self._units) * 4,
            "lists": lists,
            "sorted": lists,
            "rows": self.world_size * self.max_tokens * self.routed.token * _abi.LINE_BYTES,
            "inner": self.ring_units * _abi.TILE_ROWS * self.routed.inner * _abi.LINE_BYTES,
            "results": self._results * self.hidden * 2,
            "shared_rows": self.max_tokens * shared.token * _abi.LINE_BYTES,
            "shared_inner": shared_units * _abi.TILE_ROWS * shared.inner * _abi.LINE_BYTES,
        }
        ends = itertools.accumulate(round_up(it, _ALIGNMENT) for it in sizes.values())
        return dict(zip([*sizes, "end"], [0, *ends], strict=True))

    @property
    def size(self) -> int:
        """The bytes of one rank's workspace."""
        return self.offsets["end"]

    @property
    def _picks(self) -> int:
        return self.max_tokens * self.top_k

    @property
    def _units(self) -> int:
        return self.world_size * self._picks // _abi.LEAST_UNIT_ROWS + self.most_local

    @property
    def _results(self) -> int:
        return self.max_tokens * (self.top_k + (self.shared is not None))
