"""The backend whose workspace does not grow with the token count: rows stream through FIFOs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import (
    CommBackend,
    PeerGroup,
    PeerMemory,
    PeerMismatchError,
    PeerTimeoutError,
    all_ranks_agree,
    nvtx,
    remap_mnnvl_memory,
    unmap_mnnvl_memory,
)
from mnnvl_memory.faults import DEFAULT_TIMEOUT_SEC, check_timeout
from mnnvl_memory.votes import require_same_layout, vote
from moe_a2a import get_moe_commworkspace_size_per_rank
from moe_a2a.shapes import SUMMABLE_DTYPES
from moe_a2a.tensors import int32_ids
from moe_a2a.two_sided import LAYOUT_VERSION, FifoWorkspace, Routing

from .. import _operators
from .._checks import (
    check_combine,
    check_dispatch,
    check_room,
    check_top_k,
    dispatch_row_capacity,
    meet,
)
from .._contract import MoEEpCommunication
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication
from .sharing import Shared, close_unless_busy, join


@dataclass
class NVLinkTwoSidedConfig:
    """Options of `NVLinkTwoSidedAlltoAll`. `timeout_sec` bounds every wait for a peer."""

    backend_name: str = "nvlink_two_sided"
    comm_backend: CommBackend | None = None
    _: KW_ONLY
    timeout_sec: float = DEFAULT_TIMEOUT_SEC


class _Round(NamedTuple):
    owner: object
    routing: Routing
    tokens: int
    tokens_per_rank: int


class _Workspace:
    """The FIFOs, the memory behind them and the one open round. Creating it is collective."""

    def __init__(self, comm: CommBackend, device: torch.device, timeout_sec: float) -> None:
        size = get_moe_commworkspace_size_per_rank(comm.Get_size())
        self.round: _Round | None = None
        self.memory = PeerMemory(PeerGroup(comm, device=device), size)
        try:
            self.fifos = vote(comm, "initialising the FIFOs", lambda: self._start(timeout_sec))
        except BaseException:
            self.close()
            raise

    def is_intact(self) -> bool:
        """Whether it is mapped for all ranks and has not failed."""
        try:
            self.fifos.check()
        except (PeerMismatchError, PeerTimeoutError):
            return False
        return self.memory.mapped and len(self.memory.connected_ranks) == self.memory.world_size

    def restart(self, comm: CommBackend) -> None:
        """Ready fresh memory for the ranks that it connects. Collective over them."""
        self.round = None
        vote(comm, "resetting the FIFOs", lambda: self.fifos.reset(self.memory.connected_ranks))

    def close(self) -> None:
        self.round = None
        close_unless_busy(self.memory, self)

    def _start(self, timeout_sec: float) -> FifoWorkspace:
        rows = self.memory.as_torch_strided_tensor(torch.uint8)
        return FifoWorkspace(rows, self.memory.rank, timeout_sec=timeout_sec)


@register_communication("nvlink_two_sided")
class NVLinkTwoSidedAlltoAll(MoEEpCommunication):
    """Dispatch and combine through about 16 MiB of peer memory a rank, whatever the params.

    Received rows are packed from row 0, by source rank and token, with the padding last. Weights
    arrive as FP32. Results come from torch's allocator. Instances with equal capacities on the same
    ranks share a workspace, and with it faults, recovery and checkpoints.
    """

    combine_reads_only_local_expert_rows = True

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: NVLinkTwoSidedConfig | None = None,
    ) -> None:
        config = config or NVLinkTwoSidedConfig()
        comm = meet(bootstrap, params, config)
        require_same_layout(comm, "moe-a2a", LAYOUT_VERSION)
        super().__init__(bootstrap, params, config)
        timeout_sec = getattr(config, "timeout_sec", DEFAULT_TIMEOUT_SEC)  # FlashInfer's has none.
        vote(comm, "creating the two-sided backend", lambda: self._check_setup(timeout_sec))
        vote(comm, "loading torch's kernels", self._load_conversions)
        self._shared: Shared[_Workspace] | None = self._join(comm, timeout_sec)

    @nvtx.annotate
    def dispatch(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        hidden_states_scale: torch.Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: torch.Tensor | None = None,
    ) -> MoEEpDispatchResult:
        if is_dynamo_compiling():
            weights = None if topk_weights is None else topk_weights.float()
            inputs = (hidden_states, topk_ids, weights, hidden_states_scale)
            return _operators.trace_dispatch(
                self, *inputs, runtime_max_tokens_per_rank, eplb_local_stats
            )
        workspace = self._ready()
        if workspace.round is not None:
            raise RuntimeError(
                "dispatch was called while a round is open, here or in an instance that shares the "
                "workspace: call combine first"
            )
        given = (hidden_states, topk_ids, topk_weights, hidden_states_scale)
        rows = check_dispatch(self.params, self.device, *given, runtime_max_tokens_per_rank)
        ids = int32_ids(topk_ids, self.params.invalid_expert_id)
        payloads = [it for it in (hidden_states, hidden_states_scale) if it is not None]
        sent = (it for it in (*payloads, ids, topk_weights) if it is not None)
        token_bytes, capacity = (
            sum(it.shape[1] * it.itemsize for it in sent),
            dispatch_row_capacity(self.params),
        )
        check_room(token_bytes, capacity, eplb_local_stats, self.params.num_experts, self.device)
        routing, ids, weights, received, stats = workspace.fifos.dispatch(
            ids,
            None if topk_weights is None else topk_weights.float(),
            payloads,
            num_experts=self.params.num_experts,
            max_tokens=rows,
            invalid_expert_id=self.params.invalid_expert_id,
            local_stats=eplb_local_stats,
        )
        self._grouped = None
        workspace.round = _Round(self, routing, len(hidden_states), rows)
        scales = None if hidden_states_scale is None else received[1]
        return MoEEpDispatchResult(received[0], ids, weights, rows, scales, stats)

    @nvtx.annotate
    def combine(
        self, expert_output: torch.Tensor, *, output: torch.Tensor | None = None
    ) -> torch.Tensor:
        if is_dynamo_compiling():
            return _operators.trace_combine(self, expert_output, output)
        workspace = self._ready()
        if (opened := workspace.round) is None or opened.owner is not self:
            raise RuntimeError("combine was called with no round open: call dispatch first")
        shape = (self.ep_size, opened.tokens_per_rank, opened.tokens)
        check_combine(self.params, self.device, expert_output, output, shape)
        rows = expert_output.flatten(0, -2)
        output = workspace.fifos.combine(opened.routing, rows, output=output)
        workspace.round = None
        return output

    def check(self) -> None:
        if self._shared is not None:
            self._shared.workspace.fifos.check()

    def recover(self, active_ranks: Iterable[int], comm_backend: CommBackend) -> None:
        """Carry on after a fault with `active_ranks`, whom `comm_backend` holds. Collective.

        They move to fresh memory at the old addresses, and any open round is dropped. Other ranks
        get nothing, are not awaited and add zero, also in graphs that were captured earlier. A
        rank that was only late rejoins by taking part in a later `recover`.
        """
        workspace = vote(comm_backend, "recovering", self._alive)
        workspace.memory.reconnect(list(active_ranks), comm_backend)
        workspace.restart(comm_backend)

    def checkpoint_prepare(self) -> None:
        """Free the peer memory and keep its addresses. Collective, repeatable, between rounds."""
        workspace = self._alive()

        def require_rest() -> None:
            workspace.fifos.check()
            if workspace.round is not None:
                raise RuntimeError("a round is open: call combine first")

        unmap_mnnvl_memory(workspace.memory, require_rest)

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`. Collective and repeatable. Captured graphs stay valid."""
        workspace = self._alive()
        if remap_mnnvl_memory(workspace.memory, comm_backend):
            workspace.restart(comm_backend)

    def destroy(self) -> None:
        shared, self._shared = self._shared, None
        if shared is not None:
            if (opened := shared.workspace.round) is not None and opened.owner is self:
                shared.workspace.round = None
            shared.leave()

    def _join(self, comm: CommBackend, timeout_sec: float) -> Shared[_Workspace]:
        # The FIFOs would fit any params, but engines vary a capacity to get separate workspaces.
        params = self.params
        row_bytes = (dispatch_row_capacity(params), params.combine_bytes_per_token)
        kind = (_Workspace, self.device, timeout_sec, params.max_tokens_per_rank, row_bytes)
        attempt = 0
        while True:
            shared = join(comm, (kind, attempt), lambda: _Workspace(comm, self.device, timeout_sec))
            if all_ranks_agree(comm, shared.workspace.is_intact()):
                return shared
            shared.leave()
            attempt += 1

    def _alive(self) -> _Workspace:
        if self._shared is None:
            raise RuntimeError("this backend was destroyed")
        return self._shared.workspace

    def _ready(self) -> _Workspace:
        workspace = self._alive()
        workspace.fifos.check()
        if not workspace.memory.mapped:
            raise RuntimeError("the workspace is suspended: call checkpoint_restore first")
        return workspace

    def _check_setup(self, timeout_sec: float) -> None:
        check_timeout(timeout_sec)
        get_moe_commworkspace_size_per_rank(self.ep_size)
        check_top_k(self.params)

    def _load_conversions(self) -> None:
        """A kernel's first launch can block behind one that waits, so it must not be in a round."""
        int32_ids(
            torch.empty(2, 2, dtype=torch.int64, device=self.device), self.params.invalid_expert_id
        )
        for dtype in SUMMABLE_DTYPES:
            torch.empty(2, 2, dtype=dtype, device=self.device).float()
