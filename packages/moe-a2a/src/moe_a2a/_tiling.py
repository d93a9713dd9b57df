"""How a step is cut into warp-sized tasks, blocks and workers. Pure functions.

A grid never has more blocks than SMs, so all of it is resident. The block count depends only on
what all ranks share, because blocks exchange flags with their counterparts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import _abi
from ._bytes import ceil_div, round_up, widest_unit

PIECE_BYTES = _abi.WARP_SIZE * _abi.VECTOR_BYTES

# With this many workers, the next kernel's block fits on the SM beside this one's.
_SMALL_WORKERS = 15
_SMALL_SENTINEL_COMBINE_WORKERS = 11
_MOST_WORKERS = 31
_MOST_COMBINE_WORKERS = 23
_MOST_UNITS_IN_FLIGHT = 4
_TASKS_PER_BLOCK = 2
_BULK_BYTES_PER_BLOCK = 256 * 1024
_BULK_ROW_BYTES = 2048
_BULK_WORKERS = 31
HINTS = {"dispatch": [0x1000000000000000] * 4, "combine": [0x1000000000000000] * 4}


class Grid(NamedTuple):
    blocks: int
    workers: int
    staged: bool = False

    @property
    def threads(self) -> int:
        return (self.workers + 1) * _abi.WARP_SIZE

    @property
    def shared_bytes(self) -> int:
        return self.workers * _abi.STAGE_BYTES * self.staged


def _blocks(tasks: int, sms: int) -> int:
    return min(ceil_div(tasks, _TASKS_PER_BLOCK), sms)


def _workers(tasks: int, blocks: int, most: int) -> int:
    """The fewest workers that need no more turns than `most` would."""
    each = max(ceil_div(tasks, blocks), 1)
    return ceil_div(each, ceil_div(each, most))


def even_piece(row_bytes: int, most: int, multiple: int = PIECE_BYTES) -> int:
    """The bytes of a piece, if a row is cut as evenly as pieces of at most `most` allow."""
    return round_up(ceil_div(row_bytes, ceil_div(row_bytes, most)), multiple)


def count_pieces(row_bytes: Sequence[int], piece_bytes: Sequence[int]) -> list[int]:
    return [ceil_div(row, piece) for row, piece in zip(row_bytes, piece_bytes, strict=True)]


def fence_dispatch(
    row_bytes: Sequence[int], tokens: int, rows: int, ranks: int, sms: int, quantizes: bool
) -> tuple[Grid, list[int]]:
    """The grid and each payload's piece size. The widest payload comes first."""

    def pieces_of(units_in_flight: int) -> list[int]:
        lines = [_abi.WARP_SIZE * widest_unit(size) for size in row_bytes]
        sizes = [
            even_piece(size, line * units_in_flight, line)
            for size, line in zip(row_bytes, lines, strict=True)
        ]
        return [PIECE_BYTES, *sizes[1:]] if quantizes else sizes

    blocks = _blocks(rows * sum(count_pieces(row_bytes, pieces_of(1))), sms)
    for units_in_flight in range(1, _MOST_UNITS_IN_FLIGHT + 1):
        piece_bytes = pieces_of(units_in_flight)
        tasks = tokens * sum(count_pieces(row_bytes, piece_bytes))
        if tasks <= blocks * _SMALL_WORKERS:
            break
    widest = row_bytes[0]
    is_large = tokens * widest >= blocks * _BULK_BYTES_PER_BLOCK and widest >= _BULK_ROW_BYTES
    if is_large and widest % _abi.VECTOR_BYTES == 0 and not quantizes:
        piece_bytes[0] = even_piece(widest, _abi.STAGE_BYTES, 128)
        return Grid(blocks, _BULK_WORKERS, staged=True), piece_bytes
    # One worker announces the routes while others receive them.
    routing_tasks = ceil_div(rows, _abi.GROUP_TOKENS) * ranks + blocks
    return Grid(blocks, _workers(max(tasks, routing_tasks), blocks, _MOST_WORKERS)), piece_bytes


def fence_combine(pieces: int, rows: int, sms: int) -> Grid:
    """Workers are equal on all ranks too: a block stages what its counterparts pull."""
    blocks = _blocks(rows * pieces, sms)
    return Grid(blocks, _workers(rows * pieces, blocks, _MOST_COMBINE_WORKERS))


def sentinel_dispatch(lines: int, rows: int, ranks: int, sms: int) -> Grid:
    tasks = ranks * rows * lines
    blocks = _blocks(tasks, sms)
    return Grid(blocks, _workers(tasks, blocks, _MOST_WORKERS))


def sentinel_combine(row_bytes: int, rows: int, ranks: int, sms: int) -> tuple[Grid, int]:
    """The grid, and the bytes that a warp pushes at once."""
    sums = rows * ceil_div(row_bytes, PIECE_BYTES)
    blocks = _blocks(ranks * sums, sms)
    for pieces in range(1, _MOST_UNITS_IN_FLIGHT + 1):
        chunk_bytes = even_piece(row_bytes, pieces * PIECE_BYTES)
        tasks = sums + (ranks - 1) * rows * ceil_div(row_bytes, chunk_bytes)
        if tasks <= blocks * _SMALL_SENTINEL_COMBINE_WORKERS:
            return Grid(blocks, ceil_div(tasks, blocks)), chunk_bytes
    return Grid(blocks, _SMALL_WORKERS), chunk_bytes


def cft(tasks: int, sms: int) -> Grid:
    blocks = _blocks(tasks, sms)
    return Grid(blocks, _workers(tasks, blocks, _SMALL_WORKERS), staged=True)
