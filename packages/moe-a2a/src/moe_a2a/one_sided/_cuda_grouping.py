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


class CudaGrouping:
    """A launch for groups that are shaped `like` these.

    Their sources are views of the receive region, so they are contiguous and aligned.
    """

    def __init__(self, kernels: LoadedKernels, sms: int, pdl: bool, like: Groups) -> None:
        layout, ids, matrix = like.layout, like.ids, like.matrix
        row_bytes = like.rows.shape[1] * like.rows.itemsize
        self._args = args = _abi.GroupArgs(
            rows=len(ids),
            top_k=ids.shape[1],
            first_expert=layout.experts.start,
            experts=len(layout.experts),
            alignment=layout.alignment,
            row_bytes=row_bytes,
            unit=widest_unit(row_bytes),
            capacity=like.capacity,
            rows_per_expert=layout.rows_per_expert or 0,
        )
        if like.weights is not None:
            args.weight_type = _WEIGHT_TYPES.index(like.weights.dtype)
        pieces = ceil_div(row_bytes // args.unit, _UNITS_PER_PIECE)
        if matrix is not None:
            args.scales, args.scale_bytes = matrix.mirror(), matrix.size
            args.scale_rows = _abi.divisor(matrix.rows)
            scale_unit = min(widest_unit(matrix.row_bytes), 4)
            pieces += ceil_div(matrix.row_bytes // scale_unit, _UNITS_PER_PIECE)
        args.pieces = _abi.divisor(pieces)
        blocks = min(len(ids), sms)
        tasks = ceil_div(len(ids), blocks) * pieces
        threads = min(round_up(tasks, 8), 32) * _abi.WARP_SIZE
        self._launch = kernels.bind("group_rows", args, blocks, threads, 3 * 4 * args.experts, pdl)

    def __call__(self, groups: Groups) -> None:
        args, (rows, scales, offsets, counts, picks) = self._args, groups.result
        args.ids, args.source = groups.ids.data_ptr(), groups.rows.data_ptr()
        args.output, args.picks = rows.data_ptr(), picks.data_ptr()
        args.offsets, args.counts = offsets.data_ptr(), counts.data_ptr()
        if groups.weights is not None:
            args.weights = groups.weights.data_ptr()
        if groups.scales is not None and scales is not None:
            args.source_scales, args.output_scales = groups.scales.data_ptr(), scales.data_ptr()
        self._launch()
