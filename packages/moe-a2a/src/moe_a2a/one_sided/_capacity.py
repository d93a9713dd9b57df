"""What a workspace has room for."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from mnnvl_memory.settings import whole_number

from . import _abi

MAX_ROW_BYTES = 1 << 24
_MAX_ROWS = 1 << 24


@dataclass(frozen=True)
class Capacity:
    """The last three fields say up to how many tokens per rank each protocol has an inbox for."""

    world_size: int
    max_tokens: int
    dispatch_row_bytes: int
    combine_row_bytes: int
    _: KW_ONLY
    #: The most picks of a token, if known. Only then is there room for weights given at combine.
    top_k: int | None = None
    stats_count: int = 0
    sentinel_tokens: int = 0
    cft_dispatch_tokens: int = 0
    cft_combine_tokens: int = 0

    def __post_init__(self) -> None:
        self._limit("world_size", "the number of ranks", 1, _abi.MAX_RANKS)
        self._limit("max_tokens", "tokens per rank", 1, _MAX_ROWS // self.world_size - 1)
        self._limit("dispatch_row_bytes", "dispatch bytes per token", 0, MAX_ROW_BYTES)
        self._limit("combine_row_bytes", "combine bytes per token", 0, MAX_ROW_BYTES)
        self._limit("stats_count", "the number of statistics", 0, 1 << 16)

    def _limit(self, field: str, what: str, least: int, most: int) -> None:
        object.__setattr__(self, field, whole_number(what, getattr(self, field), least, most))
