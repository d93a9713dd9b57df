"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._protocols import Protocol, _grid, combine_protocol, dispatch_protocol
from .one_sided._protocols._options import Options, Thresholds
from .one_sided._protocols.sentinel import sentinel_limit

__all__ = [
    "Options",
    "Protocol",
    "Thresholds",
    "combine_protocol",
    "dispatch_protocol",
    "record_vectors",
    "sentinel_limit",
]


def record_vectors(row_bytes: tuple[int, ...] | list[int]) -> int:
    """The vectors of payloads that travel packed, each padded to whole vectors."""
    return _grid.first_vectors(row_bytes)[-1]
