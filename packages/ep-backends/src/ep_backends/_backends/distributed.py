"""The backend for ranks that share no NVLink domain: collectives of `torch.distributed`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.faults import FaultMonitor, resolve_timeout
from mnnvl_memory.votes import allgather
from mnnvl_memory.wire import Wire
from mnnvl_memory.workspace import Workspace
from moe_a2a import Counters
from moe_a2a.quantization import GlobalScale

from .._checks import check_counts, dispatch_row_capacity, not_offered
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication
from .agreement import Agreement
from .backend import Backend
from .flat import PHASES, FlatExchange, is_capturing
from .owner import WorkspaceOwner
from .rounds import BackendRounds, OpenRound


@dataclass
class TorchDistributedConfig:
    """Options of `TorchDistributedAlltoAll`. `comm_backend` serves only its set-up.

    Instances share nothing, so `workspace_name` changes nothing.
    """

    backend_name: str = "torch_distributed"
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    comm_backend: CommBackend | None = None
    _: KW_ONLY
    workspace_name: str = ""
    timeout_sec: float | None = None


class _GroupRounds(BackendRounds):
    #: Over the active ranks.
    wire: Wire

    def __init__(self, device: torch.device, timeout_sec: float | None, rank: int) -> None:
        super().__init__()
        self.device = device
        self.monitor = FaultMonitor(
            device,
            timeout_sec,
            PHASES,
            rank=rank,
            name="torch_distributed all-to-all",
            steps=PHASES,
            protocols=("torch_distributed",),
        )

    def reset(self, active_ranks: Sequence[int]) -> None:
        super().reset(active_ranks)
        self.monitor.reset()

    def check(self) -> None:
        self.monitor.check()


class _GroupOwner(WorkspaceOwner[_GroupRounds]):
    def recover(self, active_ranks: Iterable[int], comm: CommBackend) -> None:
        """If `comm` is a new process group, the rounds move to it."""
        workspace, ranks = self.workspace, sorted(set(active_ranks))
        rounds, group = workspace.rounds, process_group_of(comm)
        if (members := allgather(comm, "recovering", workspace.rank)) != ranks:
            raise ValueError(f"the communicator holds ranks {members}, not {ranks}")
        if group in (None, process_group_of(workspace.comm)):
            group = rounds.wire.group
        rounds.wire = Wire(comm, group, rounds.device, rounds.monitor, ranks)
        super().recover(ranks, comm)


@register_communication("torch_distributed")
class TorchDistributedAlltoAll(Backend[_GroupRounds]):
    """Dispatch and combine over `bootstrap.process_group` (default: the world), NCCL or gloo.

    It gives the bits of the other backends. Each call waits for the host, so it cannot be captured
    in a CUDA graph. After a timeout, `recover` needs a new process group.
    """

    supports_cuda_graph = False
    _config_type = TorchDistributedConfig

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: TorchDistributedConfig | None = None,
    ) -> None:
        super().__init__(bootstrap, params, config)

    def counters(self) -> Counters:
        """Rounds, tokens, bytes and time waited, also during a wait."""
        return Counters.of(self._owner.workspace.rounds.monitor.tally, self.ep_size)

    @classmethod
    def is_platform_supported(cls) -> bool:
        return dist.is_available()

    @classmethod
    def _resolve(cls, config: TorchDistributedConfig) -> TorchDistributedConfig:
        checked = replace(config, timeout_sec=resolve_timeout(config.timeout_sec))
        check_counts(checked, "extra_payload_bytes_per_token", "eplb_stats_num_experts")
        return checked

    def _join(self, agreement: Agreement) -> _GroupOwner:
        comm, config, _ = agreement
        row_bytes = dispatch_row_capacity(self.params, config.extra_payload_bytes_per_token)
        self._room = row_bytes, config.eplb_stats_num_experts

        def load() -> _GroupRounds:
            return _GroupRounds(self.device, config.timeout_sec, self.ep_rank)

        owner = _GroupOwner.alone(comm, lambda: Workspace(comm, None, load))
        rounds = owner.workspace.rounds
        rounds.wire = Wire(comm, self.bootstrap.process_group, self.device, rounds.monitor)
        self._flat = FlatExchange(self.params, self.placement, owner)
        return owner

    def _send(
        self,
        round: OpenRound,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> MoEEpDispatchResult:
        return self._flat.send(self._wire(), round, rows, ids, weights, scale, stats)

    def _return(
        self, round: OpenRound, step: None, partials: torch.Tensor, output: torch.Tensor, *_: Any
    ) -> None:
        self._flat.sum(self._wire(), round, partials, output)

    def _wire(self) -> Wire:
        if is_capturing(self.device):
            raise not_offered(self.backend_name, "capture in a CUDA graph")
        return self._owner.workspace.rounds.wire
