"""Arithmetic on sizes."""

from __future__ import annotations

__all__ = ["ceil_div", "round_up"]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
