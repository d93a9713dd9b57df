"""An epilogue as a launch of its own, for rows that are on this rank already.

It is the reduce-scatter of a group of one, which reads its rows where they are and needs no buffer.
"""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from mnnvl_memory.counters import KernelTally
from mnnvl_memory.faults import FaultMonitor

from .._round.epilogues import Epilogue
from .._round.plan import ChannelLayout, ChannelSpec, plan_reduce_scatter
from .._round.sources import Rows
from .kernel import KernelChannel

_ANY_SIZE = 1 << 62


class _OwnMemory:
    rank, world_size, rank_stride = 0, 1, 0

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._bytes = torch.empty(1, size, dtype=torch.uint8, device=device)
        self.device, self.ptr = device, self._bytes.data_ptr()

    def as_torch_strided_tensor(self, dtype: torch.dtype) -> Tensor:
        return self._bytes.view(dtype)


class KernelEpilogues:
    """Once `monitor` holds a fault, the outputs are NaN."""

    def __init__(self, device: torch.device, sms: int, monitor: FaultMonitor) -> None:
        spec = ChannelSpec(ranks=1, buffer_bytes=0, sms=sms)
        memory = _OwnMemory(ChannelLayout.of(spec).size, device)
        self._channel = KernelChannel(memory, spec, monitor)
        self._spec = spec._replace(buffer_bytes=_ANY_SIZE)
        self._unread = _OwnMemory(ctypes.sizeof(KernelTally), device)  # These are no rounds.
        self._channel.args.workspace.watchdog.tally = self._unread.ptr

    def apply(self, rows: Tensor, epilogue: Epilogue) -> None:
        plan = plan_reduce_scatter(self._spec, len(rows), rows.shape[1], rows.dtype)
        self._channel.run(plan, Rows(rows), epilogue, False, True)

    def reset(self) -> None:
        self._channel.reset([0])
