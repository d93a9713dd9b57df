"""The backend whose workspace does not grow with the token count: rows stream through FIFOs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from mnnvl_memory import CommBackend, PeerGroup, PeerMemory
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.votes import require_same_layout
from mnnvl_memory.workspace import Workspace
from moe_a2a import Counters, get_moe_commworkspace_size_per_rank
from moe_a2a.quantization import GlobalScale
from moe_a2a.two_sided import LAYOUT_VERSION, FifoWorkspace

from .._checks import check_counts, check_top_k, dispatch_row_capacity
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication
from .agreement import Agreement
from .backend import Backend
from .owner import WorkspaceOwner
from .rounds import BackendRounds, OpenRound, load_torch_kernels


@dataclass
class NVLinkTwoSidedConfig:
    """Options of `NVLinkTwoSidedAlltoAll`. They mean what they do in `NVLinkOneSidedConfig`.

    There is always room for `params.num_experts` statistics.
    """

    backend_name: str = "nvlink_two_sided"
    comm_backend: CommBackend | None = None
    _: KW_ONLY
    timeout_sec: float | None = None
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    workspace_name: str = ""


class _FifoRounds(BackendRounds):
    def __init__(self, memory: PeerMemory, timeout_sec: float | None) -> None:
        super().__init__()
        rows = memory.as_torch_strided_tensor(torch.uint8)
        self.fifos = FifoWorkspace(rows, memory.rank, timeout_sec=timeout_sec)
        load_torch_kernels(memory.device)

    def reset(self, active_ranks: Sequence[int]) -> None:
        super().reset(active_ranks)
        self.fifos.reset(active_ranks)

    def check(self) -> None:
        self.fifos.check()


@register_communication("nvlink_two_sided")
class NVLinkTwoSidedAlltoAll(Backend[_FifoRounds]):
    """Dispatch and combine through about 16 MiB of peer memory a rank, whatever the params.

    Received rows are packed from row 0, by source rank and token, with the padding last. Weights
    arrive as FP32. Results come from torch's allocator. Instances with equal capacities on the same
    ranks share a workspace, and with it faults, recovery and checkpoints.
    """

    _config_type = NVLinkTwoSidedConfig
    _weights_arrive_as_fp32 = True

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: NVLinkTwoSidedConfig | None = None,
    ) -> None:
        super().__init__(bootstrap, params, config)

    def counters(self) -> Counters:
        """Rounds, tokens, bytes and time waited, read without waiting for the stream."""
        return self._owner.workspace.rounds.fifos.counters()

    @classmethod
    def _resolve(cls, config: Any) -> NVLinkTwoSidedConfig:
        """FlashInfer's config has fewer fields."""
        known = (field.name for field in dataclasses.fields(NVLinkTwoSidedConfig))
        ours = NVLinkTwoSidedConfig(
            **{it: getattr(config, it) for it in known if hasattr(config, it)}
        )
        check_counts(ours, "extra_payload_bytes_per_token", "eplb_stats_num_experts")
        ours.timeout_sec = resolve_timeout(ours.timeout_sec)
        return ours

    @classmethod
    def _measure(cls, params: MoEEpCommParams, device: torch.device, config: Any) -> None:
        check_top_k(params)

    def _join(self, agreement: Agreement) -> WorkspaceOwner[_FifoRounds]:
        comm, config, _ = agreement
        require_same_layout(comm, "moe-a2a", LAYOUT_VERSION)
        params, size = self.params, get_moe_commworkspace_size_per_rank(self.ep_size)
        row_bytes = dispatch_row_capacity(params, config.extra_payload_bytes_per_token)
        self._room = row_bytes, max(params.num_experts, config.eplb_stats_num_experts)

        def create() -> Workspace[_FifoRounds]:
            memory = PeerMemory(PeerGroup(comm, device=self.device), size)
            return Workspace(
                comm,
                memory,
                lambda: _FifoRounds(memory, config.timeout_sec),
                name=config.workspace_name,
            )

        # The FIFOs would fit any params, but engines vary a capacity to get separate workspaces.
        capacities = params.max_tokens_per_rank, row_bytes, params.combine_bytes_per_token
        kind = _FifoRounds, capacities, config.workspace_name, config.timeout_sec
        return WorkspaceOwner.join(comm, self.device, kind, create)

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
        fifos, step = self._owner.workspace.rounds.fifos, round.plan.step
        round.routes, ids, weights, received, stats = fifos.dispatch(
            ids,
            None if weights is None else weights.float(),
            [rows] if scale is None else [rows, scale],
            num_experts=self.params.num_experts,
            max_tokens=step,
            invalid_expert_id=self.params.invalid_expert_id,
            local_stats=stats,
            label=self._owner.label,
        )
        scales = None if scale is None else received[1]
        return MoEEpDispatchResult(received[0], ids, weights, step, scales, stats)

    def _return(
        self, round: OpenRound, step: None, partials: torch.Tensor, output: torch.Tensor, *_: Any
    ) -> None:
        fifos = self._owner.workspace.rounds.fifos
        fifos.combine(round.routes, partials.flatten(0, -2), output=output)

    def _abandon_round(self) -> None:
        """The FIFOs are empty after a dispatch, so another may follow it."""
        self._owner.workspace.rounds.open = None
