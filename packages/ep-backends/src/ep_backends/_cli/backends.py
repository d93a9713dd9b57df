"""Creates backends for the commands, and says which path they took."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import torch

from mnnvl_memory.commands import Hardware, own_domain
from mnnvl_memory.domains import find_domains
from mnnvl_memory.local import RankContext
from mnnvl_memory.votes import vote
from moe_a2a import ExpertPlacement

from .. import (
    BootstrapConfig,
    CakeAlltoAllConfig,
    MoEEpCommParams,
    MoEEpCommunication,
    MoELayer,
    NVLinkOneSidedConfig,
    NVLinkTwoSidedConfig,
    QuantFormat,
    TorchDistributedConfig,
    TwoTierConfig,
    create_communication,
)
from .experts import SeededExperts


class BackendName(enum.StrEnum):
    AUTO = "auto"
    ONE_SIDED = "nvlink_one_sided"
    CAKE = "cake"
    TWO_SIDED = "nvlink_two_sided"
    TWO_TIER = "two_tier"
    TORCH_DISTRIBUTED = "torch_distributed"


_CONFIGS: dict[BackendName, Any] = {
    BackendName.ONE_SIDED: NVLinkOneSidedConfig,
    BackendName.CAKE: CakeAlltoAllConfig,
    BackendName.TWO_SIDED: NVLinkTwoSidedConfig,
    BackendName.TWO_TIER: TwoTierConfig,
    BackendName.TORCH_DISTRIBUTED: TorchDistributedConfig,
}


def bootstrap_of(context: RankContext) -> BootstrapConfig:
    return BootstrapConfig(
        context.world_size, context.rank, process_group=context.process_group, device=context.device
    )


def chosen_by_auto(context: RankContext) -> BackendName:
    """Collective."""
    if own_domain(context) is context:
        return BackendName.ONE_SIDED
    is_tiered = find_domains(context.comm, context.device).is_tiered
    return BackendName.TWO_TIER if is_tiered else BackendName.TORCH_DISTRIBUTED


def config_of(context: RankContext, backend: BackendName, **options: Any) -> Any:
    """Options that the backend's config lacks are left out."""
    known = {field.name for field in dataclasses.fields(_CONFIGS[backend])}
    options = {name: value for name, value in options.items() if name in known}
    return _CONFIGS[backend](comm_backend=context.comm, **options)


def create_backend(
    context: RankContext, backend: BackendName, params: MoEEpCommParams, **options: Any
) -> MoEEpCommunication:
    config = config_of(context, backend, **options)
    return create_communication(bootstrap_of(context), params, config)


def experts_for(params: MoEEpCommParams, expert_size: int, device: torch.device) -> SeededExperts:
    block_fp8 = params.dispatch_format == QuantFormat.DeepSeekFp8
    return SeededExperts(params.hidden_size, expert_size, params.token_dtype, device, block_fp8)


def create_layer(
    context: RankContext, params: MoEEpCommParams, expert_size: int, backend: Any, **options: Any
) -> MoELayer:
    """A layer of `SeededExperts`, in block FP8 if its rows are. Collective."""
    experts = experts_for(params, expert_size, context.device)
    own = ExpertPlacement(params.num_experts, context.world_size).experts_of(context.rank)
    weights = vote(context.comm, "making the weights", lambda: experts.pack(own))
    return MoELayer(bootstrap_of(context), params, weights, backend, **options)


def protocols_of(backend: object) -> str:
    """The protocols of the latest round, such as "cft + fence"; empty if there is no choice."""
    return " + ".join(dict.fromkeys(getattr(backend, "last_protocols", None) or ()))


def path_taken(context: RankContext, backend: Any) -> str:
    protocols = protocols_of(backend)
    how = f", {protocols} protocol" if protocols else ""
    return f"{Hardware.of(context)}; backend {backend.backend_name}{how}"


def span_of(experts: range) -> str:
    return f"{experts[0]}-{experts[-1]}" if experts else "none"
