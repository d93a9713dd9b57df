"""Expert-parallel dispatch and combine: what an MoE layer calls."""

from .base import MoEEpCommunication
from .params import (
    BootstrapConfig,
    MoEEpCommParams,
    MoEEpDispatchResult,
    MoEEpGroupedResult,
    QuantFormat,
)
from .registry import (
    available_communication_backends,
    communication_backend_name,
    create_communication,
    is_communication_backend,
    register_communication,
)
from .torch_distributed import TorchDistributedAlltoAll, TorchDistributedConfig
from .two_sided import NVLinkTwoSidedAlltoAll, NVLinkTwoSidedConfig

__all__ = [
    "BootstrapConfig",
    "MoEEpCommParams",
    "MoEEpCommunication",
    "MoEEpDispatchResult",
    "MoEEpGroupedResult",
    "NVLinkTwoSidedAlltoAll",
    "NVLinkTwoSidedConfig",
    "QuantFormat",
    "TorchDistributedAlltoAll",
    "TorchDistributedConfig",
    "available_communication_backends",
    "communication_backend_name",
    "create_communication",
    "is_communication_backend",
    "register_communication",
]
