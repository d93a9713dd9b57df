"""Arithmetic on sizes in bytes."""

from __future__ import annotations


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def widest_unit(row_bytes: int) -> int:
    """The widest access, of 16, 4 and 1 bytes, that rows of this width allow."""
    return next(unit for unit in (16, 4, 1) if row_bytes % unit == 0)
