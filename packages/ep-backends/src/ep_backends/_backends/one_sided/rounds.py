"""The workspace of the one-sided backends: an exchange over peer memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from mnnvl_memory import CommBackend, PeerGroup, PeerMemory, all_ranks_agree
from mnnvl_memory.faults import resolve_timeout
from mnnvl_memory.workspace import Workspace
from moe_a2a import Thresholds
from moe_a2a.one_sided import Exchange, may_have_cft, start_cft

from ..._params import MoEEpCommParams
from ..rounds import BackendRounds, load_torch_kernels
from .config import OneSidedConfig, layout_for


class OneSidedRounds(BackendRounds):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self.exchange = exchange
        self.has_cft = False
        #: The tuning tables that instances have read, by geometry.
        self.tuned: dict[Hashable, Thresholds] = {}
        load_torch_kernels(exchange.device)

    def reset(self, active_ranks: Sequence[int]) -> None:
        super().reset(active_ranks)
        self.exchange.reset(active_ranks)

    def check(self) -> None:
        self.exchange.check()


def workspace_kind(world_size: int, params: MoEEpCommParams, config: OneSidedConfig) -> Hashable:
    """Equal for instances that may share a workspace."""
    # An instance that takes no mask would not wait for peers in another's masked round.
    return (
        layout_for(world_size, params, config, with_cft=True),
        config.workspace_name,
        resolve_timeout(config.timeout_sec),
        config.enable_rank_mask,
    )


def create_workspace(
    comm: CommBackend, device: torch.device, params: MoEEpCommParams, config: OneSidedConfig
) -> Workspace[OneSidedRounds]:
    group = PeerGroup(comm, device=device)
    with_cft = all_ranks_agree(comm, may_have_cft(group))
    layout = layout_for(group.size, params, config, with_cft=with_cft)
    memory = PeerMemory(group, layout.size)

    def load() -> OneSidedRounds:
        rows = memory.as_torch_strided_tensor(torch.uint8)
        return OneSidedRounds(Exchange(rows, layout, group.rank, timeout_sec=config.timeout_sec))

    workspace = Workspace(comm, memory, load, name=config.workspace_name)
    if layout.cft_dispatch_tokens or layout.cft_combine_tokens:
        try:
            workspace.rounds.has_cft = start_cft(workspace.rounds.exchange, memory)
            workspace.reset()
        except BaseException:
            workspace.close()
            raise
    return workspace
