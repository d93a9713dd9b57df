"""Ranks without shared memory gather, then sum in rank order, as no all-reduce would promise."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.votes import allgather, vote
from mnnvl_memory.wire import Wire

from .._round.abi import Plan
from .._round.epilogues import Epilogue
from .._round.plan import ChannelSpec
from .._round.sources import Source
from .base import FIRST_ROUND, HANDSHAKE, Channel, finish_in_torch


class DistributedChannel(Channel):
    """Creation is collective."""

    def __init__(
        self,
        comm: CommBackend,
        group: dist.ProcessGroup,
        device: torch.device,
        spec: ChannelSpec,
        monitor: FaultMonitor,
    ) -> None:
        super().__init__(spec, monitor)
        self._comm, self._rank, self._device = comm, comm.Get_rank(), device
        self._wire = Wire(comm, group, device, monitor)
        # Workspaces may share a group, so a round says whose it is.
        self._label = allgather(comm, "naming the workspace", secrets.randbits(31))[0]
        self._round = FIRST_ROUND

    @property
    def backend(self) -> str:
        return "torch_distributed"

    @property
    def can_be_captured(self) -> bool:
        return False

    @torch.inference_mode()  # As a kernel does, it writes to any tensor.
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the torch_distributed backend waits for the host, so it cannot be captured in a "
                "CUDA graph"
            )
        own, place = self._label << 32 | plan.signature, (HANDSHAKE, self._round)
        with own_arithmetic(self._device):
            rows = source.compute()
            self.monitor.tally.count_step(0, max(plan.tokens, plan.rows), plan.transport)
            with self.monitor.all_or_failed(*place):
                headers = self._wire.agree(*place, {"call": "all-reduce"}, [own] * self.spec.ranks)
                for peer, header in enumerate(headers):
                    if header != own:
                        self.monitor.fail(Fault.MISMATCH, peer, *place)
                parts = self._wire.all_gather(rows).unbind()
                self._round += 1
                finish_in_torch(plan, self._rank, parts, epilogue)

    def reset(self, active_ranks: Sequence[int]) -> None:
        self._round = FIRST_ROUND
        self.monitor.reset()

    def follow(self, comm: CommBackend) -> None:
        """Rounds move to the communicator's process group, if it is a new one."""

        def require_same_place() -> None:
            place, now = (self._rank, self.spec.ranks), (comm.Get_rank(), comm.Get_size())
            if now != place:
                raise ValueError(f"(rank, size) was {place} and is now {now}")

        vote(comm, "changing the communicator", require_same_place)
        group = process_group_of(comm)
        if group in (None, process_group_of(self._comm)):
            group = self._wire.group
        self._wire, self._comm = Wire(comm, group, self._device, self.monitor), comm
