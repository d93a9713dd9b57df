"""The two-sided all-to-all: rows stream through FIFOs, so the workspace has a fixed size.

The functions are also at the package's top level. `FifoWorkspace` is for building backends.
"""

from ._cuda import kernel_libraries
from ._layout import LAYOUT_VERSION
from ._ops import (
    get_moe_commworkspace_size_per_rank,
    get_moe_prepare_workspace_size_per_rank,
    moe_comm,
    moe_initialize_workspace,
    moe_prepare,
)
from ._plan import Routing
from ._workspace import Dispatched, FifoWorkspace

__all__ = [
    "LAYOUT_VERSION",
    "Dispatched",
    "FifoWorkspace",
    "Routing",
    "get_moe_commworkspace_size_per_rank",
    "get_moe_prepare_workspace_size_per_rank",
    "kernel_libraries",
    "moe_comm",
    "moe_initialize_workspace",
    "moe_prepare",
]
