"""The life of a one-sided workspace: creation, checkpoints, recovery and closing."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from mnnvl_memory import (
    CommBackend,
    HandleType,
    PeerGroup,
    PeerMemory,
    SetupError,
    remap_mnnvl_memory,
    unmap_mnnvl_memory,
)
from mnnvl_memory.endpoints import create_endpoints
from mnnvl_memory.votes import vote
from moe_a2a import Thresholds
from moe_a2a.exchange import Exchange
from moe_a2a.layout import WorkspaceLayout
from moe_a2a.protocols import Options
from moe_a2a.shapes import CombineShape, DispatchShape

from ..sharing import close_unless_busy
from .rounds import Round

logger = logging.getLogger(__name__)

_PROOF_TIMEOUT_SEC = 10


def may_have_cft(group: PeerGroup) -> bool:
    """Whether CFT is worth an inbox. Only a real round decides whether it is used."""
    if group.handle_type is not HandleType.FABRIC:
        return False
    return torch.cuda.get_device_capability(group.device)[0] == 10


class OneSidedWorkspace:
    """Peer memory and the exchange over it. Everything but `close` is collective."""

    def __init__(self, group: PeerGroup, layout: WorkspaceLayout, timeout_sec: float) -> None:
        #: The planned rounds of each kind of instance that uses this workspace.
        self.rounds: dict[Hashable, dict[Any, Round]] = {}
        with ExitStack() as undo:
            self._memory = memory = PeerMemory(group, layout.size)
            undo.callback(memory.close)
            self._bytes = memory.as_torch_strided_tensor(torch.uint8)
            self.exchange = vote(
                group.comm,
                "loading the kernels",
                lambda: Exchange(self._bytes, layout, group.rank, timeout_sec=timeout_sec),
            )
            wants_cft = layout.cft_dispatch_tokens or layout.cft_combine_tokens
            self.has_cft = bool(wants_cft) and self._start_cft(group.comm)
            self._reset(group.comm, range(group.size))
            undo.pop_all()

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        wanted = sorted(ranks)
        excluded = set(range(self._memory.world_size)) - set(self._memory.connected_ranks)
        if returning := sorted(excluded.intersection(wanted)):
            raise ValueError(f"ranks {returning} were left out of a recovery: call recover again")
        self.exchange.set_active_ranks(wanted)

    def suspend(self) -> None:
        if not self._memory.mapped:
            return
        comm = self._memory.group.comm
        vote(comm, "preparing a checkpoint", lambda: self.exchange.require_idle("a checkpoint"))
        # Restoring forgets faults, so one in a round that is still queued must be raised first.
        unmap_mnnvl_memory(self._memory, self.exchange.check)
        self.exchange.disable("the workspace is suspended until checkpoint_restore")

    def resume(self, comm: CommBackend) -> None:
        if remap_mnnvl_memory(self._memory, comm):
            self._reset(comm, self.exchange.active_ranks)

    def recover(self, ranks: Iterable[int], comm: CommBackend) -> None:
        survivors = sorted(set(ranks))
        try:
            self._memory.reconnect(survivors, comm)
        finally:
            if not self._memory.mapped:
                self.exchange.disable("a recovery has failed and must be repeated")
        self._reset(comm, survivors)

    def close(self) -> None:
        self.exchange.disable("the workspace is destroyed")
        close_unless_busy(self._memory, self)

    def _reset(self, comm: CommBackend, active: Iterable[int]) -> None:
        # The vote is also the barrier that keeps peers out until every rank is initialised.
        vote(comm, "initialising the workspace", lambda: self.exchange.reset(active))

    def _start_cft(self, comm: CommBackend) -> bool:
        endpoints = create_endpoints(self._memory)
        if endpoints is None:
            return False
        layout, rank = self.exchange.layout, self.exchange.rank

        def prepare() -> Exchange:
            self.exchange.load_cft_kernels(endpoints.base_id)
            trial = Exchange(self._bytes, layout, rank, timeout_sec=_PROOF_TIMEOUT_SEC)
            trial.load_cft_kernels(endpoints.base_id)
            trial.reset()
            return trial

        try:
            trial = vote(comm, "loading the CFT kernels", prepare)
            vote(comm, "a known-answer CFT round", lambda: _prove_cft(trial))
        except SetupError as refusal:
            logger.warning("CFT is off, because %s", refusal)
            endpoints.close()
            return False
        return True


def _prove_cft(exchange: Exchange) -> None:
    """Send one token to the next rank, and have it come back."""
    ranks, rank, device = exchange.layout.world_size, exchange.rank, exchange.device
    rows = torch.arange(1, 4 * ranks + 1, dtype=torch.float32, device="cpu").view(ranks, 4)
    ids = torch.tensor([[(rank + 1) % ranks]], dtype=torch.int32, device="cpu").to(device)
    row, returned = (
        rows[rank : rank + 1].to(device),
        torch.empty(1, 4, dtype=torch.float32, device=device),
    )
    options = Options(sms=1, thresholds=Thresholds(0, 1, 1))
    shape = DispatchShape(1, 1, 1, ranks, (4, 16), (torch.int32, torch.float32), ids_payload=0)
    dispatch = exchange.plan_dispatch(shape, options)
    exchange.dispatch(dispatch, ids, [ids, row])
    received_ids, received = (payload.cpu() for payload in dispatch.payloads)
    combine = exchange.plan_combine(CombineShape(4, torch.float32), pdl=True)
    exchange.combine(combine, received.to(device), returned)
    is_right = torch.equal(returned.cpu()[0], rows[rank])
    exchange.check()
    if not is_right or received_ids[rank - 1] != rank:
        raise RuntimeError("the rows that arrived are wrong")
