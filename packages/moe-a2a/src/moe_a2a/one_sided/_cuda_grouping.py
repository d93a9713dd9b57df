"""`Groups.fill` as one kernel."""

from __future__ import annotations

import torch

from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.sizes import ceil_div, round_up

from ..grouping import Groups
from . import _abi
from ._protocols._grid import widest_unit

_UNITS_PER_PIECE = 4 * _abi.WARP_SIZE
_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def fill(kernels: LoadedKernels, sms: int, pdl: bool, groups: Groups) -> None:
    """The inputs are views of the receive region, so they are contiguous and aligned."""
    layout, result, ids, matrix = groups.layout, groups.result, groups.ids, groups.matrix
    row_bytes = groups.rows.shape[1] * groups.rows.itemsize
    args = _abi.GroupArgs(
        ids=ids.data_ptr(),
        source=groups.rows.data_ptr(),
        output=result.rows.data_ptr(),
        picks=result.picks.data_ptr(),
        offsets=result.offsets.data_ptr(),
        counts=result.counts.data_ptr(),
        rows=len(ids),
        top_k=ids.shape[1],
        first_expert=layout.experts.start,
        experts=len(layout.experts),
        alignment=layout.alignment,
        row_bytes=row_bytes,
        unit=widest_unit(row_bytes),
        capacity=groups.capacity,
        rows_per_expert=layout.rows_per_expert or 0,
    )
    if groups.weights is not None:
        args.weights = groups.weights.data_ptr()
        args.weight_type = _WEIGHT_TYPES.index(groups.weights.dtype)
    pieces = ceil_div(row_bytes // args.unit, _UNITS_PER_PIECE)
    if matrix is not None and groups.scales is not None and result.scales is not None:
        args.source_scales, args.output_scales = groups.scales.data_ptr(), result.scales.data_ptr()
        args.scales, args.scale_bytes = matrix.mirror(), matrix.size
        args.scale_rows = _abi.divisor(matrix.rows)
        scale_unit = min(widest_unit(matrix.row_bytes), 4)
        pieces += ceil_div(matrix.row_bytes // scale_unit, _UNITS_PER_PIECE)
    args.pieces = _abi.divisor(pieces)
    blocks = min(len(ids), sms)
    tasks = ceil_div(len(ids), blocks) * pieces
    threads = min(round_up(tasks, 8), 32) * _abi.WARP_SIZE
    kernels.launch("group_rows", args, blocks, threads, 3 * 4 * args.experts, pdl)
