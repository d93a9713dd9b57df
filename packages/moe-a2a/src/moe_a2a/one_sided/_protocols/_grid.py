"""How a step is cut into warp-sized tasks, blocks and workers: what all protocols share.

A grid never has more blocks than SMs, so all of it is resident. The block count depends only on
what all ranks share, because blocks exchange flags with their counterparts.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mnnvl_memory.sizes import ceil_div, round_up

from .. import _abi
from .._shapes import CombineShape

PIECE_BYTES = _abi.WARP_SIZE * _abi.VECTOR_BYTES
#: With this many workers, the next kernel's block fits on the SM beside this one's.
SMALL_WORKERS = 15
MOST_WORKERS = 31

#: In a larger group, one block speaks to the peers for all: see `csrc/relay.cuh`.
MOST_RANKS_WITHOUT_RELAY = 16

_LONG_STEP_BYTES_PER_BLOCK = 256 * 1024


class Grid(NamedTuple):
    blocks: int
    workers: int
    #: Whether each worker has a buffer in shared memory for the copy engine.
    bulk: bool = False
    #: Whether a gate warp follows the workers.
    gated: bool = False

    @property
    def threads(self) -> int:
        return (self.workers + 1 + self.gated) * _abi.WARP_SIZE

    @property
    def shared_bytes(self) -> int:
        return self.workers * _abi.STAGE_BYTES * self.bulk


class Launch(NamedTuple):
    kernel: str
    grid: Grid


class DispatchCut(NamedTuple):
    """How a dispatch's kernel takes the payloads. The lists follow `order`."""

    launch: Launch
    #: The tasks in a token's row.
    pieces: int
    order: list[int]
    #: Each payload's first piece, or its first vector in the record; then where the last one ends.
    firsts: list[int]
    piece_bytes: Sequence[int] = ()
    #: Payloads from here on travel packed into one record a token.
    first_packed: int = 0
    record_vectors: int = 0
    record_stride: int = 0
    draws_tickets: bool = False


class CombineCut(NamedTuple):
    launch: Launch
    #: For rows that lie in the combine region already, if the protocol gains by that.
    in_place: Launch | None = None
    #: The bytes of a row that a warp pushes at once, if the protocol pushes.
    chunk_bytes: int | None = None
    prefetches: bool = False
    #: The pieces of a row that one task sums.
    span: int = 1


def relays(ranks: int) -> bool:
    return ranks > MOST_RANKS_WITHOUT_RELAY


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def workers_for(tasks: int, blocks: int, most: int, gated: bool = False) -> int:
    """Few enough to share an SM with the other phase's block, or else too many to share it with
    another of this grid. In between, the first SM that fell free would take two blocks."""
    small = SMALL_WORKERS - gated
    return small if tasks <= blocks * small else most


def widest_first(row_bytes: Sequence[int]) -> list[int]:
    return sorted(range(len(row_bytes)), key=lambda index: -row_bytes[index])


def widest_unit(row_bytes: int) -> int:
    """The widest access, of 16, 4 and 1 bytes, that rows of this width allow."""
    return next(unit for unit in (16, 4, 1) if row_bytes % unit == 0)


def even_piece(row_bytes: int, most: int, multiple: int = PIECE_BYTES) -> int:
    """The bytes of a piece, if a row is cut as evenly as pieces of at most `most` allow."""
    return round_up(ceil_div(row_bytes, ceil_div(row_bytes, most)), multiple)


def bulk_piece(row_bytes: int) -> int:
    """The same for the copy engine, which moves a piece through a worker's buffer."""
    return even_piece(row_bytes, _abi.STAGE_BYTES, 128)


def first_pieces(row_bytes: Sequence[int], piece_bytes: Sequence[int]) -> list[int]:
    """The number of each payload's first piece, and last the count of all."""
    counts = (ceil_div(row, piece) for row, piece in zip(row_bytes, piece_bytes, strict=True))
    return list(itertools.accumulate(counts, initial=0))


def first_vectors(row_bytes: Sequence[int]) -> list[int]:
    """The same for payloads that travel packed, each padded to whole vectors."""
    return first_pieces(row_bytes, [_abi.VECTOR_BYTES] * len(row_bytes))


def has_whole_vectors(row_bytes: int) -> bool:
    return row_bytes % _abi.VECTOR_BYTES == 0


def can_be_pushed(shape: CombineShape) -> bool:
    """Whether partials travel as they lie. Only staging converts them."""
    return has_whole_vectors(shape.row_bytes) and not (shape.low_precision or shape.grouped)


def sum_pieces(shape: CombineShape) -> int:
    """The tasks that sum a row: a lane takes a vector, or a value if the width allows no more."""
    is_wide = has_whole_vectors(shape.row_bytes)
    return ceil_div(shape.row_bytes // _abi.VECTOR_BYTES if is_wide else shape.hidden, 32)


def is_long(tokens: int, row_bytes: int, sms: int) -> bool:
    """Whether throughput decides a step's time, rather than latency."""
    return tokens * row_bytes >= sms * _LONG_STEP_BYTES_PER_BLOCK


def check_task_count(tasks: int, most: int = 1 << 30) -> None:
    if tasks > most:
        raise ValueError(
            f"this step has {tasks} warp-sized pieces, and the kernels count up to {most}: use "
            "fewer tokens, more SMs, or rows of a multiple of 16 bytes"
        )
