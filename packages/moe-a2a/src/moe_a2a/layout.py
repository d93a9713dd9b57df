"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._layout import (
    ALIGNMENT,
    CFT_RECORD_BYTES,
    LAYOUT_VERSION,
    Region,
    WorkspaceLayout,
    sentinel_record_stride,
)

__all__ = [
    "ALIGNMENT",
    "CFT_RECORD_BYTES",
    "LAYOUT_VERSION",
    "Region",
    "WorkspaceLayout",
    "sentinel_record_stride",
]
