"""The settings of the one-sided backends, and the workspace that they lead to."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from mnnvl_memory import CommBackend
from mnnvl_memory.deprecation import Deprecation
from mnnvl_memory.faults import DEFAULT_TIMEOUT_SEC, check_timeout
from moe_a2a import Thresholds
from moe_a2a.layout import WorkspaceLayout
from moe_a2a.shapes import LowPrecision, check_low_precision

from ..._checks import dispatch_row_capacity
from ..._params import MoEEpCommParams

_SYNC_PROTOCOLS = ("auto", "fence", "sentinel")
_DEFAULTS = Thresholds()
# Automatic and tuned choices stay within this, so the workspace's size does not depend on them.
_AUTOMATIC_SENTINEL_TOKENS = 128
_LAMPORT = Deprecation(
    "NVLinkOneSidedConfig.lamport", since="ep-backends 0.1.0", replacement="sync_protocol"
)
_LAMPORT_MAX_TOKENS = Deprecation(
    "NVLinkOneSidedConfig.lamport_max_tokens",
    since="ep-backends 0.1.0",
    replacement="sentinel_max_tokens",
)


def _check_counts(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and (not isinstance(value, int) or value < 0):
            raise ValueError(f"{name} must be an int that is not negative, not {value!r}")


@dataclass
class _CommonConfig:
    backend_name: str
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    enable_rank_mask: bool = False
    use_low_precision_combine: LowPrecision = False
    comm_backend: CommBackend | None = None
    _: KW_ONLY
    num_sms: int | None = None
    workspace_name: str = ""

    def _check_common(self, timeout_sec: float) -> None:
        _check_counts(self, "extra_payload_bytes_per_token", "eplb_stats_num_experts")
        check_low_precision(self.use_low_precision_combine)
        check_timeout(timeout_sec)


@dataclass
class CakeAlltoAllConfig(_CommonConfig):
    """Settings of `CakeAlltoAll`. They mean what they do in `NVLinkOneSidedConfig`."""

    backend_name: str = "cake"
    enable_pdl: bool | None = None
    _: KW_ONLY
    timeout_sec: float = DEFAULT_TIMEOUT_SEC

    def __post_init__(self) -> None:
        self._check_common(self.timeout_sec)


@dataclass
class NVLinkOneSidedConfig(_CommonConfig):
    """Settings of `NVLinkOneSidedAlltoAll`.

    Attributes:
        extra_payload_bytes_per_token: Room for scales that `params.dispatch_format` leaves out.
        eplb_stats_num_experts: The most statistics that a dispatch may gather.
        enable_rank_mask: Allows the `active_rank_mask` argument.
        use_low_precision_combine: Partials travel as e4m3: unscaled if True, which saturates at
            448, or with a scale for each 256 values if "scaled".
        comm_backend: The communicator for set-up; by default, the bootstrap's process group.
        cft: None uses CFT, where the hardware has it, up to the two limits that follow. True
            uses it for every step that can; False never does.
        timeout_sec: Bounds every wait for a peer.
        enable_pdl: Programmatic dependent launch; on unless False.
        sync_protocol: "auto" picks by size. "fence" and "sentinel" ask for one protocol, and
            turn automatic CFT off.
        sentinel_max_tokens: Up to how many tokens a rank the sentinel protocol is used.
        num_sms: The most SMs that a step may use.
        workspace_name: Instances share a workspace only if their names are equal.
    """

    backend_name: str = "nvlink_one_sided"
    cft: bool | None = None
    cft_max_tokens_for_dispatch: int | None = _DEFAULTS.cft_max_tokens_for_dispatch
    cft_max_tokens_for_combine: int | None = _DEFAULTS.cft_max_tokens_for_combine
    lamport: bool | None = None
    lamport_max_tokens: int | None = None
    timeout_sec: float = DEFAULT_TIMEOUT_SEC
    enable_pdl: bool | None = None
    _: KW_ONLY
    sync_protocol: Literal["auto", "fence", "sentinel"] = "auto"
    sentinel_max_tokens: int | None = None

    def __post_init__(self) -> None:
        self._check_common(self.timeout_sec)
        _check_counts(self, "cft_max_tokens_for_dispatch", "cft_max_tokens_for_combine")
        _check_counts(self, "sentinel_max_tokens", "lamport_max_tokens")
        if self.sync_protocol not in _SYNC_PROTOCOLS:
            raise ValueError(
                f"sync_protocol must be one of {_SYNC_PROTOCOLS}, not {self.sync_protocol!r}"
            )
        if self.lamport is not None:
            _LAMPORT.warn(stacklevel=3)
            if not self.lamport and self.sync_protocol == "auto":
                self.sync_protocol = "fence"
        if self.lamport_max_tokens is not None:
            _LAMPORT_MAX_TOKENS.warn(stacklevel=3)
            if self.sentinel_max_tokens is None:
                self.sentinel_max_tokens = self.lamport_max_tokens


OneSidedConfig = NVLinkOneSidedConfig | CakeAlltoAllConfig


def thresholds_for(config: OneSidedConfig, capacity: int, automatic: Thresholds) -> Thresholds:
    """What `config` asks for, and `automatic` where it leaves the choice open."""
    if isinstance(config, CakeAlltoAllConfig):
        return Thresholds(0, 0, 0)

    def cft_limit(name: str) -> int:
        if config.cft is not None or config.sync_protocol != "auto":
            return capacity if config.cft else 0
        given, default = getattr(config, name), getattr(_DEFAULTS, name)
        return int(min(getattr(automatic, name), default) if given in (None, default) else given)

    sentinel = config.sentinel_max_tokens
    if config.sync_protocol == "fence":
        sentinel = 0
    elif sentinel is None:
        sentinel = capacity if config.sync_protocol == "sentinel" else automatic.sentinel_max_tokens
    return Thresholds(
        sentinel, cft_limit("cft_max_tokens_for_dispatch"), cft_limit("cft_max_tokens_for_combine")
    )


def layout_for(
    world_size: int, params: MoEEpCommParams, config: OneSidedConfig, *, with_cft: bool
) -> WorkspaceLayout:
    capacity = params.max_tokens_per_rank
    most = thresholds_for(config, capacity, Thresholds(_AUTOMATIC_SENTINEL_TOKENS))
    return WorkspaceLayout(
        world_size,
        capacity,
        dispatch_row_capacity(params, config.extra_payload_bytes_per_token),
        params.combine_bytes_per_token,
        stats_count=config.eplb_stats_num_experts,
        sentinel_tokens=min(most.sentinel_max_tokens or 0, capacity),
        cft_dispatch_tokens=min(most.cft_max_tokens_for_dispatch, capacity) * with_cft,
        cft_combine_tokens=min(most.cft_max_tokens_for_combine, capacity) * with_cft,
    )
