"""The one-sided backends: rows go straight into the peers' memory, in two launches per round."""

from __future__ import annotations

import dataclasses

from mnnvl_memory import CommBackend
from mnnvl_memory.deprecation import Deprecation
from mnnvl_memory.votes import vote
from moe_a2a.one_sided import Geometry, Options, sentinel_limit

from ..._params import BootstrapConfig, MoEEpCommParams
from ..._registry import register_communication
from .base import OneSidedBase
from .config import (
    CakeAlltoAllConfig,
    NVLinkOneSidedConfig,
    OneSidedConfig,
    layout_for,
    thresholds_for,
    with_environment,
)
from .tuning import geometry_key, load_thresholds

_LAMPORT_ENABLED, _LAMPORT_MAX_TOKENS = (
    Deprecation(
        f"NVLinkOneSidedAlltoAll.lamport_{it}",
        since="ep-backends 0.2.0",
        replacement=f"sentinel_{it}",
    )
    for it in ("enabled", "max_tokens")
)


@register_communication("nvlink_one_sided")
class NVLinkOneSidedAlltoAll(OneSidedBase):
    """The default backend. It picks the fence, sentinel or CFT protocol for each step."""

    _config_type = NVLinkOneSidedConfig

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: NVLinkOneSidedConfig | None = None,
    ) -> None:
        super().__init__(bootstrap, params, config)

    @property
    def cft_enabled(self) -> bool:
        """Whether CFT passed its known-answer round, and so may be chosen."""
        return self._owner.workspace.rounds.has_cft

    @property
    def sentinel_max_tokens(self) -> int:
        """Up to how many tokens per rank a phase may use the sentinel protocol; 0 on the CPU."""
        if self.device.type != "cuda":
            return 0
        return sentinel_limit(
            self._exchange.layout, self._options.thresholds, self._options.sms, "combine"
        )

    @property
    def sentinel_enabled(self) -> bool:
        """Whether any step can use the sentinel protocol."""
        return self.sentinel_max_tokens > 0

    @property
    def lamport_enabled(self) -> bool:
        """Deprecated: `sentinel_enabled`."""
        _LAMPORT_ENABLED.warn()
        return self.sentinel_enabled

    @property
    def lamport_max_tokens(self) -> int:
        """Deprecated: `sentinel_max_tokens`."""
        _LAMPORT_MAX_TOKENS.warn()
        return self.sentinel_max_tokens

    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        params, tuned = self.params, self._owner.workspace.rounds.tuned
        key = tuple(geometry_key(params).values())
        if key not in tuned:
            tuned[key] = load_thresholds(comm, self.device, params)
        thresholds = thresholds_for(config, params.max_tokens_per_rank, tuned[key])
        if not self.cft_enabled:
            thresholds = dataclasses.replace(
                thresholds, cft_max_tokens_for_dispatch=0, cft_max_tokens_for_combine=0
            )
        return fence_only._replace(thresholds=thresholds)


@register_communication("cake")
class CakeAlltoAll(OneSidedBase):
    """The fence protocol, compiled at creation for the exact shape of `params`.

    Other shapes, and installs that forbid compiling, use the general kernels.
    """

    _config_type = CakeAlltoAllConfig

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: CakeAlltoAllConfig | None = None,
    ) -> None:
        super().__init__(bootstrap, params, config)

    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        params = self.params
        geometry = Geometry(
            self.ep_size, params.top_k, params._value_bytes, params.combine_bytes_per_token
        )
        # Both builds speak one protocol, so ranks need not agree on whether they could compile.
        loaded = vote(comm, "compiling", lambda: self._exchange.load_exact_kernels(geometry))
        return fence_only._replace(geometry=geometry if loaded else None)


def get_workspace_size_per_rank(
    world_size: int,
    params: MoEEpCommParams,
    config: NVLinkOneSidedConfig | CakeAlltoAllConfig | None = None,
    *,
    with_cft: bool = False,
) -> int:
    """The bytes that a one-sided backend asks for on each rank, before rounding to a granule.

    Set `with_cft` for SM100 GPUs on a fabric, where CFT's inboxes are allocated too.
    """
    config = with_environment(config or NVLinkOneSidedConfig())
    return layout_for(world_size, params, config, with_cft=with_cft).size
