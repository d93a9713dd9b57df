"""One rank's slots for expert weights, and how weights move between the ranks' slots.

`held` is the truth that a recovery starts from: a slot is marked empty before it is overwritten,
and names its expert only once all of the weights are there.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from mnnvl_memory import CommBackend, PeerGroup, PeerMemory
from mnnvl_memory.domains import find_domains
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.settings import SETUP_TIMEOUT_SEC
from mnnvl_memory.sizes import round_up
from mnnvl_memory.votes import bounded, vote
from mnnvl_memory.wire import Wire

from .placement import EMPTY, SlotPlacement

_ALIGNMENT = 256
_SENDING = "sending weights"


def finish_stream(device: torch.device) -> None:
    if device.type == "cuda":
        bounded("finishing queued work", torch.cuda.current_stream(device).synchronize)


class Slots:
    """The caller's own `tensors`; or, to have `count` slots that can change, a copy of them."""

    def __init__(self, tensors: dict[str, Tensor], experts: range, count: int | None) -> None:
        if count is None:
            for name, tensor in tensors.items():
                if not tensor.is_contiguous():
                    raise ValueError(f"{name} must be contiguous, since the layer does not copy it")
            self.tensors = tensors
        else:
            with torch.inference_mode(False):
                self.tensors = {
                    name: it.new_empty(count, *it.shape[1:]) for name, it in tensors.items()
                }
            for name, given in tensors.items():
                self.tensors[name][: len(given)] = given
        first = next(iter(self.tensors.values()))
        self.device = first.device
        self.held = [*experts, *[EMPTY] * (len(first) - len(experts))]
        self._addresses = {name: it.data_ptr() for name, it in self.tensors.items()}

    def read(self, expert: int) -> list[Tensor]:
        return [it[self.held.index(expert)] for it in self.tensors.values()]

    def write(self, slot: int, expert: int, parts: Sequence[Tensor]) -> None:
        self.held[slot] = EMPTY
        self.overwrite({slot: parts})
        self.held[slot] = expert

    def overwrite(self, parts_by_slot: Mapping[int, Sequence[Tensor]]) -> None:
        """Give slots other weights for the experts that they hold."""
        with torch.inference_mode():  # There any tensor of the caller's can be written.
            for slot, parts in parts_by_slot.items():
                for ours, part in zip(self.tensors.values(), parts, strict=True):
                    ours[slot] = part
        finish_stream(self.device)

    def require_unmoved(self) -> None:
        """Kernels and graphs hold addresses, which a storage loses when it is resized."""
        for name, tensor in self.tensors.items():
            if tensor.data_ptr() != self._addresses[name]:
                raise ValueError(f"the memory that {name} had is freed: create the layer anew")


class Move(NamedTuple):
    expert: int
    source: int
    target: int
    slot: int
    #: How many moves to the same target come before it.
    turn: int


def moves_between(old: SlotPlacement, new: SlotPlacement) -> list[Move]:
    """One for each slot that changes, from the holder that has sent the fewest."""
    moves: list[Move] = []
    sent: Counter[int] = Counter()
    for target, (before, after) in enumerate(zip(old.experts, new.experts, strict=True)):
        changed = [slot for slot, expert in enumerate(after) if expert != before[slot]]
        for turn, slot in enumerate(changed):
            holders = [rank for rank, held in enumerate(old.experts) if after[slot] in held]
            source = min(holders, key=sent.__getitem__)
            sent[source] += 1
            moves.append(Move(after[slot], source, target, slot, turn))
    return moves


