"""GPU ranks: a round is one launch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from mnnvl_memory import devices
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.kernels import BoundKernel, LoadedKernels
from mnnvl_memory.streams import StreamOrder

from .._round import abi
from .._round.abi import MAX_KEPT_BYTES, MAX_STASH_BYTES, VECTOR_BYTES, WARP_SIZE, Plan
from .._round.epilogues import Epilogue, Norm
from .._round.plan import ChannelLayout, ChannelSpec
from .._round.sources import Source, TokenShare
from .base import FIRST_ROUND, Channel

_EMPTY_WORD = -(1 << 31)
_CACHED_KERNELS = 4096
#: At least the shared memory that any of the kernels declares for itself.
STATIC_SHARED_BYTES = 16 << 10


def max_stash_bytes(device: torch.device) -> int:
    """The longest row that can wait in shared memory between an epilogue's passes."""
    room = devices.shared_bytes_per_block(device) - STATIC_SHARED_BYTES - MAX_KEPT_BYTES
    return min(room, MAX_STASH_BYTES)


class Memory(Protocol):
    """What a channel needs of a `PeerMemory`."""

    device: torch.device
    ptr: int
    rank_stride: int
    rank: int
    world_size: int

    def as_torch_strided_tensor(self, dtype: torch.dtype) -> torch.Tensor: ...


class Recording(NamedTuple):
    """A round that can be repeated on other tensors of the same shapes."""

    launch: BoundKernel
    args: bytes
    #: A pointer's place in `args`, in words, and its index among a replay's addresses.
    pointers: list[tuple[int, int]]


class KernelChannel(Channel):
    def __init__(self, memory: Memory, spec: ChannelSpec, monitor: FaultMonitor) -> None:
        super().__init__(spec, monitor)
        self._memory = memory
        self.multicast_ptr = getattr(memory, "multicast_ptr", 0)
        self._device = memory.device
        self._max_stash_bytes = max_stash_bytes(self._device)
        self._kernels = LoadedKernels(
            abi.LIBRARY, self._device, max_shared_bytes=MAX_KEPT_BYTES + self._max_stash_bytes
        )
        self._bound: dict[tuple[object, ...], BoundKernel] = {}
        self.args = abi.Args(
            abi.WorkspaceView(
                memory.ptr,
                memory.rank_stride,
                memory.ptr + memory.rank * memory.rank_stride,
                self.multicast_ptr,
                monitor.watchdog,
                rank=memory.rank,
                ranks=memory.world_size,
                **ChannelLayout.of(spec)._asdict(),
            )
        )
        self._arg_bytes = memoryview(self.args).cast("B")
        self._arg_words = self._arg_bytes.cast("Q")
        self._repeatable: BoundKernel | None = None
        self._order = StreamOrder(self._device)

    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        self._order.follow()
        args = self.args
        source_name, contribution = source.operands()
        setattr(args, "share" if isinstance(source, TokenShare) else "source", contribution)
        epilogue_name, operands, stashed_bytes = epilogue.operands()
        vectors, scratch = plan.vectors, None
        stash_bytes = vectors * stashed_bytes
        if stash_bytes > self._max_stash_bytes:  # The row then waits in residual_out.
            stash_bytes = 0
            if isinstance(epilogue, Norm) and epilogue.residual_out is None:
                size = plan.rows * vectors * VECTOR_BYTES
                scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
                operands.residual_out = scratch.data_ptr()
        setattr(args, epilogue_name, operands)
        args.plan, args.stash_is_shared, args.trigger_at_end = plan, stash_bytes, trigger_at_end
        key = (plan.rows, vectors, plan.dtype, plan.transport, source_name, epilogue_name, pdl)
        if (kernel := self._bound.get(key)) is None:
            if len(self._bound) >= _CACHED_KERNELS:
                self._bound.clear()
            name = abi.kernel_name(plan, source_name, epilogue_name)
            kernel = self._bound[key] = self._bind(name, plan, stash_bytes, pdl)
        self._repeatable = kernel if scratch is None else None
        kernel()

    def record(self, index_of: Mapping[str, int]) -> Recording | None:
        """The round that has just run, unless it needed memory of its own.

        `index_of` takes each of its pointers, such as "norm.gamma", to an index among the addresses
        that `replay` will be given.
        """
        if self._repeatable is None:
            return None
        pointers = [(_word_of(pointer), index) for pointer, index in index_of.items()]
        return Recording(self._repeatable, bytes(self._arg_bytes), pointers)

    def replay(self, recording: Recording, addresses: Sequence[int], scale: float | None) -> None:
        """`scale` replaces the number by which a norm is quantised."""
        self._order.follow()
        launch, self._arg_bytes[:], pointers = recording
        words = self._arg_words
        for word, index in pointers:
            words[word] = addresses[index]
        if scale is not None:
            self.args.norm.scale = scale
        launch()

    def reset(self, active_ranks: Sequence[int]) -> None:
        layout = ChannelLayout.of(self.spec)
        own = self._memory.as_torch_strided_tensor(torch.uint8)[self._memory.rank]
        own[: layout.tables].zero_()
        own[layout.tables :].view(torch.int32).fill_(_EMPTY_WORD)
        own[layout.states : layout.headers].view(torch.int64)[::2].fill_(FIRST_ROUND)
        self.monitor.reset()
        torch.cuda.current_stream(self._device).synchronize()

    def _bind(self, name: str, plan: Plan, stash_bytes: int, pdl: bool) -> BoundKernel:
        threads = plan.row_threads + plan.reducer_threads
        if plan.blocks_per_row:  # One more warp keeps the books.
            threads, shared_bytes = threads + WARP_SIZE, 0
        else:
            shared_bytes = plan.kept_rows * plan.slice * VECTOR_BYTES + stash_bytes
        return self._kernels.bind(name, self.args, plan.blocks, threads, shared_bytes, pdl)


@functools.cache
def _word_of(pointer: str) -> int:
    operands, field = pointer.split(".")
    offset = getattr(abi.Args, operands).offset
    offset += getattr(type(getattr(abi.Args(), operands)), field).offset
    return int(offset) // ctypes.sizeof(ctypes.c_void_p)
