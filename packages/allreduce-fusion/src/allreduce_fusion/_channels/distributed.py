"""Ranks without shared memory gather, then sum in rank order, as no all-reduce would promise."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.faults import FaultMonitor

from .._round.abi import Plan
from .._round.epilogues import Epilogue
from .._round.plan import ChannelSpec
from .._round.sources import Source
from .base import FIRST_ROUND, HANDSHAKE, Channel, finish_in_torch


class DistributedChannel(Channel):
    def __init__(self, spec: ChannelSpec, monitor: FaultMonitor, group: dist.ProcessGroup) -> None:
        super().__init__(spec, monitor)
        self._group = group
        self._round = FIRST_ROUND

    @torch.inference_mode()  # As a kernel does, it writes to any tensor.
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        rows = source.compute()
        with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
            parts = [
                torch.empty(rows.shape, dtype=rows.dtype, device=rows.device)
                for _ in self.active_ranks
            ]
        with self.monitor.all_or_failed(HANDSHAKE, self._round):
            if rows.numel():
                dist.all_gather(parts, rows, group=self._group)
            self._round += 1
            finish_in_torch(plan, self._group.rank(), parts, epilogue)

    def reset(self, active_ranks: Sequence[int]) -> None:
        self._round = FIRST_ROUND
        self.monitor.reset()

    def follow(self, comm: CommBackend) -> None:
        self._group = process_group_of(comm) or self._group