class Inbox:
    """Where weights wait until every rank has all that it needs: a row of bytes for each turn."""

    def __init__(self, like: Iterable[Tensor]) -> None:
        self._like = list(like)
        sizes = (round_up(it.shape[1:].numel() * it.itemsize, _ALIGNMENT) for it in self._like)
        *self._starts, self.row_bytes = 0, *itertools.accumulate(sizes)
        self.rows: Sequence[Tensor] = ()
        self.memory: PeerMemory | None = None

    def parts(self, turn: int) -> list[Tensor]:
        """The weights of one expert."""
        return self.parts_in(self.rows[turn])

    def parts_in(self, row: Tensor) -> list[Tensor]:
        return [
            row[start : start + it.shape[1:].numel() * it.itemsize]
            .view(it.dtype)
            .view(it.shape[1:])
            for start, it in zip(self._starts, self._like, strict=True)
        ]

    def write(self, row: Tensor, parts: Sequence[Tensor]) -> None:
        for theirs, ours in zip(self.parts_in(row), parts, strict=True):
            theirs.copy_(ours)

    def close(self) -> None:
        self.rows = ()
        if self.memory is not None:
            self.memory.close()


@contextmanager
def delivered(
    comm: CommBackend,
    members: Sequence[int],
    slots: Slots,
    moves: Sequence[Move],
    read: Callable[[int], list[Tensor]],
) -> Iterator[Inbox]:
    """An inbox that holds what `moves` bring to this rank. No slot has changed yet. Collective.

    `members` are the communicator's ranks, as the layer numbers them, and `read` gives the weights
    of an expert that this rank sends.
    """
    with closing(Inbox(slots.tensors.values())) as inbox:
        if moves:
            domains = find_domains(comm, slots.device)
            are_apart = domains.count > 1 and domains.has_network
            send = _over_the_network if are_apart else _through_memory
            send(comm, members, slots.device, moves, read, inbox)
        # A sender's copies have finished before it votes, which orders them before any reads.
        vote(comm, _SENDING, lambda: finish_stream(slots.device))
        yield inbox


def _through_memory(
    comm: CommBackend,
    members: Sequence[int],
    device: torch.device,
    moves: Sequence[Move],
    read: Callable[[int], list[Tensor]],
    inbox: Inbox,
) -> None:
    turns = 1 + max(move.turn for move in moves)
    inbox.memory = PeerMemory(PeerGroup(comm, device=device), turns * inbox.row_bytes)
    rooms = inbox.memory.as_torch_strided_tensor(torch.uint8).unflatten(1, (turns, -1))
    inbox.rows = rooms[comm.Get_rank()].unbind()

    def send() -> None:
        for move in moves:
            if move.source == members[comm.Get_rank()]:
                inbox.write(rooms[members.index(move.target), move.turn], read(move.expert))

    vote(comm, _SENDING, send)


def _over_the_network(
    comm: CommBackend,
    members: Sequence[int],
    device: torch.device,
    moves: Sequence[Move],
    read: Callable[[int], list[Tensor]],
    inbox: Inbox,
) -> None:
    """In one all-to-all, over a process group that lasts only for this."""
    rank = members[comm.Get_rank()]
    sent = [[it for it in moves if (it.source, it.target) == (rank, peer)] for peer in members]
    received = [[it for it in moves if (it.source, it.target) == (peer, rank)] for peer in members]

    def pack() -> tuple[Tensor, FaultMonitor]:
        own = list(itertools.chain(*sent))
        rows = torch.empty(len(own), inbox.row_bytes, dtype=torch.uint8, device=device)
        for row, move in zip(rows, own, strict=True):
            inbox.write(row, read(move.expert))
        return rows, FaultMonitor(device, SETUP_TIMEOUT_SEC.read(), ["weights"], name="MoELayer")

    outgoing, monitor = vote(comm, _SENDING, pack)
    wire = Wire(comm, None, device, monitor, members, among=range(len(members)))
    with closing(wire), monitor.trial():  # A fault is the vote's to raise.
        counts = [list(map(len, it)) for it in (sent, received)]
        arrived = vote(comm, _SENDING, lambda: wire.all_to_all(outgoing, *counts))
    by_turn = {
        move.turn: row for move, row in zip(itertools.chain(*received), arrived, strict=True)
    }
    inbox.rows = [by_turn[turn] for turn in range(len(by_turn))]
