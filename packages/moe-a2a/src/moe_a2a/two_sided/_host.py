"""The transport on the CPU: a FIFO of one chunk for each ordered pair of ranks.

An exchange goes in steps. In step i a rank writes chunk i for every peer that has one coming, and
posts "filled"; then it reads chunk i from every peer that sends one, and posts "drained". A buffer
is reused safely because the writer first consumes the "drained" of the chunk before. That post
belongs to an earlier step, and no rank reads before it has written, so the steps cannot deadlock.

Every pair has a chunk 0, whose stamp the receiver compares with what it expects.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Collection, Sequence
from typing import NoReturn

import torch

from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.host_signals import HostSignals

from .._placement import ExpertPlacement
from ._layout import FIFO_BYTES, Control, Layout
from ._plan import Field, Phase, Routing, RowList

_STAMP = struct.Struct("QQ")  # The signature and the number of rows.


def _byte_view(rows: torch.Tensor) -> torch.Tensor:
    # The column stride of a tensor with one column, or none, can be anything.
    return rows.detach().as_strided(rows.shape, (rows.stride(0), 1)).view(torch.uint8)


def _fill_bytes(field: Field) -> torch.Tensor:
    words = torch.full((field.row_bytes // 4 + 1,), field.fill, dtype=torch.int32, device="cpu")
    return words.view(torch.uint8)[: field.row_bytes]


class _Records:
    """The rows of a `RowList` in its order, with all fields of a row side by side."""

    def __init__(self, fields: Sequence[Field], rows: RowList, row_count: int) -> None:
        self._fields = fields
        indices = torch.arange(row_count, device="cpu") if rows.indices is None else rows.indices
        self._ends = [0, *rows.cumsum.clamp(0, len(indices)).tolist()]
        self._indices = indices[: max(self._ends)].long()
        self._in_range = (self._indices >= 0) & (self._indices < row_count)
        fill = torch.cat([_fill_bytes(field) for field in fields])
        self._records = fill.repeat(len(self._indices), 1)
        self._columns = self._records.split([field.row_bytes for field in fields], dim=1)
        self._address, self._record_bytes = self._records.data_ptr(), len(fill)

    def rows_of(self, peer: int) -> int:
        return max(self._ends[peer + 1] - self._ends[peer], 0)

    def chunk(self, peer: int, step: int, chunk_bytes: int) -> tuple[int, int] | None:
        """The address and size of `peer`'s chunk number `step`, if it has one."""
        start = step * chunk_bytes
        left = self.rows_of(peer) * self._record_bytes - start
        if step and left <= 0:
            return None
        return self._address + self._ends[peer] * self._record_bytes + start, min(left, chunk_bytes)

    def read_inputs(self) -> None:
        rows = self._indices[self._in_range]
        for field, columns in zip(self._fields, self._columns, strict=True):
            columns[self._in_range] = _byte_view(field.input)[rows]

    def write_outputs(self) -> None:
        rows = self._indices[self._in_range]
        for field, columns in zip(self._fields, self._columns, strict=True):
            output = _byte_view(field.output)
            output[rows] = columns[self._in_range]
            if field.padded:
                output[self._ends[-1] :] = _fill_bytes(field)


