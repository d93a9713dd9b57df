"""The fence protocol, which takes any step. Its kernels are `csrc/protocols/fence_*.cu`."""

from __future__ import annotations

from collections.abc import Sequence

from mnnvl_memory.sizes import ceil_div

from .. import _abi
from .._capacity import Capacity
from .._shapes import CombineShape, DispatchShape
from . import _grid
from ._grid import CombineCut, DispatchCut, Grid, Launch
from ._options import Options, Thresholds

RESTING_BYTE: int | None = None

_MOST_STAGING_WORKERS = 22
_MOST_PULLING_WORKERS = 27
_MOST_UNITS_IN_FLIGHT = 4
_WIDE_SPAN = 4
_MOST_WAVES = (1 << 20) - 3
_BULK_ROW_BYTES = 2048
# Up to here, a grouped combine loads every source's picks rather than find out which to skip.
_MOST_BLIND_RANKS, _MOST_BLIND_PICKS = 16, 8 * _abi.WARP_SIZE


def inbox_bytes(capacity: Capacity) -> dict[str, int]:
    return {}


def takes_dispatch(shape: DispatchShape, capacity: Capacity, limits: Thresholds, sms: int) -> bool:
    return True


def takes_combine(
    shape: CombineShape, rows: int, capacity: Capacity, limits: Thresholds, sms: int
) -> bool:
    return True


def cut_dispatch(shape: DispatchShape, ranks: int, options: Options) -> DispatchCut:
    order, quantization = _grid.widest_first(shape.row_bytes), shape.quantization
    if quantization is not None:  # The kernel quantises its first payload, and the shape its last.
        order.sort(key=lambda index: index != len(shape.row_bytes) - 1)
    widths = [shape.row_bytes[index] for index in order]
    grid, piece_bytes = _dispatch_grid(shape, widths, ranks, options)
    if quantization is not None:
        kernel = f"fence_dispatch_quantizing_{_grid.dtype_name(quantization.dtype)}"
    else:
        kernel = "fence_dispatch_bulk" if grid.bulk else "fence_dispatch"
    firsts = _grid.first_pieces(widths, piece_bytes)
    is_long = _grid.is_long(shape.tokens, widths[0], options.sms)
    return DispatchCut(
        Launch(kernel, grid), firsts[-1], order, firsts, piece_bytes, draws_tickets=is_long
    )


def _dispatch_grid(
    shape: DispatchShape, widths: Sequence[int], ranks: int, options: Options
) -> tuple[Grid, list[int]]:
    """The grid and each payload's piece size."""
    quantizes, tokens, sms = shape.quantization is not None, shape.tokens, options.sms

    def pieces_of(units_in_flight: int) -> list[int]:
        lines = [_abi.WARP_SIZE * _grid.widest_unit(size) for size in widths]
        sizes = [
            _grid.even_piece(size, line * units_in_flight, line)
            for size, line in zip(widths, lines, strict=True)
        ]
        return [_grid.PIECE_BYTES, *sizes[1:]] if quantizes else sizes

    choices = [pieces_of(units) for units in range(1, _MOST_UNITS_IN_FLIGHT + 1)]
    blocks = min(shape.rows * _grid.first_pieces(widths, choices[0])[-1], sms)
    counted = [(tokens * _grid.first_pieces(widths, sizes)[-1], sizes) for sizes in choices]
    # The smallest pieces that a small block, or else a full one, handles in one turn.
    in_one_turn = (
        choice
        for workers in (_grid.SMALL_WORKERS, _grid.MOST_WORKERS)
        for choice in counted
        if choice[0] <= blocks * workers
    )
    tasks, piece_bytes = next(in_one_turn, counted[-1])
    widest = widths[0]
    suits_bulk = widest >= _BULK_ROW_BYTES and _grid.has_whole_vectors(widest) and not quantizes
    if options.budgeted and suits_bulk and _grid.is_long(tokens, widest, sms):
        piece_bytes[0] = _grid.bulk_piece(widest)
        return Grid(blocks, options.most_buffers or _grid.MOST_WORKERS, bulk=True), piece_bytes
    # One worker announces the routes while others receive them.
    routing_tasks = ceil_div(shape.rows, _abi.GROUP_TOKENS) * ranks + blocks
    workers = _grid.workers_for(max(tasks, routing_tasks), blocks, _grid.MOST_WORKERS)
    return Grid(blocks, workers), piece_bytes


def cut_combine(
    shape: CombineShape, dispatched: DispatchShape, ranks: int, options: Options
) -> CombineCut:
    """Staging ranks have equal workers too: a block stages what its counterparts pull."""
    rows, pieces, name = dispatched.rows, _grid.sum_pieces(shape), _grid.dtype_name(shape.dtype)
    has_few_partials = min(dispatched.top_k, ranks) <= 2
    can_span = has_few_partials and _grid.can_be_pushed(shape) and shape.dtype.itemsize == 2
    span = 1
    if can_span and rows * pieces > options.sms * _grid.SMALL_WORKERS:
        span, name = _WIDE_SPAN, f"spanning_{name}"
    tasks = rows * ceil_div(pieces, span)
    blocks = min(tasks, options.sms)
    workers = _grid.workers_for(tasks, blocks, _MOST_STAGING_WORKERS, gated=True)
    if _grid.can_be_pushed(shape) and span == 1 and tasks > blocks * workers:
        # If two waves are needed anyway, two even ones of small blocks are quicker.
        workers = _grid.workers_for(ceil_div(tasks, 2), blocks, workers, gated=True)
    _grid.check_task_count(tasks, _MOST_WAVES * blocks * workers)
    kernel = f"fence_combine_{_staging_variant(shape, ranks, dispatched.top_k)}{name}"
    in_place = None
    if _grid.can_be_pushed(shape):
        grid = Grid(blocks, _grid.workers_for(tasks, blocks, _MOST_PULLING_WORKERS))
        in_place = Launch(f"fence_combine_in_place_{name}", grid)
    is_long = _grid.is_long(rows, shape.row_bytes, options.sms)
    return CombineCut(
        Launch(kernel, Grid(blocks, workers, gated=True)),
        in_place,
        prefetches=options.budgeted and is_long and not shape.grouped,
        span=span,
    )


def _staging_variant(shape: CombineShape, ranks: int, top_k: int) -> str:
    if shape.low_precision:
        return "fp8_"
    if not _grid.has_whole_vectors(shape.row_bytes):
        return "narrow_"
    if not shape.grouped or shape.weighs_late or shape.dtype.itemsize != 2:
        return ""
    is_large = ranks > _MOST_BLIND_RANKS and ranks * top_k > _MOST_BLIND_PICKS
    return "sparse_" if is_large else "grouped_"
