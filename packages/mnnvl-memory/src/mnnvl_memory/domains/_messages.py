"""A rail's messages: their layout, writing and reading. `csrc/rail.cu` has the protocol."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import struct
import zlib
from collections.abc import Sequence
from ctypes import Structure, c_int16, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import available_sms, lasting_word
from ..faults import Fault, FaultMonitor, Watchdog
from ..kernels import KernelLibrary, LoadedKernels
from ..modes import own_arithmetic
from ..sizes import ceil_div, round_up

MAX_MESSAGES = _THREADS = 256
MAX_PARTS = 8
SUMMED_BY = {
    it: f"add_{it}".replace("torch.", "") for it in (torch.bfloat16, torch.half, torch.float)
}
_VECTOR_BYTES = 16
_BLOCKS_PER_SM = 4
_NOTHING = 0xFF
_HEADER = struct.Struct("4Q")


class State(enum.IntEnum):
    OPEN = 0
    ABORTED = 1
    #: By a recovery. Only a graph from before it can still use the rail.
    REPLACED = 2


class Status(Structure):
    _fields_ = (("in_flight", c_uint64), ("state", c_uint64))


class _Part(Structure):
    _fields_ = (
        ("data", c_void_p),
        *((it, c_int64) for it in ("stride", "bytes", "offset", "sent")),
    )


class _Args(Structure):
    _fields_ = (
        ("watchdog", Watchdog),
        *(
            (it, c_void_p)
            for it in ("domain_tripped", "round", "began_ns", "status", "device_label")
        ),
        ("outgoing", c_void_p),
        ("incoming", c_void_p),
        ("message_bytes", c_int64),
        ("label", c_uint64),
        ("shape", c_uint32),
        *((it, c_int32) for it in ("phase", "rank", "tokens", "messages", "runs", "part_count")),
        ("parts", _Part * MAX_PARTS),
        ("peers", c_int16 * MAX_MESSAGES),
    )


RAIL = KernelLibrary(
    "mnnvl_rail",
    [Path(__file__).with_name("csrc") / "rail.cu"],
    mirrors={"mnnvl::rail::Args": _Args, "mnnvl::rail::Part": _Part, "mnnvl::rail::Status": Status},
    constants={
        "mnnvl::rail::kThreads": _THREADS,
        "mnnvl::rail::kMisuse": Fault.MISUSE.value,
        "mnnvl::rail::kOpen": State.OPEN.value,
        "mnnvl::rail::kReplaced": State.REPLACED.value,
        "sizeof(mnnvl::rail::Header)": _HEADER.size,
    },
)


class Layout(NamedTuple):
    """Of a message: a header, and then each part."""

    phase: int
    part_bytes: tuple[int, ...]
    offsets: tuple[int, ...]
    size: int
    #: Equal only for equal phases, shapes and dtypes.
    shape: int


@functools.lru_cache(maxsize=4096)
def layout_of(phase: int, parts: tuple[tuple[int, int, torch.dtype], ...]) -> Layout:
    """For parts of these rows, columns and dtypes."""
    sizes = tuple(rows * columns * dtype.itemsize for rows, columns, dtype in parts)
    rooms = (round_up(it, _VECTOR_BYTES) for it in sizes)
    *offsets, size = itertools.accumulate(rooms, initial=_HEADER.size)
    return Layout(phase, sizes, tuple(offsets), size, zlib.crc32(repr((phase, parts)).encode()))


class Labels(NamedTuple):
    """Whose an exchange is, and the tokens that the counters note for it."""

    label: int
    device_label: Tensor | None
    tokens: int = 0


class Header(NamedTuple):
    round: int
    label: int
    shape: int
    has_failed: int

    @classmethod
    def of(cls, messages: Tensor) -> Header:
        """That of the first of some messages on the host."""
        return cls(*_HEADER.unpack(bytes(messages[0, : _HEADER.size].tolist())))


def _bytes_of(tensor: Tensor, runs: int) -> Tensor:
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).view(runs, tensor.nbytes // runs)


class HostMessages:
    """On CPU ranks. The transport has checked the headers, and raised, before any is read.

    All tensors are contiguous. A part holds `runs` runs of rows, and message m is for run m; if it
    has only one, every message is for that. A run and its place in a message may differ in size:
    the rest is cut, or filled with 0xff.
    """

    def __init__(self, monitor: FaultMonitor) -> None:
        self.status = Status()
        self._round, self._tally = 0, monitor.tally

    def pack(
        self,
        layout: Layout,
        labels: Labels,
        parts: Sequence[Tensor],
        runs: int,
        receivers: Sequence[int],
    ) -> Tensor:
        self._round += 1
        (label, device_label, tokens), count = labels, len(receivers)
        self._tally.count_step(layout.phase, tokens)
        for peer in receivers:
            self._tally.count_rows(peer, tokens)
            self._tally.count_bytes(peer, layout.size)
        shape = layout.shape << 32 | (0 if device_label is None else int(device_label) % 2**32)
        header = bytearray(_HEADER.pack(self._round, label, shape, False))
        messages = parts[0].new_full((count, layout.size), _NOTHING, dtype=torch.uint8)
        messages[:, : len(header)] = torch.frombuffer(header, dtype=torch.uint8)
        for part, offset, size in zip(parts, layout.offsets, layout.part_bytes, strict=True):
            raw = _bytes_of(part, runs)[:count, :size]
            messages[:, offset : offset + raw.shape[1]] = raw
        return messages

    def unpack(
        self,
        layout: Layout,
        incoming: Tensor,
        senders: Sequence[int],
        outputs: Sequence[Tensor],
        runs: int,
    ) -> None:
        for output, offset, size in zip(outputs, layout.offsets, layout.part_bytes, strict=True):
            raw = _bytes_of(output, runs).fill_(_NOTHING)
            raw[: len(incoming), :size] = incoming[:, offset : offset + size]

    @torch.inference_mode()  # As a kernel does, it writes to any tensor.
    def add(self, layout: Layout, incoming: Tensor, senders: Sequence[int], output: Tensor) -> None:
        total = torch.zeros_like(output, dtype=torch.float32)
        with own_arithmetic(output.device):
            for message in incoming:
                raw = message[layout.offsets[0] :][: output.nbytes]
                total += raw.view(output.dtype).view_as(total)
            output.copy_(total)


class DeviceMessages:
    """The same by kernels, which check the headers too. One follows each `pack`."""

    def __init__(
        self, device: torch.device, monitor: FaultMonitor, domain: FaultMonitor, rank: int
    ) -> None:
        with torch.inference_mode(False):
            self._round, self._began_ns = lasting_word(device), lasting_word(device)
            self._status_bytes = torch.zeros(
                ctypes.sizeof(Status), dtype=torch.uint8, device="cpu", pin_memory=True
            )
        self.status = Status.from_address(self._status_bytes.data_ptr())
        words = domain.tripped.data_ptr(), self._round.data_ptr()
        self._args = _Args(
            monitor.watchdog, *words, status=self._status_bytes.data_ptr(), rank=rank
        )
        self._most_blocks = available_sms(device) * _BLOCKS_PER_SM
        kernels = LoadedKernels(RAIL, device)
        self._kernels = {
            name: kernels.bind(name, self._args, 1, _THREADS)
            for name in ("pack", "unpack", *SUMMED_BY.values())
        }

    def count_waits(self) -> None:
        """For a transport that does not: the kernels count up to the watchdog's `warn_ns`."""
        self._args.began_ns = self._began_ns.data_ptr()

    def pack(
        self,
        layout: Layout,
        labels: Labels,
        parts: Sequence[Tensor],
        runs: int,
        receivers: Sequence[int],
    ) -> Tensor:
        messages = parts[0].new_empty(len(receivers), layout.size, dtype=torch.uint8)
        args, (label, device_label, tokens) = self._args, labels
        args.outgoing, args.message_bytes, args.tokens = messages.data_ptr(), layout.size, tokens
        args.messages, args.peers[: len(receivers)] = len(receivers), receivers
        args.label, args.shape, args.phase = label, layout.shape, layout.phase
        args.device_label = None if device_label is None else device_label.data_ptr()
        self._launch("pack", layout, parts, runs)
        return messages

    def unpack(
        self,
        layout: Layout,
        incoming: Tensor,
        senders: Sequence[int],
        outputs: Sequence[Tensor],
        runs: int,
    ) -> None:
        self._expect(incoming, senders)
        self._launch("unpack", layout, outputs, runs)

    def add(self, layout: Layout, incoming: Tensor, senders: Sequence[int], output: Tensor) -> None:
        self._expect(incoming, senders)
        self._launch(SUMMED_BY[output.dtype], layout, [output], 1)

    def _expect(self, incoming: Tensor, senders: Sequence[int]) -> None:
        args = self._args
        args.incoming, args.messages = incoming.data_ptr(), len(senders)
        args.peers[: len(senders)] = senders

    def _launch(self, name: str, layout: Layout, tensors: Sequence[Tensor], runs: int) -> None:
        args, kernel, longest = self._args, self._kernels[name], layout.size
        args.part_count, args.runs = len(tensors), runs
        for index, tensor in enumerate(tensors):
            size, place = tensor.nbytes // runs, (layout.offsets[index], layout.part_bytes[index])
            args.parts[index] = tensor.data_ptr(), size * (runs > 1), size, *place
            longest = max(longest, size)
        kernel.launch.blocks = min(ceil_div(longest, _THREADS * _VECTOR_BYTES), self._most_blocks)
        kernel()