class HostTransport:
    """Every call blocks until it is done, and raises a fault at once."""

    def __init__(
        self, memory: torch.Tensor, rank: int, layout: Layout, monitor: FaultMonitor
    ) -> None:
        self._memory = memory
        self._base, self._stride = memory.data_ptr(), memory.stride(0)
        self._rank = rank
        self._layout = layout
        self._monitor = monitor
        self._buffer_bytes = layout.channels * FIFO_BYTES
        self._chunk_bytes = self._buffer_bytes - _STAMP.size
        # The semaphores take the place of the kernels' channel states.
        states = memory[:, layout.states_offset : layout.slots_offset]
        filled, drained, *_ = states.split(HostSignals.bytes_per_rank(layout.world_size), dim=1)
        self._filled = HostSignals(filled, rank, monitor)
        self._drained = HostSignals(drained, rank, monitor)
        self._objector = self._objector_of(rank)

    def reset(self, active_ranks: Collection[int]) -> None:
        self._monitor.reset()
        self._filled.reset()
        self._drained.reset()
        self._objector.value = 0
        self._peers = sorted(active_ranks)
        self._undrained: set[int] = set()
        self._routings = self._exchanges = 0

    def route(self, expert_ids: torch.Tensor, num_experts: int, routing: Routing) -> None:
        self._routings += 1
        world_size = self._layout.world_size
        active = torch.zeros(world_size, dtype=torch.bool, device="cpu")
        active[self._peers] = True
        placement = ExpertPlacement(num_experts, world_size)
        goes_to = placement.destinations(expert_ids) & active
        peers, tokens = goes_to.T.nonzero(as_tuple=True)
        if routing.by_pick:
            places = (placement.owners(expert_ids)[tokens] == peers[:, None]).byte().argmax(1)
        else:
            places = goes_to.cumsum(1)[tokens, peers] - 1
        routing.send_indices[: len(tokens)] = tokens
        routing.backward_indices[: len(tokens)] = tokens * routing.returns_per_token + places
        routing.fan_out.copy_(goes_to.sum(1))
        torch.arange(len(routing.recv_indices), out=routing.recv_indices, device="cpu")

        sent = goes_to.sum(0)
        self._monitor.tally.count_step(Phase.DISPATCH, len(expert_ids))
        for peer, count in enumerate(sent.tolist()):
            self._monitor.tally.count_rows(peer, count)
        counts = Field(sent[:, None], torch.empty_like(sent)[:, None], fill=0)
        one_each = RowList(torch.arange(1, world_size + 1, device="cpu"))
        self._exchange([counts], one_each, one_each, Phase.DISPATCH, signature=0)
        routing.send_cumsum.copy_(sent.cumsum(0))
        routing.recv_cumsum.copy_(counts.output[:, 0].cumsum(0))

    def exchange(
        self, fields: Sequence[Field], send: RowList, receive: RowList, phase: Phase, signature: int
    ) -> None:
        tally, row_bytes = self._monitor.tally, sum(field.row_bytes for field in fields)
        if phase is not Phase.DISPATCH:  # That is counted where it is routed.
            tally.count_step(phase, 0)
        sent = self._exchange(fields, send, receive, phase, signature)
        for peer in self._peers:
            tally.count_bytes(peer, sent.rows_of(peer) * row_bytes)

    def _exchange(
        self, fields: Sequence[Field], send: RowList, receive: RowList, phase: Phase, signature: int
    ) -> _Records:
        """Returns what was sent."""
        self._exchanges += 1
        self._where = (phase, self._exchanges if phase is Phase.TRANSFER else self._routings)
        outgoing = _Records(fields, send, len(fields[0].input))
        incoming = _Records(fields, receive, len(fields[0].output))
        outgoing.read_inputs()
        for step in itertools.count():
            wrote = [self._write(outgoing, peer, step, signature) for peer in self._peers]
            read = [self._read(incoming, peer, step, signature) for peer in self._peers]
            if not any(wrote + read):
                break
        incoming.write_outputs()
        return outgoing

    def sum_returns(self, returned: torch.Tensor, routing: Routing, output: torch.Tensor) -> None:
        rows = returned.view(len(output), routing.returns_per_token, output.shape[1])
        total = torch.zeros_like(output, dtype=torch.float32)
        for place in range(routing.returns_per_token):
            total += torch.where((place < routing.fan_out)[:, None], rows[:, place], 0)
        output.copy_(total)

    def _write(self, records: _Records, peer: int, step: int, signature: int) -> bool:
        if (chunk := records.chunk(peer, step, self._chunk_bytes)) is None:
            return False
        if peer in self._undrained:
            self._wait(self._drained, peer)
        buffer = self._buffer(peer, self._rank)
        ctypes.memmove(buffer, _STAMP.pack(signature, records.rows_of(peer)), _STAMP.size)
        ctypes.memmove(buffer + _STAMP.size, *chunk)
        self._undrained.add(peer)
        self._filled.post([peer])
        return True

    def _read(self, records: _Records, peer: int, step: int, signature: int) -> bool:
        if (chunk := records.chunk(peer, step, self._chunk_bytes)) is None:
            return False
        self._wait(self._filled, peer)
        buffer = self._buffer(self._rank, peer)
        if ctypes.string_at(buffer, _STAMP.size) != _STAMP.pack(signature, records.rows_of(peer)):
            self._give_up(self._rank, peer)
        address, size = chunk
        ctypes.memmove(address, buffer + _STAMP.size, size)
        self._drained.post([peer])
        return True

    def _wait(self, signals: HostSignals, peer: int) -> None:
        signals.wait([peer], *self._where)
        if objector := self._objector.value:
            self._give_up(objector - 1, objector - 1)

    def _give_up(self, objector: int, peer: int) -> NoReturn:
        """Pass an objection on, wake whoever waits for this rank, and fail."""
        for other in self._peers:  # First, or they would take the posts for real ones.
            self._objector_of(other).value = objector + 1
        self._filled.post(self._peers)
        self._drained.post(self._peers)
        self._monitor.fail(Fault.MISMATCH, peer, *self._where)

    def _buffer(self, receiver: int, sender: int) -> int:
        slots = self._base + receiver * self._stride + self._layout.slots_offset
        return slots + sender * self._buffer_bytes

    def _objector_of(self, rank: int) -> ctypes.c_uint32:
        address = self._base + rank * self._stride + Control.objector.offset
        return ctypes.c_uint32.from_address(address)
