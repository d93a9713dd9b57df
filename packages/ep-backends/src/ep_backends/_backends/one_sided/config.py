"""The settings of the one-sided backends, and the workspace that they lead to."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, TypeVar

from mnnvl_memory import CommBackend, settings
from mnnvl_memory.deprecation import Deprecation
from mnnvl_memory.faults import check_timeout
from moe_a2a import Thresholds
from moe_a2a.one_sided import LowPrecision, WorkspaceLayout, check_low_precision

from ..._checks import check_counts, dispatch_row_capacity
from ..._params import MoEEpCommParams

_SYNC_PROTOCOLS = ("auto", "fence", "sentinel")
_BY_SIZE = (None, "auto")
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


def _make_flags(config: object, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None:
            setattr(config, name, settings.flag(name, value))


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

    def _check_common(self, timeout_sec: float | None) -> None:
        check_counts(self, "extra_payload_bytes_per_token", "eplb_stats_num_experts")
        _make_flags(self, "enable_rank_mask", "enable_pdl")
        if self.num_sms is not None:
            self.num_sms = settings.whole_number("num_sms", self.num_sms, 1, 1 << 31)
        if isinstance(choice := self.use_low_precision_combine, str):
            self.use_low_precision_combine = choice.lower()  # type: ignore[assignment]
        check_low_precision(self.use_low_precision_combine)
        check_timeout(timeout_sec)


@dataclass
class CakeAlltoAllConfig(_CommonConfig):
    """Settings of `CakeAlltoAll`. They mean what they do in `NVLinkOneSidedConfig`."""

    backend_name: str = "cake"
    enable_pdl: bool | None = None
    _: KW_ONLY
    timeout_sec: float | None = None

    def __post_init__(self) -> None:
        self._check_common(self.timeout_sec)


@dataclass
class NVLinkOneSidedConfig(_CommonConfig):
    """Settings of `NVLinkOneSidedAlltoAll`.

    Attributes:
        extra_payload_bytes_per_token: Room for scales that `params.dispatch_format` leaves out.
        eplb_stats_num_experts: The most statistics that a dispatch may gather.
        enable_rank_mask: Allows the `active_rank_mask` argument. Each dispatch then waits for its
            peers to begin, which costs one more crossing of the link.
        use_low_precision_combine: Partials travel as e4m3: unscaled if True, which saturates at
            448, or with a scale for each 256 values if "scaled".
        comm_backend: The communicator for set-up; by default, the bootstrap's process group.
        cft: None uses CFT, where the hardware has it, up to the two limits that follow. True
            uses it for every step that can; False never does.
        timeout_sec: Bounds every wait for a peer.
        enable_pdl: Programmatic dependent launch; on unless False.
        sync_protocol: "auto" picks by size. "fence" and "sentinel" ask for one protocol, and
            turn automatic CFT off.
        sentinel_max_tokens: Up to how many tokens per rank the sentinel protocol is used.
        num_sms: The most SMs that a step may use.
        workspace_name: Instances share a workspace only if their names are equal.

    Where they are None, `cft`, `timeout_sec`, `sync_protocol` and `num_sms` follow the
    environment: see docs/settings.md.
    """

    backend_name: str = "nvlink_one_sided"
    cft: bool | None = None
    cft_max_tokens_for_dispatch: int | None = _DEFAULTS.cft_max_tokens_for_dispatch
    cft_max_tokens_for_combine: int | None = _DEFAULTS.cft_max_tokens_for_combine
    lamport: bool | None = None
    lamport_max_tokens: int | None = None
    timeout_sec: float | None = None
    enable_pdl: bool | None = None
    _: KW_ONLY
    sync_protocol: Literal["auto", "fence", "sentinel"] | None = None
    sentinel_max_tokens: int | None = None

    def __post_init__(self) -> None:
        self._check_common(self.timeout_sec)
        _make_flags(self, "cft", "lamport")
        check_counts(self, "cft_max_tokens_for_dispatch", "cft_max_tokens_for_combine")
        check_counts(self, "sentinel_max_tokens", "lamport_max_tokens")
        if (protocol := self.sync_protocol) is not None:
            self.sync_protocol = settings.choice("sync_protocol", protocol, _SYNC_PROTOCOLS)  # type: ignore[assignment]
        if self.lamport is not None:
            _LAMPORT.warn(stacklevel=3)
            if not self.lamport and self.sync_protocol in _BY_SIZE:
                self.sync_protocol = "fence"
        if self.lamport_max_tokens is not None:
            _LAMPORT_MAX_TOKENS.warn(stacklevel=3)
            if self.sentinel_max_tokens is None:
                self.sentinel_max_tokens = self.lamport_max_tokens


OneSidedConfig = NVLinkOneSidedConfig | CakeAlltoAllConfig
Config = TypeVar("Config", bound=OneSidedConfig)


def with_environment(config: Config) -> Config:
    """A checked copy, in which the environment makes the choices that `config` leaves open."""
    chosen: dict[str, Any] = {"num_sms": config.num_sms or settings.NUM_SMS.read()}
    if isinstance(config, NVLinkOneSidedConfig):
        protocol, cft = settings.SYNC_PROTOCOL.read(), settings.CFT.read()
        if config.sync_protocol is None:
            asks_for_sentinel = config.lamport or config.sentinel_max_tokens is not None
            chosen["sync_protocol"] = "auto" if asks_for_sentinel else protocol
        if config.sync_protocol in _BY_SIZE and config.cft is None:
            chosen["cft"] = cft
    return replace(config, **chosen)


def thresholds_for(config: OneSidedConfig, capacity: int, automatic: Thresholds) -> Thresholds:
    """What `config` asks for, and `automatic` where it leaves the choice open."""
    if isinstance(config, CakeAlltoAllConfig):
        return Thresholds(0, 0, 0)

    def cft_limit(name: str) -> int:
        if config.cft is not None or config.sync_protocol not in _BY_SIZE:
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
        top_k=params.top_k,
        stats_count=config.eplb_stats_num_experts,
        sentinel_tokens=min(most.sentinel_max_tokens or 0, capacity),
        cft_dispatch_tokens=min(most.cft_max_tokens_for_dispatch, capacity) * with_cft,
        cft_combine_tokens=min(most.cft_max_tokens_for_combine, capacity) * with_cft,
    )
