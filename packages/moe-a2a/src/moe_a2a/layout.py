"""Names of 0.1.0. New code imports `moe_a2a.one_sided`."""

from .one_sided._layout import ALIGNMENT, LAYOUT_VERSION, Region, WorkspaceLayout
from .one_sided._protocols.cft import CFT_RECORD_BYTES
from .one_sided._protocols.sentinel import sentinel_record_stride

__all__ = [
    "ALIGNMENT",
    "CFT_RECORD_BYTES",
    "LAYOUT_VERSION",
    "Region",
    "WorkspaceLayout",
    "sentinel_record_stride",
]
