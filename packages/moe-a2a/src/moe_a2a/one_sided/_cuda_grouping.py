"""`grouping.group_rows` as one kernel."""

from __future__ import annotations

import torch

from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.sizes import ceil_div, round_up

from ..grouping import GroupedRows, grouped_capacity, scale_matrix
from ..quantization import SfLayout
from . import _abi
from ._protocols._grid import widest_unit

_UNITS_PER_PIECE = 4 * _abi.WARP_SIZE
_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def group_rows(
    kernels: LoadedKernels,
    sms: int,
    pdl: bool,
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: range,
    alignment: int,
    sf_layout: int,
) -> GroupedRows:
    """The inputs are views of the receive region, so they are contiguous and aligned."""
    count, row_bytes = len(experts), rows.shape[1] * rows.itemsize
    capacity = grouped_capacity(ids.numel(), count, alignment)
    output = rows.new_empty(capacity, rows.shape[1])
    picks = ids.new_empty(*ids.shape, 2)
    offsets, counts = ids.new_empty(count), ids.new_empty(count)
    args = _abi.GroupArgs(
        ids=ids.data_ptr(),
        weights=weights.data_ptr(),
        source=rows.data_ptr(),
        output=output.data_ptr(),
        picks=picks.data_ptr(),
        offsets=offsets.data_ptr(),
        counts=counts.data_ptr(),
        rows=len(ids),
        top_k=ids.shape[1],
        first_expert=experts.start,
        experts=count,
        alignment=alignment,
        weight_type=_WEIGHT_TYPES.index(weights.dtype),
        row_bytes=row_bytes,
        unit=widest_unit(row_bytes),
    )
    pieces = ceil_div(row_bytes // args.unit, _UNITS_PER_PIECE)
    output_scales = None
    if scales is not None:
        matrix = scale_matrix(scales, capacity, sf_layout)
        # A GEMM reads the other layouts in whole tiles, padding included.
        allocate = rows.new_empty if sf_layout == SfLayout.layout_linear else rows.new_zeros
        buffer = allocate(matrix.size, dtype=torch.uint8)
        output_scales = matrix.view(buffer)
        args.source_scales, args.output_scales = scales.data_ptr(), buffer.data_ptr()
        args.scales = matrix.mirror()
        pieces += ceil_div(
            matrix.row_bytes // min(widest_unit(matrix.row_bytes), 4), _UNITS_PER_PIECE
        )
    args.pieces = _abi.divisor(pieces)
    blocks = min(len(ids), sms)
    tasks = ceil_div(len(ids), blocks) * pieces
    threads = min(round_up(tasks, 8), 32) * _abi.WARP_SIZE
    kernels.launch("group_rows", args, blocks, threads, 3 * 4 * count, pdl)
    return GroupedRows(output, output_scales, offsets, counts, picks)
