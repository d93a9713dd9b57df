"""New weights for a layer: how they reach every copy, and how all ranks come to hold the same.

A rank overwrites its slots only once every rank has all that it needs for that. If a rank is lost
just then, some may have begun and others not. So each keeps what it had staged, and the recovery
finishes the update if any rank has begun it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from mnnvl_memory import CommBackend
from mnnvl_memory.votes import vote
from moe_a2a.experts import MoEWeightPack

from .local import SHARED_SLOT, LocalExperts
from .placement import EMPTY, SlotPlacement
from .slots import Move, delivered

#: Gives one expert's weights, as a pack of one on any device.
ExpertLoader = Callable[[int], MoEWeightPack]


class WeightsVersion(NamedTuple):
    updates: int = 0
    #: Ranks that were apart may have had equally many updates, but not the same.
    name: str = ""


class StagedUpdate(NamedTuple):
    version: WeightsVersion
    #: For each slot that holds an expert, its part of each tensor.
    parts: dict[int, list[Tensor]]

    def kept(self) -> StagedUpdate:
        """A copy that outlives the caller's tensors and the inbox."""
        copies = {slot: [it.clone() for it in parts] for slot, parts in self.parts.items()}
        return self._replace(parts=copies)


def load_one(local: LocalExperts, load_expert: ExpertLoader, expert: int) -> list[Tensor]:
    return [it[0].to(local.device) for it in local.spec.check(load_expert(expert), 1).values()]


@contextmanager
def staged_parts(
    comm: CommBackend,
    members: Sequence[int],
    local: LocalExperts,
    placement: SlotPlacement,
    weights: MoEWeightPack,
    shared_expert: MoEWeightPack | None,
    load_expert: ExpertLoader | None,
) -> Iterator[dict[int, list[Tensor]]]:
    """`StagedUpdate.parts`, from each rank's own `weights`. No slot has changed yet. Collective."""
    home_of = {it: rank for rank in members for it in local.homes.experts_of(rank)}
    held = {slot: it for slot, it in enumerate(placement.experts[local.rank]) if it != EMPTY}
    parts: dict[int, list[Tensor]] = {}
    own: list[Tensor] = []

    def read(expert: int) -> list[Tensor]:
        return [it[expert - local.own_experts.start] for it in own]

    def collect() -> None:
        local.slots.require_unmoved()
        own.extend(_on_hand(local, local.spec.check(weights, len(local.own_experts))))
        if shared_expert is not None:
            parts[SHARED_SLOT] = [
                it[0] for it in _on_hand(local, local.check_shared(shared_expert))
            ]
        for slot, expert in held.items():
            if expert in local.own_experts:
                parts[slot] = read(expert)
            elif expert not in home_of:
                if load_expert is None:
                    lost = sorted(set(held.values()) - home_of.keys())
                    raise ValueError(
                        f"it serves experts {lost} in place of a lost rank, so no rank's own "
                        "weights include them: pass load_expert"
                    )
                # A loader may fill one buffer again and again.
                parts[slot] = [it.clone() for it in load_one(local, load_expert, expert)]

    vote(comm, "checking the new weights", collect)
    moves = _moves_from_homes(placement, home_of)
    with delivered(comm, members, local.slots, moves, read) as inbox:
        parts.update((it.slot, inbox.parts(it.turn)) for it in moves if it.target == local.rank)
        yield parts


def _on_hand(local: LocalExperts, new: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """The tensors on the layer's device, where no write to a slot can change them."""
    ours = local.tensors
    storages = {it.untyped_storage().data_ptr() for it in ours.values()}
    for name, tensor in new.items():
        tensor = tensor.to(local.device)
        overlaps = tensor.untyped_storage().data_ptr() in storages
        yield tensor.clone() if overlaps and not tensor.is_set_to(ours[name]) else tensor


def _moves_from_homes(placement: SlotPlacement, home_of: Mapping[int, int]) -> list[Move]:
    """One for each copy of an expert on another rank than the one that is given its weights."""
    moves = []
    for target, held in enumerate(placement.experts):
        turns = itertools.count()
        for slot, expert in enumerate(held):
            if (source := home_of.get(expert, target)) != target:
                moves.append(Move(expert, source, target, slot, next(turns)))
    return moves
