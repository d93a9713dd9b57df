"""Expert-parallel dispatch and combine: what an MoE layer calls."""

from typing import TYPE_CHECKING

from moe_a2a import SfLayout
from moe_a2a.experts import MoEWeightPack, dequantize_experts, quantize_experts
from moe_a2a.removed import missing_name_error

from ._backends.distributed import TorchDistributedAlltoAll, TorchDistributedConfig
from ._backends.one_sided.backend import (
    CakeAlltoAll,
    NVLinkOneSidedAlltoAll,
    get_workspace_size_per_rank,
)
from ._backends.one_sided.config import CakeAlltoAllConfig, NVLinkOneSidedConfig
from ._backends.two_sided import NVLinkTwoSidedAlltoAll, NVLinkTwoSidedConfig
from ._backends.two_tier import TwoTierAlltoAll, TwoTierConfig
from ._contract import MoEEpCommunication
from ._create import create_communication
from ._layer.layer import MoELayer
from ._layer.placement import SlotPlacement, place_experts
from ._params import (
    BootstrapConfig,
    MoEEpCommParams,
    MoEEpDispatchResult,
    MoEEpGroupedResult,
    QuantFormat,
)
from ._registry import (
    available_communication_backends,
    communication_backend_name,
    is_communication_backend,
    register_communication,
)

__all__ = [
    "BootstrapConfig",
    "CakeAlltoAll",
    "CakeAlltoAllConfig",
    "MoEEpCommParams",
    "MoEEpCommunication",
    "MoEEpDispatchResult",
    "MoEEpGroupedResult",
    "MoELayer",
    "MoEWeightPack",
    "NVLinkOneSidedAlltoAll",
    "NVLinkOneSidedConfig",
    "NVLinkTwoSidedAlltoAll",
    "NVLinkTwoSidedConfig",
    "QuantFormat",
    "SfLayout",
    "SlotPlacement",
    "TorchDistributedAlltoAll",
    "TorchDistributedConfig",
    "TwoTierAlltoAll",
    "TwoTierConfig",
    "available_communication_backends",
    "communication_backend_name",
    "create_communication",
    "dequantize_experts",
    "get_workspace_size_per_rank",
    "is_communication_backend",
    "place_experts",
    "quantize_experts",
    "register_communication",
]

if not TYPE_CHECKING:  # With it, type checkers would accept any name.

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
