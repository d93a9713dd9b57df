"""Sizes and byte views."""

from __future__ import annotations

import torch


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def widest_unit(row_bytes: int) -> int:
    """The widest access, of 16, 4 and 1 bytes, that rows of this width allow."""
    return next(unit for unit in (16, 4, 1) if row_bytes % unit == 0)


def as_bytes(rows: torch.Tensor) -> torch.Tensor:
    """A matrix as uint8 `[rows, bytes]`: a view if it is contiguous."""
    flat = rows.detach().contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize)
