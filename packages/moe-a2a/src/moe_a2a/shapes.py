"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._shapes import (
    ALL_RANKS,
    CombineShape,
    DispatchShape,
    LowPrecision,
    check_low_precision,
    signature,
)
from .tensors import MAX_TOP_K, SUMMABLE_DTYPES

__all__ = [
    "ALL_RANKS",
    "MAX_TOP_K",
    "SUMMABLE_DTYPES",
    "CombineShape",
    "DispatchShape",
    "LowPrecision",
    "check_low_precision",
    "signature",
]
