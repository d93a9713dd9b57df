"""Where everything lies in a rank's workspace, and which shapes the kernel takes."""

from __future__ import annotations

import ctypes
import functools
import itertools
from dataclasses import dataclass

from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.sizes import ceil_div, round_up

from . import _abi

#: Ranks compare this at creation. Raise it with any change to the regions or to the protocol.
LAYOUT_VERSION = 2
_ALIGNMENT = 1024
# The rows for an eighth of each rank's experts travel first. Those experts then run for longer
# than the other rows take on a link.
_EARLY_PART = 8


def _lines(values: int) -> int:
    return ceil_div(values + 4 * values // BLOCK_FP8_SIZE, _abi.LINE_BYTES)


@dataclass(frozen=True)
class LayerLayout:
    """It has room for all ranks' picks to come to one. `slots` counts all ranks' experts."""

    world_size: int
    slots: int
    top_k: int
    max_tokens: int
    hidden: int
    intermediate: int

    @property
    def most_local(self) -> int:
        return ceil_div(self.slots, self.world_size)

    @property
    def excess(self) -> str:
        """What is more than the kernel's tables hold; empty if nothing is."""
        limits = {
            "ranks": (self.world_size, _abi.MAX_RANKS),
            "experts per rank": (self.most_local, _abi.MAX_LOCAL_EXPERTS),
            "experts and ranks together": (
                self.world_size * (self.most_local + 1),
                _abi.MAX_STARTS,
            ),
            "picks per token": (self.top_k, 32),
            "picks per rank": (self.max_tokens * self.top_k, 1 << _abi.OWNER_SHIFT),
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
            intermediate=self.intermediate,
            share=share,
            larger_ranks=larger_ranks,
            starts_pitch=self.most_local + 1,
            row_lines=_lines(self.hidden),
            inner_lines=_lines(self.intermediate),
            early_experts=ceil_div(self.most_local, _EARLY_PART),
        )

    @functools.cached_property
    def offsets(self) -> dict[str, int]:
        """Of each region, and of the "end". All before "rows" starts as zeros."""
        shape, picks = self.shape, self.max_tokens * self.top_k
        units = self.world_size * picks // _abi.TILE_ROWS + self.most_local
        sizes = {
            "control": ctypes.sizeof(_abi.Control),
            "starts": self.world_size * shape.starts_pitch * 4,
            "progress": units * 4,
            "lists": self.world_size * picks * 4,
            "rows": self.world_size * self.max_tokens * shape.row_lines * _abi.LINE_BYTES,
            "inner": units * _abi.TILE_ROWS * shape.inner_lines * _abi.LINE_BYTES,
            "results": picks * self.hidden * 2,
        }
        ends = itertools.accumulate(round_up(it, _ALIGNMENT) for it in sizes.values())
        return dict(zip([*sizes, "end"], [0, *ends], strict=True))

    @property
    def size(self) -> int:
        """The bytes of one rank's workspace."""
        return self.offsets["end"]
