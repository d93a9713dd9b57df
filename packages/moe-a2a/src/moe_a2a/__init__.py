"""MoE all-to-all kernels as functions over a workspace."""

from .placement import ExpertPlacement
from .two_sided import (
    get_moe_commworkspace_size_per_rank,
    get_moe_prepare_workspace_size_per_rank,
    moe_comm,
    moe_initialize_workspace,
    moe_prepare,
)

__all__ = [
    "ExpertPlacement",
    "get_moe_commworkspace_size_per_rank",
    "get_moe_prepare_workspace_size_per_rank",
    "moe_comm",
    "moe_initialize_workspace",
    "moe_prepare",
]
