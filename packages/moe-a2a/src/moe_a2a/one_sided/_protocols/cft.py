"""The protocol on CFT's counted puts. Its kernels are `csrc/protocols/cft.cu`."""

from __future__ import annotations

from .. import _abi
from .._capacity import Capacity
from .._shapes import CombineShape, DispatchShape
from . import _grid
from ._grid import CombineCut, DispatchCut, Grid, Launch
from ._options import Options, Thresholds

RESTING_BYTE: int | None = None
#: What CFT can carry for a token in payloads that are not whole vectors.
CFT_RECORD_BYTES = _abi.WARP_SIZE * _abi.VECTOR_BYTES


def inbox_bytes(capacity: Capacity) -> dict[str, int]:
    ranks = capacity.world_size
    return {
        "dispatch": ranks * capacity.cft_dispatch_tokens * CFT_RECORD_BYTES,
        "combine": ranks * capacity.cft_combine_tokens * capacity.combine_row_bytes,
    }


def takes_dispatch(shape: DispatchShape, capacity: Capacity, limits: Thresholds, sms: int) -> bool:
    packed = [width for width in shape.row_bytes if not _grid.has_whole_vectors(width)]
    return (
        shape.quantization is None
        and shape.rows <= min(capacity.cft_dispatch_tokens, limits.cft_max_tokens_for_dispatch)
        and _grid.first_vectors(packed)[-1] * _abi.VECTOR_BYTES <= CFT_RECORD_BYTES
    )


def takes_combine(
    shape: CombineShape, rows: int, capacity: Capacity, limits: Thresholds, sms: int
) -> bool:
    return (
        _grid.can_be_pushed(shape)
        and rows <= min(capacity.cft_combine_tokens, limits.cft_max_tokens_for_combine)
        and rows * shape.row_bytes <= capacity.cft_combine_tokens * capacity.combine_row_bytes
    )


def _grid_for(tasks: int, options: Options) -> Grid:
    return Grid(min(tasks, options.sms), _grid.SMALL_WORKERS, bulk=True)


def cut_dispatch(shape: DispatchShape, ranks: int, options: Options) -> DispatchCut:
    order = _grid.widest_first(shape.row_bytes)
    order.sort(key=lambda index: not _grid.has_whole_vectors(shape.row_bytes[index]))
    widths = [shape.row_bytes[index] for index in order]
    whole = list(filter(_grid.has_whole_vectors, widths))
    piece_bytes = [_grid.bulk_piece(width) for width in whole]
    *firsts, pieces = _grid.first_pieces(whole, piece_bytes)
    firsts += _grid.first_vectors(widths[len(whole) :])
    pieces += len(whole) < len(widths)  # The record is a piece too.
    return DispatchCut(
        Launch("cft_dispatch", _grid_for(max(shape.rows * pieces, 2 * ranks), options)),
        pieces,
        order,
        firsts,
        piece_bytes,
        first_packed=len(whole),
        record_vectors=firsts[-1],
        record_stride=firsts[-1] * _abi.VECTOR_BYTES,
    )


def cut_combine(
    shape: CombineShape, dispatched: DispatchShape, ranks: int, options: Options
) -> CombineCut:
    grid = _grid_for(dispatched.rows * _grid.sum_pieces(shape), options)
    launch = Launch(f"cft_combine_{_grid.dtype_name(shape.dtype)}", grid)
    return CombineCut(launch, chunk_bytes=_grid.bulk_piece(shape.row_bytes))
