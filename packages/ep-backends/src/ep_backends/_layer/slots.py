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
from mnnvl_memory.sizes import round_up
from mnnvl_memory.votes import bounded, vote

from .placement import EMPTY, SlotPlacement

_ALIGNMENT = 256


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
    """Peer memory in which weights wait until every rank has all that it needs."""

    def __init__(self, memory: PeerMemory | None, like: Iterable[Tensor]) -> None:
        self._memory, self._like = memory, list(like)

    @staticmethod
    def starts(tensors: Iterable[Tensor]) -> list[int]:
        """Where each part of an expert begins, and then the next expert."""
        sizes = (round_up(it.shape[1:].numel() * it.itemsize, _ALIGNMENT) for it in tensors)
        return [0, *itertools.accumulate(sizes)]

    def parts(self, turn: int, member: int | None = None) -> list[Tensor]:
        """Room for one expert, here or at another member of the communicator."""
        assert self._memory is not None
        *starts, size = self.starts(self._like)
        rows = self._memory.as_torch_strided_tensor(torch.uint8)
        room = rows[self._memory.rank if member is None else member, turn * size :]
        return [
            room[start : start + it.shape[1:].numel() * it.itemsize]
            .view(it.dtype)
            .view(it.shape[1:])
            for start, it in zip(starts, self._like, strict=True)
        ]

    def close(self) -> None:
        if self._memory is not None:
            self._memory.close()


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
    of an expert that this rank sends. A sender's copies have finished before it votes, which orders
    them before any receiver's reads.
    """
    memory = None
    if moves:
        size = Inbox.starts(slots.tensors.values())[-1] * (1 + max(move.turn for move in moves))
        memory = PeerMemory(PeerGroup(comm, device=slots.device), size)

    def send() -> None:
        for move in moves:
            if move.source == members[comm.Get_rank()]:
                room = inbox.parts(move.turn, members.index(move.target))
                for theirs, ours in zip(room, read(move.expert), strict=True):
                    theirs.copy_(ours)
        finish_stream(slots.device)

    with closing(Inbox(memory, slots.tensors.values())) as inbox:
        vote(comm, "sending weights", send)
        yield inbox
