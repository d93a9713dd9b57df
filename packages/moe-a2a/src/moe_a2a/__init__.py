"""MoE all-to-all kernels as functions over a workspace."""

from typing import TYPE_CHECKING

from ._counters import Counters
from ._placement import ExpertPlacement
from .one_sided._ops import (
    moe_a2a_active_rank_mask,
    moe_a2a_check,
    moe_a2a_combine,
    moe_a2a_dispatch,
    moe_a2a_get_workspace_size_per_rank,
    moe_a2a_initialize,
    moe_a2a_sanitize_expert_ids,
    moe_a2a_wrap_payload_tensor_in_workspace,
)
from .one_sided._protocols._options import Thresholds
from .quantization import SfLayout
from .removed import missing_name_error
from .two_sided import (
    get_moe_commworkspace_size_per_rank,
    get_moe_prepare_workspace_size_per_rank,
    moe_comm,
    moe_initialize_workspace,
    moe_prepare,
)

__all__ = [
    "Counters",
    "ExpertPlacement",
    "SfLayout",
    "Thresholds",
    "get_moe_commworkspace_size_per_rank",
    "get_moe_prepare_workspace_size_per_rank",
    "moe_a2a_active_rank_mask",
    "moe_a2a_check",
    "moe_a2a_combine",
    "moe_a2a_dispatch",
    "moe_a2a_get_workspace_size_per_rank",
    "moe_a2a_initialize",
    "moe_a2a_sanitize_expert_ids",
    "moe_a2a_wrap_payload_tensor_in_workspace",
    "moe_comm",
    "moe_initialize_workspace",
    "moe_prepare",
]

if not TYPE_CHECKING:  # With it, type checkers would accept any name.

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
