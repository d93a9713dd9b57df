"""How a step is cut into warp-sized tasks, blocks and workers. Pure functions.

A grid never has more blocks than SMs, so all of it is resident. The block count depends only on
what all ranks share, because blocks exchange flags with their counterparts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mnnvl_memory.sizes import ceil_div, round_up

from .. import _abi

PIECE_BYTES = _abi.WARP_SIZE * _abi.VECTOR_BYTES

# With this many workers, the next kernel's block fits on the SM beside this one's.
_SMALL_WORKERS = 15
_MOST_WORKERS = 31
_MOST_STAGING_WORKERS = 22
_MOST_PULLING_WORKERS = 27
_MOST_UNITS_IN_FLIGHT = 4
_LONG_STEP_BYTES_PER_BLOCK = 256 * 1024
_BULK_ROW_BYTES = 2048
_MOST_PUSHES_IN_FLIGHT = 8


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


def _workers(tasks: int, blocks: int, most: int, gated: bool = False) -> int:
    """Few enough to share an SM with the other phase's block, or else too many to share it with
    another of this grid. In between, the first SM that fell free would take two blocks."""
    small = _SMALL_WORKERS - gated
    return small if tasks <= blocks * small else most


def widest_unit(row_bytes: int) -> int:
    """The widest access, of 16, 4 and 1 bytes, that rows of this width allow."""
    return next(unit for unit in (16, 4, 1) if row_bytes % unit == 0)


def even_piece(row_bytes: int, most: int, multiple: int = PIECE_BYTES) -> int:
    """The bytes of a piece, if a row is cut as evenly as pieces of at most `most` allow."""
    return round_up(ceil_div(row_bytes, ceil_div(row_bytes, most)), multiple)


def count_pieces(row_bytes: Sequence[int], piece_bytes: Sequence[int]) -> list[int]:
    return [ceil_div(row, piece) for row, piece in zip(row_bytes, piece_bytes, strict=True)]


def is_long(tokens: int, row_bytes: int, sms: int) -> bool:
    """Whether throughput decides a step's time, rather than latency."""
    return tokens * row_bytes >= sms * _LONG_STEP_BYTES_PER_BLOCK


def fence_dispatch(
    row_bytes: Sequence[int],
    tokens: int,
    rows: int,
    ranks: int,
    sms: int,
    *,
    quantizes: bool = False,
    bulk: bool = False,
) -> tuple[Grid, list[int]]:
    """The grid and each payload's piece size. The widest payload comes first."""

    def pieces_of(units_in_flight: int) -> list[int]:
        lines = [_abi.WARP_SIZE * widest_unit(size) for size in row_bytes]
        sizes = [
            even_piece(size, line * units_in_flight, line)
            for size, line in zip(row_bytes, lines, strict=True)
        ]
        return [PIECE_BYTES, *sizes[1:]] if quantizes else sizes

    blocks = min(rows * sum(count_pieces(row_bytes, pieces_of(1))), sms)
    choices = [pieces_of(units) for units in range(1, _MOST_UNITS_IN_FLIGHT + 1)]
    counted = [(tokens * sum(count_pieces(row_bytes, sizes)), sizes) for sizes in choices]
    # The smallest pieces that a small block, or else a full one, handles in one turn.
    in_one_turn = (
        choice
        for workers in (_SMALL_WORKERS, _MOST_WORKERS)
        for choice in counted
        if choice[0] <= blocks * workers
    )
    tasks, piece_bytes = next(in_one_turn, counted[-1])
    widest = row_bytes[0]
    suits_bulk = widest >= _BULK_ROW_BYTES and widest % _abi.VECTOR_BYTES == 0 and not quantizes
    if bulk and suits_bulk and is_long(tokens, widest, sms):
        piece_bytes[0] = even_piece(widest, _abi.STAGE_BYTES, 128)
        return Grid(blocks, _MOST_WORKERS, bulk=True), piece_bytes
    # One worker announces the routes while others receive them.
    routing_tasks = ceil_div(rows, _abi.GROUP_TOKENS) * ranks + blocks
    return Grid(blocks, _workers(max(tasks, routing_tasks), blocks, _MOST_WORKERS)), piece_bytes


def fence_combine(pieces: int, rows: int, sms: int, *, in_place: bool) -> Grid:
    """Staging ranks have equal workers too: a block stages what its counterparts pull."""
    blocks = min(rows * pieces, sms)
    most = _MOST_PULLING_WORKERS if in_place else _MOST_STAGING_WORKERS
    return Grid(blocks, _workers(rows * pieces, blocks, most, not in_place), gated=not in_place)


def sentinel_dispatch(lines: int, rows: int, ranks: int, sms: int) -> Grid:
    tasks = ranks * rows * lines
    blocks = min(tasks, sms)
    return Grid(blocks, _workers(tasks, blocks, _MOST_WORKERS - 1, True), gated=True)


def sentinel_combine(row_bytes: int, rows: int, ranks: int, sms: int) -> tuple[Grid, int]:
    """The grid, and the bytes that a warp pushes at once."""
    sums = rows * ceil_div(row_bytes, PIECE_BYTES)
    blocks = min(ranks * sums, sms)
    for pieces in range(1, _MOST_PUSHES_IN_FLIGHT + 1):
        chunk_bytes = even_piece(row_bytes, pieces * PIECE_BYTES)
        tasks = sums + (ranks - 1) * rows * ceil_div(row_bytes, chunk_bytes)
        if tasks <= blocks * (_SMALL_WORKERS - 1):
            break
    return Grid(blocks, _SMALL_WORKERS - 1, gated=True), chunk_bytes


def cft(tasks: int, sms: int) -> Grid:
    return Grid(min(tasks, sms), _SMALL_WORKERS - 1, bulk=True, gated=True)
