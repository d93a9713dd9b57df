"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._protocols import (
    Options,
    Protocol,
    Thresholds,
    combine_protocol,
    dispatch_protocol,
    record_vectors,
    sentinel_limit,
)

__all__ = [
    "Options",
    "Protocol",
    "Thresholds",
    "combine_protocol",
    "dispatch_protocol",
    "record_vectors",
    "sentinel_limit",
]
