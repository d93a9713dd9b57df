"""How the rows of a round travel: by kernel, through host memory, or by torch.distributed."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from ctypes import addressof
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mnnvl_memory import (
    CommBackend,
    PeerMemory,
    TorchDistBackend,
    remap_mnnvl_memory,
    unmap_mnnvl_memory,
)
from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.sizes import round_up
from mnnvl_memory.votes import vote

from .._round import abi
from .._round.abi import DTYPES, MAX_STASH_BYTES, VECTOR_BYTES, Plan, Transport
from .._round.epilogues import Epilogue, Norm
from .._round.maths import sum_in_order
from .._round.plan import Geometry, Layout
from .._round.sources import Source

FIRST_ROUND = 1
_EMPTY_WORD = -(1 << 31)
_HANDSHAKE = 0


class Channel(abc.ABC):
    """One rank's end. `prepare`, `restore` and `reset` are collective."""

    multicast_ptr = 0

    def __init__(self, comm: CommBackend, geometry: Geometry, monitor: FaultMonitor) -> None:
        self.comm = comm
        self.geometry = geometry
        self.monitor = monitor

    @abc.abstractmethod
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None: ...

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget every round and fault."""

    @abc.abstractmethod
    def prepare(self) -> None: ...

    @abc.abstractmethod
    def restore(self, comm: CommBackend) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class _MemoryChannel(Channel):
    def __init__(self, memory: PeerMemory, geometry: Geometry, monitor: FaultMonitor) -> None:
        super().__init__(memory.group.comm, geometry, monitor)
        self._memory = memory

    def reset(self) -> None:
        vote(self.comm, "finishing queued work", self._finish_work)
        vote(self.comm, "emptying the workspace", self._initialize)

    def prepare(self) -> None:
        unmap_mnnvl_memory(self._memory)

    def restore(self, comm: CommBackend) -> None:
        remap_mnnvl_memory(self._memory, comm)
        self.comm = comm
        self.reset()

    def close(self) -> None:
        self._memory.close()

    def _finish_work(self) -> None:
        if self._memory.device.type == "cuda":
            torch.cuda.synchronize(self._memory.device)

    @abc.abstractmethod
    def _initialize(self) -> None: ...


class KernelChannel(_MemoryChannel):
    """A round is one launch."""

    def __init__(
        self, memory: PeerMemory, geometry: Geometry, monitor: FaultMonitor, module: Any
    ) -> None:
        super().__init__(memory, geometry, monitor)
        self.multicast_ptr = getattr(memory, "multicast_ptr", 0)
        self.arguments = abi.Channel(
            memory.ptr,
            memory.rank_stride,
            memory.ptr + memory.rank * memory.rank_stride,
            self.multicast_ptr,
            monitor.watchdog,
            rank=memory.rank,
            ranks=memory.world_size,
            **Layout.of(geometry)._asdict(),
        )
        self._device = memory.device
        self._run_round = module.run_round
        self._anchor = torch.empty(1, device=self._device)  # Tells a call the device and stream.
        self._stream = torch.cuda.current_stream(self._device)
        self._stream_handle = self._stream.cuda_stream
        module.preload_kernels(self._anchor)

    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        # The public way to ask takes longer than the launch.
        if torch._C._cuda_getCurrentRawStream(self._device.index) != self._stream_handle:
            self._follow_current_stream()
        source_kind, source_operands = source.operands()
        epilogue_kind, epilogue_operands, stashed_bytes = epilogue.operands()
        stash_bytes = plan.vectors * stashed_bytes
        if stash_bytes > MAX_STASH_BYTES:  # The row then waits in residual_out.
            stash_bytes = 0
            if isinstance(epilogue, Norm) and epilogue.residual_out is None:
                size = plan.rows * plan.vectors * VECTOR_BYTES
                scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
                epilogue_operands.residual_out = scratch.data_ptr()
        self._run_round(
            self._anchor,
            addressof(self.arguments),
            addressof(plan),
            int(source_kind),
            addressof(source_operands),
            int(epilogue_kind),
            addressof(epilogue_operands),
            stash_bytes,
            bool(pdl),
            bool(trigger_at_end),
        )

    def _follow_current_stream(self) -> None:
        """Rounds must not overlap, so a new stream waits for the last one."""
        stream = torch.cuda.current_stream(self._device)
        if _is_capturing(stream) == _is_capturing(self._stream):  # No event crosses a capture.
            stream.wait_stream(self._stream)
        self._stream, self._stream_handle = stream, stream.cuda_stream

    def _initialize(self) -> None:
        layout = Layout.of(self.geometry)
        own = self._memory.as_torch_strided_tensor(torch.uint8)[self._memory.rank]
        own[: layout.tables].zero_()
        own[layout.tables :].view(torch.int32).fill_(_EMPTY_WORD)
        own[layout.states : layout.headers].view(torch.int64)[::2].fill_(FIRST_ROUND)
        self.monitor.reset()
        self._finish_work()


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def _finish_in_torch(plan: Plan, parts: Sequence[Tensor], epilogue: Epilogue) -> None:
    if plan.transport == Transport.ALL_GATHER:
        parts = [torch.cat(list(parts), dim=1)]
    epilogue.apply(sum_in_order(parts).to(DTYPES[plan.dtype]))


class HostChannel(_MemoryChannel):
    """CPU ranks write their rows to their own memory, signal, and read everyone's.

    Rounds take two buffers in turn. A rank rewrites one after it has had every peer's signal for
    the round between, which each sent after it was done reading.
    """

    def __init__(self, memory: PeerMemory, geometry: Geometry, monitor: FaultMonitor) -> None:
        super().__init__(memory, geometry, monitor)
        self._round = FIRST_ROUND

    @staticmethod
    def sizes(geometry: Geometry) -> list[int]:
        """Bytes for the signals, the two signatures and the two buffers."""
        # A round that fits takes at least this share of a GPU's buffer for one rank's rows.
        buffer = round_up(geometry.buffer_bytes // min(geometry.ranks, 2), VECTOR_BYTES)
        return [HostSignals.bytes_per_rank(geometry.ranks), 2 * 8, buffer, buffer]

    @torch.no_grad()
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        rows = source.compute()
        rank, everyone, parity = self._memory.rank, range(self.geometry.ranks), self._round % 2
        buffers = self._buffers[parity][:, : rows.nbytes]
        parts = [buffer.view(rows.dtype).view(rows.shape) for buffer in buffers]
        parts[rank].copy_(rows)
        self._signatures[rank, parity] = plan.signature
        self._signals.post(everyone)
        self._signals.wait(everyone, _HANDSHAKE, self._round)
        for peer, signature in enumerate(self._signatures[:, parity].tolist()):
            if signature != plan.signature:
                self.monitor.fail(Fault.MISMATCH, peer, _HANDSHAKE, self._round)
        self._round += 1
        _finish_in_torch(plan, parts, epilogue)

    def _initialize(self) -> None:
        memory = self._memory.as_torch_strided_tensor(torch.uint8)
        with torch.inference_mode(False):
            table, signatures, *self._buffers = memory.split(self.sizes(self.geometry), dim=1)
            self._signatures = signatures.view(torch.int64)
        self._signals = HostSignals(table, self._memory.rank, self.monitor)
        self._signals.reset()
        self._round = FIRST_ROUND
        self.monitor.reset()


class DistributedChannel(Channel):
    """Gathers and then sums in rank order, which a backend's own all-reduce would not promise."""

    def __init__(
        self, comm: CommBackend, geometry: Geometry, monitor: FaultMonitor, group: dist.ProcessGroup
    ) -> None:
        super().__init__(comm, geometry, monitor)
        self._group = group
        self._place = (comm.Get_rank(), comm.Get_size())

    @torch.no_grad()
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        rows = source.compute()
        with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
            parts = torch.empty(
                (self.geometry.ranks, *rows.shape), dtype=rows.dtype, device=rows.device
            )
        if rows.numel():
            dist.all_gather(list(parts), rows, group=self._group)
        _finish_in_torch(plan, parts.unbind(), epilogue)

    def reset(self) -> None:
        self.comm.barrier()

    def prepare(self) -> None:
        self.comm.barrier()

    def restore(self, comm: CommBackend) -> None:
        def find_group() -> dist.ProcessGroup:
            now = (comm.Get_rank(), comm.Get_size())
            if now != self._place:
                raise RuntimeError(f"(rank, size) was {self._place} and is now {now}")
            return process_group_of(comm) or self._group

        self._group = vote(comm, "restoring", find_group)
        self.comm = comm

    def close(self) -> None:
        """The process group is the caller's."""


def process_group_of(comm: CommBackend) -> dist.ProcessGroup | None:
    if not isinstance(comm, TorchDistBackend):
        return None
    return dist.group.WORLD if comm.group is None else comm.group
