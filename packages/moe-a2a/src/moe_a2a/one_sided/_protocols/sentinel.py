"""The sentinel protocol, for small steps. Its kernels are `csrc/protocols/sentinel.cu`."""

from __future__ import annotations

from mnnvl_memory.sizes import ceil_div, round_up

from ...tensors import MAX_TOP_K
from .. import _abi
from .._capacity import Capacity
from .._shapes import CombineShape, DispatchShape
from . import _grid
from ._grid import CombineCut, DispatchCut, Grid, Launch
from ._options import Options, Thresholds

RESTING_BYTE: int | None = 0xFF

# The sentinel saves two link crossings a phase, and costs each SM passes over its share of the
# inbox: to poll it, to restore it, and in dispatch to copy it out. Up to these shares the passes
# take no longer than the crossings, and up to twice these where the fence protocol must relay.
# A worker also waits for memory once for each piece of the own tokens, so it should have only one.
_BYTES_PER_SM = {"dispatch": 14 * 1024, "combine": 56 * 1024}
_LINE_VECTORS = _abi.WARP_SIZE - 1
_MOST_PUSHES_IN_FLIGHT = 8


def sentinel_record_stride(vectors: int) -> int:
    """The inbox bytes of a token: its vectors, and one escape vector for every 31."""
    return round_up((vectors + ceil_div(vectors, _LINE_VECTORS)) * _abi.VECTOR_BYTES, 128)


def sentinel_limit(layout: Capacity, thresholds: Thresholds, sms: int, phase: str) -> int:
    """The most tokens per rank for which a phase uses the sentinel protocol."""
    limit = thresholds.sentinel_max_tokens
    if limit is None:
        copies = max(min(layout.top_k or MAX_TOP_K, layout.world_size - 1), 1)
        share = _BYTES_PER_SM[phase] * (2 if _grid.relays(layout.world_size) else 1)
        in_one_turn = _grid.SMALL_WORKERS * _grid.PIECE_BYTES
        row_bytes = max(layout.combine_row_bytes, _grid.PIECE_BYTES)
        limit = max(sms * min(share // copies, in_one_turn) // row_bytes, 1)
    return min(limit, layout.sentinel_tokens)


def inbox_bytes(capacity: Capacity) -> dict[str, int]:
    rows = capacity.world_size * capacity.sentinel_tokens
    vectors = capacity.dispatch_row_bytes // _abi.VECTOR_BYTES + _abi.MAX_PAYLOADS
    return {
        "dispatch": rows * sentinel_record_stride(vectors),
        "combine": rows * capacity.combine_row_bytes,
    }


def takes_dispatch(shape: DispatchShape, capacity: Capacity, limits: Thresholds, sms: int) -> bool:
    return (
        shape.quantization is None
        and shape.rows <= sentinel_limit(capacity, limits, sms, "dispatch")
        and sum(shape.row_bytes) <= capacity.dispatch_row_bytes
    )


def takes_combine(
    shape: CombineShape, rows: int, capacity: Capacity, limits: Thresholds, sms: int
) -> bool:
    return (
        _grid.can_be_pushed(shape)
        and rows <= sentinel_limit(capacity, limits, sms, "combine")
        and rows * shape.row_bytes <= capacity.sentinel_tokens * capacity.combine_row_bytes
    )


def cut_dispatch(shape: DispatchShape, ranks: int, options: Options) -> DispatchCut:
    order = _grid.widest_first(shape.row_bytes)
    firsts = _grid.first_vectors([shape.row_bytes[index] for index in order])
    lines = ceil_div(firsts[-1], _LINE_VECTORS)
    blocks = min(ranks * shape.rows * lines, options.sms)
    workers = _grid.workers_for(max(ranks - 1, 1) * shape.rows * lines, blocks, _grid.MOST_WORKERS)
    return DispatchCut(
        Launch("sentinel_dispatch", Grid(blocks, workers)),
        lines,
        order,
        firsts,
        record_vectors=firsts[-1],
        record_stride=sentinel_record_stride(firsts[-1]),
    )


def cut_combine(
    shape: CombineShape, dispatched: DispatchShape, ranks: int, options: Options
) -> CombineCut:
    rows = dispatched.rows
    sums, workers = rows * _grid.sum_pieces(shape), _grid.SMALL_WORKERS
    blocks = min(ranks * sums, options.sms)
    for pieces in range(1, _MOST_PUSHES_IN_FLIGHT + 1):
        chunk_bytes = _grid.even_piece(shape.row_bytes, pieces * _grid.PIECE_BYTES)
        if sums + (ranks - 1) * rows * ceil_div(shape.row_bytes, chunk_bytes) <= blocks * workers:
            break
    kernel = f"sentinel_combine_{_grid.dtype_name(shape.dtype)}"
    return CombineCut(Launch(kernel, Grid(blocks, workers)), chunk_bytes=chunk_bytes)
