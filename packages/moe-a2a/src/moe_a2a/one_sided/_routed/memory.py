"""What both exchanges have in common: a rank's memory, its faults, and the way to launch."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.sizes import round_up
from mnnvl_memory.streams import StreamOrder

from ...tensors import MAX_TOP_K, check_rows
from .. import _abi
from .._layout import ALIGNMENT
from . import abi

#: Ranks compare this at creation. Raise it with any change to the regions or to a protocol.
ROUTED_LAYOUT_VERSION = 3
#: What the exchanges count. Only the compact one has the last.
STEPS = ("dispatch", "combine", "route")
DISPATCH_STEP, COMBINE_STEP, ROUTE_STEP = range(3)
FLAGS_OFFSET = round_up(ctypes.sizeof(_abi.Control), ALIGNMENT)


class RoutedMemory:
    """A rank's view of `workspace`, uint8 `[ranks, bytes]`: a `Control`, flags, and the inbox."""

    def __init__(
        self, workspace: torch.Tensor, rank: int, inbox_offset: int, monitor: FaultMonitor
    ) -> None:
        self.workspace, self.rank, self.monitor = workspace, rank, monitor
        self.ranks, self.device = len(workspace), workspace.device
        self.inbox_offset, self.inbox_bytes = inbox_offset, workspace.shape[1] - inbox_offset
        if self.ranks > _abi.MAX_RANKS:
            raise ValueError(f"a group has at most {_abi.MAX_RANKS} ranks, not {self.ranks}")

    def control(self, field: Any, dtype: torch.dtype) -> torch.Tensor:
        """A field of this rank's `Control`."""
        return self.workspace[self.rank, field.offset : field.offset + field.size].view(dtype)

    def clear(self, start: int = 0) -> None:
        """Forget the faults, and zero what lies between `start` and the inbox."""
        with torch.inference_mode(False):
            self.workspace[self.rank, start : self.inbox_offset].zero_()
            self.monitor.reset()

    def check_ids(self, ids: torch.Tensor, tokens: int | None) -> torch.Tensor:
        """The ids as kernels take them."""
        check_rows("topk_idx", ids, tokens, self.device)
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"expert ids must be int32 or int64, not {ids.dtype}")
        if ids.shape[1] > MAX_TOP_K:
            raise ValueError(f"top-k must be at most {MAX_TOP_K}, not {ids.shape[1]}")
        return ids.contiguous()

    def check_weights(self, weights: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The weights as kernels take them."""
        if weights.shape != shape or weights.device != self.device:
            raise ValueError(
                f"topk_weights must be {list(shape)} on {self.device}, not {list(weights.shape)} "
                f"on {weights.device}"
            )
        if not weights.is_floating_point():
            raise TypeError(f"topk_weights must be floating-point, not {weights.dtype}")
        return weights.detach().float().contiguous()

    def count_sent(self, step: int, peer: int, rows: int, row_bytes: int) -> None:
        """What a CPU rank has sent. Kernels count for themselves."""
        if step == DISPATCH_STEP:
            self.monitor.tally.count_rows(peer, rows)
        self.monitor.tally.count_bytes(peer, rows * row_bytes)

    @contextmanager
    def host_step(self, phase: int, round: int) -> Iterator[None]:
        """In inference mode any tensor can be written, as a kernel would write it."""
        all_or_failed = self.monitor.all_or_failed(phase, round)
        with all_or_failed, own_arithmetic(self.device), torch.inference_mode(), self.device:
            yield


class Launcher:
    """The kernels of a rank on a GPU, and the arguments that all of them share."""

    def __init__(self, memory: RoutedMemory) -> None:
        self.memory = memory
        self.kernels = LoadedKernels(abi.ROUTED, memory.device)
        self.order = StreamOrder(memory.device)

    def step(self, **fields: Any) -> _abi.Step:
        memory = self.memory
        base, stride = memory.workspace.data_ptr(), memory.workspace.stride(0)
        return _abi.Step(
            peers=_abi.Peers(base, stride),
            watchdog=memory.monitor.watchdog,
            control=base + memory.rank * stride,
            rank=memory.rank,
            rank_count=memory.ranks,
            flags_offset=FLAGS_OFFSET,
            inbox_offset=memory.inbox_offset,
            **fields,
        )

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.memory.device).synchronize()


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def dense(rows: torch.Tensor) -> torch.Tensor:
    """Contiguous and aligned for the widest loads: a copy, if it is not."""
    if rows.is_contiguous() and rows.data_ptr() % _abi.VECTOR_BYTES == 0:
        return rows
    return rows.detach().clone(memory_format=torch.contiguous_format)


def padded(rows: torch.Tensor, multiple: int = _abi.VECTOR_BYTES) -> torch.Tensor:
    """`dense`, with zeros after each row up to a `multiple` of bytes."""
    columns = rows.shape[-1]
    if columns * rows.itemsize % multiple == 0:
        return dense(rows)
    wider = rows.new_zeros(*rows.shape[:-1], round_up(columns, multiple // rows.itemsize))
    wider[..., :columns] = rows.detach()
    return wider
