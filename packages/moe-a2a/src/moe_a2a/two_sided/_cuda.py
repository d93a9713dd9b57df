"""The transport on CUDA: argument structs and launches. The protocol is in `csrc`."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from mnnvl_memory.faults import FaultMonitor, Watchdog
from mnnvl_memory.kernels import KernelLibrary, LoadedKernels
from mnnvl_memory.sizes import ceil_div

from .._one_gpu import share_of_one_gpu
from ._layout import MAX_RANKS, SLOT_BYTES, SLOTS_PER_FIFO, ChannelState, Control, Layout
from ._plan import MAX_FIELDS, Field, Phase, Routing, RowList

_VECTOR_BYTES = 16
_ROUTE_THREADS = 512
_LINKS_PER_BLOCK = 2
_EXCHANGE_THREADS = 128
_SUM_THREADS = 256
# Where ranks share the SMs, this leaves room on them for the routing of a rank that is behind.
_EXCHANGE_BLOCKS_PER_SHARED_SM = 2


class _Workspace(ctypes.Structure):
    _fields_ = (
        ("base", ctypes.c_void_p),
        ("stride", ctypes.c_int64),
        ("states_offset", ctypes.c_int64),
        ("slots_offset", ctypes.c_int64),
        ("rank", ctypes.c_int32),
        ("world_size", ctypes.c_int32),
        ("channels", ctypes.c_int32),
        ("watchdog", Watchdog),
    )


class _RouteArgs(ctypes.Structure):
    _fields_ = (
        ("workspace", _Workspace),
        ("expert_ids", ctypes.c_void_p),
        ("send_cumsum", ctypes.c_void_p),
        ("send_indices", ctypes.c_void_p),
        ("backward_indices", ctypes.c_void_p),
        ("fan_out", ctypes.c_void_p),
        ("recv_cumsum", ctypes.c_void_p),
        ("recv_indices", ctypes.c_void_p),
        ("tokens", ctypes.c_int32),
        ("top_k", ctypes.c_int32),
        ("num_experts", ctypes.c_int32),
        ("returns_per_token", ctypes.c_int32),
        ("recv_rows", ctypes.c_int32),
        ("by_pick", ctypes.c_int32),
    )


class _Field(ctypes.Structure):
    _fields_ = (
        ("input", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("input_stride", ctypes.c_int64),
        ("output_stride", ctypes.c_int64),
        ("row_bytes", ctypes.c_int32),
        ("fill", ctypes.c_uint32),
        ("padded", ctypes.c_int32),
    )


class _Payload(ctypes.Structure):
    _fields_ = (("fields", _Field * MAX_FIELDS), ("field_count", ctypes.c_int32))


class _RowList(ctypes.Structure):
    _fields_ = (
        ("cumsum", ctypes.c_void_p),
        ("indices", ctypes.c_void_p),
        ("positions", ctypes.c_int32),
        ("rows", ctypes.c_int32),
    )


class _ExchangeArgs(ctypes.Structure):
    _fields_ = (
        ("workspace", _Workspace),
        ("payload", _Payload),
        ("send", _RowList),
        ("receive", _RowList),
        ("signature", ctypes.c_uint64),
        ("phase", ctypes.c_int32),
        ("row_bytes", ctypes.c_uint32),
    )


class _SumArgs(ctypes.Structure):
    _fields_ = (
        ("watchdog", Watchdog),
        ("returned", ctypes.c_void_p),
        ("fan_out", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("tokens", ctypes.c_int32),
        ("returns_per_token", ctypes.c_int32),
        ("hidden", ctypes.c_int32),
    )


_LIBRARY = KernelLibrary(
    "moe_a2a_two_sided",
    [Path(__file__).with_name("csrc") / "bindings.cu"],
    defines={
        "MAX_RANKS": MAX_RANKS,
        "MAX_FIELDS": MAX_FIELDS,
        "SLOTS_PER_FIFO": SLOTS_PER_FIFO,
        "SLOT_BYTES": SLOT_BYTES,
    },
    mirrors={
        "two_sided::Control": Control,
        "two_sided::ChannelState": ChannelState,
        "two_sided::Workspace": _Workspace,
        "two_sided::RouteArgs": _RouteArgs,
        "two_sided::Field": _Field,
        "two_sided::Payload": _Payload,
        "two_sided::RowList": _RowList,
        "two_sided::ExchangeArgs": _ExchangeArgs,
        "two_sided::SumArgs": _SumArgs,
    },
    constants={
        "two_sided::kRouteThreads": _ROUTE_THREADS,
        "two_sided::kLinksPerBlock": _LINKS_PER_BLOCK,
        "two_sided::kExchangeThreads": _EXCHANGE_THREADS,
        "two_sided::kSumThreads": _SUM_THREADS,
        **{f"two_sided::k{phase.name.title()}": phase for phase in Phase},
    },
)


def kernel_libraries() -> list[KernelLibrary]:
    """The kernels of the two-sided all-to-all, for building ahead of time."""
    return [_LIBRARY]


def _mirror_field(field: Field) -> _Field:
    itemsize = field.input.itemsize
    return _Field(
        field.input.data_ptr(),
        field.output.data_ptr(),
        field.input.stride(0) * itemsize,
        field.output.stride(0) * itemsize,
        field.row_bytes,
        field.fill,
        field.padded,
    )


def _mirror_rows(rows: RowList, tensor: torch.Tensor) -> _RowList:
    count = tensor.shape[0]
    if rows.indices is None:
        return _RowList(rows.cumsum.data_ptr(), None, count, count)
    return _RowList(rows.cumsum.data_ptr(), rows.indices.data_ptr(), rows.indices.numel(), count)


def exchange_blocks(layout: Layout, shared_sms: int | None) -> int:
    """The exchange's grid. Any number of blocks will do, but every rank must have some running.

    `shared_sms` is this rank's part of a GPU on which its peers' grids run too.
    """
    blocks = ceil_div(layout.fifos, _LINKS_PER_BLOCK)
    return min(blocks, shared_sms * _EXCHANGE_BLOCKS_PER_SHARED_SM) if shared_sms else blocks


class CudaTransport:
    """Launches on the current stream, and never waits for it in a round."""

    def __init__(
        self, memory: torch.Tensor, rank: int, layout: Layout, monitor: FaultMonitor
    ) -> None:
        self._own_state = memory[rank, : layout.slots_offset]
        self._layout = layout
        self._monitor = monitor
        self._workspace = _Workspace(
            memory.data_ptr(),
            memory.stride(0),
            layout.states_offset,
            layout.slots_offset,
            rank,
            layout.world_size,
            layout.channels,
            monitor.watchdog,
        )
        self._blocks = exchange_blocks(layout, share_of_one_gpu(memory))
        self._kernels = LoadedKernels(_LIBRARY, memory.device)

    def reset(self, active_ranks: Collection[int]) -> None:
        stream = torch.cuda.current_stream(self._own_state.device)
        stream.synchronize()
        self._monitor.reset()
        state = self._layout.initial_state(active_ranks)
        self._own_state.copy_(torch.frombuffer(state, dtype=torch.uint8))
        stream.synchronize()

    def route(self, expert_ids: torch.Tensor, num_experts: int, routing: Routing) -> None:
        args = _RouteArgs(
            self._workspace,
            expert_ids.data_ptr(),
            routing.send_cumsum.data_ptr(),
            routing.send_indices.data_ptr(),
            routing.backward_indices.data_ptr(),
            routing.fan_out.data_ptr(),
            routing.recv_cumsum.data_ptr(),
            routing.recv_indices.data_ptr(),
            *expert_ids.shape,
            num_experts,
            routing.returns_per_token,
            routing.recv_indices.numel(),
            routing.by_pick,
        )
        self._kernels.launch("route", args, self._layout.world_size, _ROUTE_THREADS, pdl=True)

    def exchange(
        self, fields: Sequence[Field], send: RowList, receive: RowList, phase: Phase, signature: int
    ) -> None:
        args = _ExchangeArgs(
            self._workspace,
            _Payload(tuple(map(_mirror_field, fields)), len(fields)),
            _mirror_rows(send, fields[0].input),
            _mirror_rows(receive, fields[0].output),
            signature,
            phase,
            sum(field.row_bytes for field in fields),
        )
        self._kernels.launch("exchange", args, self._blocks, _EXCHANGE_THREADS, pdl=True)

    def sum_returns(self, returned: torch.Tensor, routing: Routing, output: torch.Tensor) -> None:
        tokens, hidden = output.shape
        args = _SumArgs(
            self._monitor.watchdog,
            returned.data_ptr(),
            routing.fan_out.data_ptr(),
            output.data_ptr(),
            tokens,
            routing.returns_per_token,
            hidden,
        )
        alignment = returned.data_ptr() | output.data_ptr() | hidden * output.itemsize
        width = "narrow_" if alignment % _VECTOR_BYTES else ""
        kernel = f"sum_{width}{str(output.dtype).removeprefix('torch.')}"
        if tokens:
            self._kernels.launch(kernel, args, tokens, _SUM_THREADS, pdl=True)
